"""What is measured for the manual, and at what sizes."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

BF16 = "halfstep:precision=bf16"
COMPACT = "halfstep:state=compact"
ALL_ON = "halfstep:state=compact,memory=min"
MIN = f"{BF16},memory=min"
BUDGETS = [f"{BF16},memory={each}MiB" for each in (400, 480)]
AUTOCAST = "stock:autocast=bf16"
# The best of stock torch and bitsandbytes. The logits of gpt are too few to be worth chunking.
COMPILED = f"{AUTOCAST},checkpoint,compile"
CHUNKED = f"{COMPILED},chunked"
QLORA = f"{CHUNKED},adam8,nf4"


def _set_ups(*precision: str) -> dict[str, list[str]]:
    """The first of each workload is its baseline. Stock has the options `precision`."""

    def stock(*options: str) -> str:
        return f"stock:{','.join((*precision, *options))}".rstrip(":")

    fp32 = ["stock"] if precision else []
    compiled, checkpointed = stock("compile"), stock("checkpoint")
    both = partial(stock, "checkpoint", "compile")
    return {
        "gpt": [
            stock(), *fp32, compiled, checkpointed, both(), both("adam8"),
            BF16, f"{BF16},compile", MIN, ALL_ON,
        ],
        "llama": [stock(), compiled, both("chunked"), both("chunked", "adam8"), BF16, ALL_ON],
        "lora": [stock(), both("chunked"), both("chunked", "adam8", "nf4"), BF16, ALL_ON],
        "finetune": [stock(), both("chunked"), both("chunked", "adam8"), BF16, COMPACT],
        "resnet": [stock(), *fp32, compiled, checkpointed, BF16, MIN],
        "lstm": [stock(), *fp32, BF16],
    }  # fmt: skip


SET_UPS = _set_ups("autocast=bf16")
WIDE_SET_UPS = _set_ups()  # without bf16, autocast is emulated at many times the cost of fp32
OVERHEAD = [
    "stock", "stock:checkpoint", "halfstep:precision=fp32", BF16,
    "halfstep:precision=fp32,memory=min",
]  # fmt: skip
_ROUNDS = {"gpt": 5, "llama": 3, "lora": 3, "finetune": 5, "resnet": 5, "lstm": 9}

# The name in the table, the budget, the width, the MLP's width, the depth, the tokens, LoRA's rank.
JOBS = {
    "job-0.5b-lora": ("0.5B, LoRA, 512 tokens", "300MiB", 1280, 3456, 21, 512, 16),
    "job-0.5b": ("0.5B, every weight, 1,024 tokens", "500MiB", 1280, 3456, 21, 1024, 0),
    "job-1b": ("1B, every weight, 1,024 tokens", "1GiB", 2048, 5632, 19, 1024, 0),
    "job-7b-lora": ("7B, LoRA, 512 tokens", "2GiB", 4096, 11008, 32, 512, 16),
}


class Call(NamedTuple):
    """What one process does: `module.function` of this folder, whose result JSON can hold."""

    function: str
    keywords: dict[str, Any]


class Section(NamedTuple):
    """The calls that make one run. An untimed section takes one thread, and bears a busy CPU."""

    name: str
    group: str  # "timed", "untimed" or "jobs"
    calls: dict[str, Call]
    seeded: bool = False  # each run has a seed of its own
    bf16: bool | None = None  # whether the CPU must have it, or lack it

    def calls_of(self, run: int) -> dict[str, Call]:
        seed = {"seed": run - 1} if self.seeded else {}
        return {k: Call(each.function, each.keywords | seed) for k, each in self.calls.items()}


def every_section(small: bool = False) -> dict[str, Section]:
    """The small ones only show that everything runs."""
    return {each.name: each for make in (_timed, _untimed, _jobs) for each in make(small)}


def _call(function: str, **keywords: Any) -> Call:
    return Call(function, keywords)


def _with_budgets(workload: str, set_ups: list[str]) -> list[str]:
    return [*set_ups, *BUDGETS] if workload == "gpt" else set_ups


def _timed(small: bool) -> Iterator[Section]:
    def section(name: str, function: str, **keywords: Any) -> Section:
        return Section(name, "timed", {"all": Call(function, keywords)})

    def rounds(count: int) -> int:
        return 1 if small else count

    for ending, bf16, workloads in (("", True, SET_UPS), ("-wide", False, WIDE_SET_UPS)):
        for name, set_ups in workloads.items():
            sizes = {"set_ups": _with_budgets(name, set_ups) if bf16 else set_ups, "small": small}
            sizes["rounds"] = rounds(_ROUNDS[name])
            yield section(name + ending, "step.timings", workload=name, **sizes)._replace(bf16=bf16)
    yield section("overhead", "step.timings", workload="tiny", set_ups=OVERHEAD, rounds=rounds(9))
    yield section("host-time", "host_time.compare", layers=2 if small else 30, rounds=rounds(15))
    for name, kind, width, untimed, count in (
        ("update", "halfstep", 768, 2, 15),
        ("update-libraries", "libraries", 768, 1, 2),
        ("update-muon", "muon", 256, 2, 2),
    ):
        sizes = {"width": 16 if small else width, "rounds": rounds(count), "untimed": untimed}
        yield section(name, "update.figures", kind=kind, **sizes)
    yield section("planning", "planning.measure", depths=[2] if small else [12, 120])
    sizes = {"precision": "fp16", "rounds": rounds(2), "small": small}
    calls = {name: _call("diagnose.measure", name=name, **sizes) for name in ("resnet", "lstm")}
    yield Section("diagnose", "timed", calls)
    sizes = {"rounds": rounds(2), "untimed": 2, "small": small}
    yield section("apex", "apex_step.measure", workload="gpt", levels=["O1", "O2"], **sizes)


def _untimed(small: bool) -> Iterator[Section]:
    for name, set_ups in SET_UPS.items():
        calls = {
            each: _call("step.peaks", workload=name, set_up=each, plan=_plans(each), small=small)
            for each in _with_budgets(name, set_ups)
        }
        yield Section(f"{name}-peaks", "untimed", calls, bf16=True)
    for name, function, steps, sizes in (
        ("convergence", "convergence.transformer_losses", 400, {}),
        ("convergence-layers", "convergence.layer_losses", 200, {}),
        ("convergence-distilgpt2", "finetune.compare", 120, {}),
        ("convergence-muon", "convergence.muon_losses", 400, {"width": 64}),
    ):
        call = _call(function, steps=2 if small else steps, **sizes)
        yield Section(name, "untimed", {"all": call}, seeded=True)
    call = _call("average.measure", most_steps=20 if small else 10_000)
    yield Section("averages", "untimed", {"all": call}, seeded=True)

    arguments = ["100MiB", "--steps", "2" if small else "200"]
    calls = {
        name: _call("resident.measure", arguments=arguments, trimmed=trimmed)
        for name, trimmed in (("Trimmed", True), ("Never trimmed", False))
    }
    yield Section("resident", "untimed", calls)
    calls = {
        " ".join([*flags, level]): _call("worker.apex_peak", flags=flags, set_up=level)
        for level in ("O1", "O2")
        for flags in ([], ["--memory", "min"])
    }
    calls["fp16-mixed"] = _call("worker.apex_peak", flags=[], set_up="fp16-mixed")
    yield Section("apex-peaks", "untimed", calls)
    calls = {  # their times are the processor's, of one thread
        name: _call("plan_accuracy.cost", kind=kind, share=0.03 if small else 1, device="cuda")
        for name, kind in (("Llama 3, 70B", "llama"), ("Qwen3 MoE, 30B", "qwen3_moe"))
    }
    yield Section("large-plans", "untimed", calls)


def _plans(set_up: str) -> bool:
    return set_up.startswith("halfstep") and "compile" not in set_up and set_up not in BUDGETS


def _jobs(small: bool) -> Iterator[Section]:
    for name, (_, budget, *sizes, rank) in JOBS.items():
        width, inner, depth, tokens = (128, 384, 2, 16) if small else sizes
        flags = f"--width {width} --inner {inner} --depth {depth} --tokens {tokens} --lora {rank}"
        arguments = [budget, *flags.split(), "--vocabulary", "32000", "--steps", "3"]
        yield Section(name, "jobs", {"all": _call("job.figures", arguments=arguments)})
