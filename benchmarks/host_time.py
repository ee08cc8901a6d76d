"""Measure the host's time in a GPU step, without a GPU.

    python benchmarks/host_time.py

A deep Llama of almost no width runs on the tests' simulated device, so its time is that of Python
and of torch's dispatch. That time bounds a step whose kernels are short. It needs transformers, a
CPU build of torch and a C++ compiler.
"""

import argparse
import sys
from pathlib import Path
from statistics import median
from time import process_time

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated

if reason := simulated.obstacle():
    sys.exit(f"host_time.py: {reason}")
simulated.start()

import torch  # noqa: E402
from reporting import print_table  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

import halfstep  # noqa: E402

_UNTIMED_ROUNDS = 5
# The options of `prepare`, or None for stock autocast; and whether it is set beside checkpointing.
_SET_UPS = {
    "stock autocast": (None, False),
    "bf16-mixed": ({"precision": "bf16-mixed"}, False),
    "bf16": ({"precision": "bf16"}, False),
    "bf16, a roomy budget": ({"precision": "bf16", "memory": "1GiB"}, False),
    "stock checkpointing": (None, True),
    'bf16, "min"': ({"precision": "bf16", "memory": "min"}, True),
}


class Pass:
    """Forward and backward in one set-up."""

    def __init__(self, layers: int, options: dict[str, str] | None, checkpoints: bool) -> None:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=128, num_hidden_layers=layers, use_cache=False, **sizes)
        self.model, self.tokens = LlamaForCausalLM(config).cuda(), torch.arange(4)[None].cuda()
        self.run = None
        if options is not None:
            optimizer = torch.optim.AdamW(self.model.parameters())
            self.run = halfstep.prepare(self.model, optimizer, **options)
        elif checkpoints:
            self.model.gradient_checkpointing_enable()

    def measure(self) -> tuple[float, int]:
        """Seconds of all the process's threads, and launches."""
        with simulated.counting() as counted:
            started = process_time()
            with torch.autocast("cuda", torch.bfloat16, enabled=self.run is None):
                loss = self.model(self.tokens, labels=self.tokens).loss
            loss.backward() if self.run is None else self.run.backward(loss)
            del loss
            seconds = process_time() - started
        self.model.zero_grad()
        return seconds, counted.launches


def compare(layers: int, rounds: int) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    passes = {name: Pass(layers, *set_up) for name, set_up in _SET_UPS.items()}
    timed = [
        {name: each.measure() for name, each in passes.items()}
        for _ in range(_UNTIMED_ROUNDS + rounds)
    ][_UNTIMED_ROUNDS:]
    found = {}
    for name, (_, checkpoints) in _SET_UPS.items():
        stock = "stock checkpointing" if checkpoints else "stock autocast"
        found[name] = {
            "seconds": median(each[name][0] for each in timed),
            "ratio": median(each[name][0] / each[stock][0] for each in timed),
            "launches": timed[-1][name][1],
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=30)
    given = parser.parse_args()
    if min(given.layers, given.rounds) < 1:
        parser.error("--layers and --rounds must be at least 1")
    rows = [
        [name, f"{1000 * each['seconds']:.0f}", f"{each['ratio']:.2f}", f"{each['launches']:,}"]
        for name, each in compare(given.layers, given.rounds).items()
    ]
    print_table(["Set-up", "Host time, ms", "Over stock", "Launches"], rows)


if __name__ == "__main__":
    main()
