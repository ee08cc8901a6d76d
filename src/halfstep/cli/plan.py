"""`halfstep plan`: what training a Hugging Face model would take, from its config alone."""

import argparse
import functools
import gc
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from halfstep import devices, planning
from halfstep.cli.depths import Stacks
from halfstep.cli.pretrained import Pretrained, one_line
from halfstep.cli.set_ups import Comparison, Row, SetUp, set_ups
from halfstep.cli.terminal import CommandError, count, show, working
from halfstep.devices import stand_ins
from halfstep.memory import heap
from halfstep.memory.sizes import parse_size
from halfstep.report import Plan
from halfstep.report.records import in_memory
from halfstep.tensors import size_name

_MOST_TOKENS = 1 << 24  # in a micro-batch; a plan holds the real ids
# Tokens at which the search for a batch ends. More are no faster to train, and slow to plan.
_ENOUGH_ON_HOST, _ENOUGH_ON_GPU = 1 << 13, 1 << 18
# What a budget does not count: the allocator's gaps, and the driver or the libraries' buffers.
_SHARE_HELD_BACK, _HELD_BACK_ON_HOST, _HELD_BACK_ON_GPU = 0.05, 32 << 20, 1 << 30
_MARGIN = 1.03  # on a planned peak
_CLOSE, _GROWTH = 0.15, 64  # of a planned batch size: the share that is trusted, and the next try
_EXTENDED = "The layers repeat, so most figures are extended from plans of the first few."


def register(commands: Any) -> None:
    summary = "say how much memory it takes to train a Hugging Face model"
    parser = commands.add_parser("plan", help=summary, description=summary, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hub, or a folder; only its config is read")
    add("--tokens", type=count, required=True, metavar="N", help="the length of a sequence")
    add(
        "--batch",
        type=count,
        default=1,
        metavar="B",
        help="sequences in a micro-batch (default: 1)",
    )
    add("--micro-batches", type=count, default=1, metavar="K", help="in a step (default: 1)")
    add("--lora", type=count, metavar="RANK", help="train only adapters, on every linear layer")
    add("--memory", metavar="SIZE", help="such as 24GiB; shows what fits, and the call to paste")
    add("--device", metavar="D", help="cpu, or cuda, which needs no GPU (default: this machine's)")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    device = _device(options.device)
    memory = None if options.memory is None else _memory(options.memory, device)
    if options.batch * options.tokens > _MOST_TOKENS:
        raise CommandError(f"--batch times --tokens must be at most {_MOST_TOKENS:,}.")
    with working("Reading the config") as say, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about a run, and the real one will give them
        model = Pretrained(options.model, options.tokens, options.lora)
        found = _Planner(model, options, device, memory, say).compare()
    if options.json:
        print(json.dumps(found.to_dict(), indent=2))
    else:
        show(found)
    return 0


def _device(given: str | None) -> torch.device:
    if given is None:
        kind = devices.kinds()[-1]
        given = kind if devices.has_known_autocast(kind) and not devices.is_absent(kind) else "cpu"
    try:
        stand_ins.stand_in(device := torch.device(given.strip().lower()))
    except (RuntimeError, ValueError):
        raise CommandError(f"--device must be cpu or cuda, not {given!r}.") from None
    return device


def _memory(given: str, device: torch.device) -> int:
    if "%" in given and devices.is_absent(device.type):
        raise CommandError(f"--memory {given} is a share of a GPU that is not here. Give a size.")
    try:
        return parse_size(given, device)
    except ValueError as error:
        words = str(error).replace("memory=", "--memory ").replace("None, 'min', ", "")
        raise CommandError(words) from None


class _Planner:
    """Plans each set-up for one model, and chooses among them."""

    def __init__(
        self,
        model: Pretrained,
        options: argparse.Namespace,
        device: torch.device,
        memory: int | None,
        say: Callable[[str], None],
    ) -> None:
        self._subject, self._model, self._options = model, model.model, options
        self._device, self._memory, self._say = device, memory, say
        self._trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._stacks = Stacks(self._model)
        enough = _ENOUGH_ON_HOST if device.type == "cpu" else _ENOUGH_ON_GPU
        self._most = max(enough // options.tokens, options.batch)
        self._assumed = dict.fromkeys(model.notes)
        self._budget = None
        if memory is not None:
            fixed = _HELD_BACK_ON_HOST if device.type == "cpu" else _HELD_BACK_ON_GPU
            self._budget = max(int((1 - _SHARE_HELD_BACK) * memory) - fixed, 0) >> 20 << 20

    def compare(self) -> Comparison:
        chosen = [
            each
            for each in set_ups(self._device)
            if not each.checkpointed or self._model.supports_gradient_checkpointing
        ]
        rows: list[Row] = []
        for number, set_up in enumerate(chosen, 1):
            self._say(f"Planning set-up {number} of {len(chosen)}")
            rows.append(self._row(set_up, rows[-1] if set_up.adds else None))
        best, given = self._recommend(rows), self._options
        words = ", ".join(f"{name}={json.dumps(value)}" for name, value in (best or {}).items())
        total, trained = (
            sum(weight.numel() for weight in each)
            for each in (self._model.parameters(), self._trained)
        )
        return Comparison(
            model=given.model,
            architecture=self._subject.architecture,
            parameters=total - trained * bool(given.lora),
            trained=trained,
            lora=given.lora,
            tokens=given.tokens,
            batch=given.batch,
            micro_batches=given.micro_batches,
            device=str(self._device),
            memory=self._memory,
            budget=self._budget,
            most_batch=self._most,
            set_ups=tuple(rows),
            options=best,
            code=tuple(self._subject.code(words)) if best else (),
            assumptions=(*self._own_assumptions(), *self._assumed),
        )

    def _row(self, set_up: SetUp, above: Row | None) -> Row:
        """`above` is the set-up to which this one adds a saving."""
        # Which blocks are offloaded depends on their number, so that row needs them all.
        found = self._plan(set_up, self._options.batch, whole="offload" in (set_up.options or ()))
        fits = largest = None
        if self._budget is not None:
            limit = int(self._budget / _MARGIN)
            fits = found.peak <= limit
            limit -= self._counted_beside(set_up.options, found) or 0
            is_known = above and above.largest_batch == self._most and found.peak <= above.peak
            largest = self._most if fits and is_known else self._largest_batch(set_up, found, limit)
        options = None if set_up.options is None else dict(set_up.options)
        return Row(set_up.name, options, found.peak, found.bytes, found.offloaded, fits, largest)

    def _largest_batch(self, set_up: SetUp, found: Plan, limit: int) -> int:
        given, kinds = self._options.batch, in_memory(found.bytes, found.offloaded)
        fixed = kinds.weights + kinds.masters + kinds.moments
        if fixed > limit:
            return 0
        peak_of = functools.cache(lambda size: self._plan(set_up, size).peak)

        def peak(size: int) -> int:  # a batch adds the same bytes wherever the weights are
            return peak_of(size) + (found.peak - peak_of(given) if found.offloaded else 0)

        return _search(peak, given, found.peak, fixed, limit, self._most)

    def _recommend(self, rows: list[Row]) -> dict[str, Any] | None:
        """The first set-up that fits, under a budget: that recomputes only as much as it must."""
        plain, recomputed, *others = (row for row in rows if row.options)
        row = next((row for row in (recomputed, plain, *others) if row.fits), None)
        if row is None or row.options is None or self._budget is None:
            return None
        options = dict(row.options)
        if self._counted_beside(options, row) is not None:
            options["memory"] = f"{self._budget >> 20}MiB"
        return options | ({} if self._device.type == "cpu" else {"device": str(self._device)})

    def _counted_beside(self, options: Mapping[str, Any] | None, found: Plan | Row) -> int | None:
        """What a budget counts beside the planned peak. None if this set-up is not to have one."""
        if self._budget is None or "memory" not in (options or ()):
            return None
        more = 0
        # A budget counts every sum in fp32, and one that is being widened.
        if self._options.micro_batches > 1 and found.offloaded is None:
            sizes = [weight.numel() for weight in self._trained]
            more = 4 * sum(sizes) + 2 * max(sizes) - found.bytes.gradients
        return more if _MARGIN * (found.peak + more) <= self._budget else None

    def _plan(self, set_up: SetUp, batch: int, *, whole: bool = False) -> Plan:
        plan, found = functools.partial(self._plan_as_it_is, set_up, batch), None
        depths = self._stacks.depths(recomputed="memory" in (set_up.options or ()))
        if depths and not whole:
            with suppress(CommandError):  # the whole model may not fail, or names the real cause
                found = self._stacks.extended(plan, depths)
                self._assumed[_EXTENDED] = None
        found = found or plan()
        gc.collect()  # a plan's masks are real, and can be large
        heap.trim()
        self._assumed |= dict.fromkeys(found.assumptions)
        return found

    def _plan_as_it_is(self, set_up: SetUp, batch: int) -> Plan:
        optimizer = torch.optim.AdamW(self._model.parameters())
        model, closure = self._model, self._subject.closure(batch)
        common: dict[str, Any] = {
            "device": self._device,
            "micro_batches": self._options.micro_batches,
        }
        try:
            with self._as_loaded_for(set_up):
                if set_up.options is not None:
                    return planning.plan(model, closure, optimizer, **common, **set_up.options)
                return planning.plan_stock(
                    model, closure, optimizer, autocast=set_up.autocast, **common
                )
        except Exception as error:  # the model's own code runs here
            words = one_line(error)
            if not words.startswith("No plan"):
                words = f"a step of {self._options.model!r} fails with this config: {words}"
            raise CommandError(words) from None

    @contextmanager
    def _as_loaded_for(self, set_up: SetUp) -> Iterator[None]:
        with ExitStack() as stack:
            if set_up.checkpointed:
                self._model.gradient_checkpointing_enable({"use_reentrant": False})
                stack.callback(self._model.disable_input_require_grads)
                stack.callback(self._model.gradient_checkpointing_disable)
            # Nobody keeps a frozen base in fp32, and converting is half the time of a plan.
            for weight in self._model.parameters():
                if set_up.options or (set_up.autocast and not weight.requires_grad):
                    stack.callback(setattr, weight, "data", weight.data)
                    weight.data = weight.data.bfloat16()
            yield

    def _own_assumptions(self) -> Iterator[str]:
        yield (
            "Each line with + adds to the line above. State is the master weights and the "
            "optimizer's. The kinds do not add up to the peak, since they peak at different times."
        )
        if self._options.lora:
            yield "Under autocast, stock PyTorch has the frozen base in bf16."
        if self._options.micro_batches == 1:
            yield "Gradients are not accumulated. That takes more memory: see --micro-batches."
        if self._memory is not None and self._budget is not None:
            rest = size_name(self._memory - self._budget)
            yield f"A set-up fits if its peak is {_MARGIN - 1:.0%} below the memory for tensors."
            if self._device.type == "cpu":
                yield (
                    f"{rest} are held back for the allocator and the math libraries. Python and "
                    "its packages come on top: about 0.6 GiB."
                )
            else:
                yield f"{rest} are held back for the GPU's driver, libraries and allocator."


def _search(
    peak_of: Callable[[int], int], size: int, peak: int, fixed: int, limit: int, most: int
) -> int:
    """The largest batch within `limit`, from one that was planned. `fixed` is the peak of none.

    Each try is aimed along the line through the two before it. One that lies close to a planned
    size is taken without a plan of its own.
    """
    before, fits, fails = (0, fixed), 0, most + 1
    while True:
        fits, fails = (size, fails) if peak <= limit else (fits, size)
        slope = (peak - before[1]) / (size - before[0])
        aim = size + int((limit - peak) // slope) if slope > 0 else 2 * size
        aim = min(max(aim, fits), fails - 1)
        is_close = before[0] and slope > 0 and abs(aim - size) <= _CLOSE * size
        is_ample = not before[0] and aim == most  # even if all but `fixed` grew with the batch
        if fails - fits == 1 or is_close or is_ample:
            return aim
        before, size = (size, peak), min(max(aim, fits + 1), _GROWTH * size)
        peak = peak_of(size)
