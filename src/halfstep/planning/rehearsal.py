"""Passes of the user's closure on fake tensors, and the `Plan` that their samples make."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import devices, internals
from halfstep.devices import stand_ins
from halfstep.internals import fakes
from halfstep.planning import escapes
from halfstep.planning.calls import FakeCalls
from halfstep.planning.fakes import CPU, Ledger
from halfstep.planning.isolation import faked, twin_optimizer
from halfstep.planning.operations import FakeOperations, Stopped
from halfstep.report import Plan
from halfstep.report.records import Bytes, Level
from halfstep.tensors import total_bytes
from halfstep.weights.attachment import module_names, parameter_names, states_of
from halfstep.weights.gradients import bytes_of_sum

_POINTS = 100  # of each half of the curve
_ON_A_GPU = (
    "These are the bytes of tensors. A GPU also needs room for its driver, the workspaces of its "
    "libraries and the gaps in its allocator's cache."
)
_LARGE = 80 << 30  # a larger GPU works on larger pieces, so this errs on the safe side
_ABSENT = "The GPU has bf16, fused attention and Triton, and works on pieces that suit 80 GiB."


class Rehearsal:
    """Counts the bytes of some passes, and keeps the pass with the highest peak.

    Attributes:
        averages: How many moving averages the models have, if they are prepared.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        closure: Callable[[], Tensor],
        device: torch.device,
        autocast: torch.dtype | None = None,
    ) -> None:
        """`autocast` is the dtype of stock autocast, for a model that is not prepared."""
        self.models, self._closure, self._autocast = models, closure, autocast
        self.device, self.is_for_a_gpu = device, device != CPU
        self._is_absent = devices.is_absent(device.type)
        self._trains = False
        known = [states for model in models if (states := states_of(model))]
        self.averages = max(
            (len(s.averages) for states in known for s in states.values()), default=0
        )
        self._ledger = Ledger(stand_ins.stand_in(self.device))
        self._operations = FakeOperations(self._ledger)
        self._peak = self._activations = self._gradients = self._after = 0
        self._curve: list[tuple[str, int, int]] = []  # the phase, all bytes, and the gradients'

    @contextmanager
    def running(self, optimizers: Sequence[Optimizer]) -> Iterator[list[Optimizer]]:
        """All tensors are fake within this. Yields the optimizers' twins."""
        on_gpu, self._trains = self.is_for_a_gpu, bool(optimizers)
        capacity = devices.capacity(self.device) if on_gpu and not self._is_absent else _LARGE
        planned = stand_ins.Planned(self.device, capacity)
        with ExitStack() as stack:
            stack.callback(escapes.disarm, self._ledger)
            escapes.restore_containers_later(module_names(self.models), stack)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(faked(self.models, self._ledger))
            twins = [twin_optimizer(optimizer, self._ledger) for optimizer in optimizers]
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(stand_ins.planning_for(planned))
            stack.enter_context(fakes.faking(self._operations))
            stack.enter_context(FakeCalls(self._operations, self._autocast if on_gpu else None))
            try:
                yield twins
            except Stopped as stop:
                raise self._error(stop) from stop.__cause__

    @property
    def live(self) -> int:
        return self._ledger.live

    def peak_of(self, work: Callable[[], object]) -> int:
        """For halfstep's or torch's own code, whose sizes depend on no values."""
        start, before = len(self._ledger.samples), self.live
        work()
        return max(self._ledger.samples[start:], default=before)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Weights are converted whole: a large model has millions of pieces."""
        planned: Any = stand_ins.planned()
        with stand_ins.planning_for(planned._replace(piece=1 << 60)):
            yield

    def take_pass(self, backward: Callable[[Tensor], None]) -> None:
        ledger, operations = self._ledger, self._operations
        weights = list(parameter_names(self.models))
        start, resting, earlier = len(ledger.samples), ledger.live, self._sums(weights)
        ledger.samples.append(resting)
        operations.is_strict = True
        try:
            with torch.autocast("cpu", self._autocast) if self._autocast else nullcontext():
                loss = self._closure()
            if not isinstance(loss, Tensor):
                raise TypeError(
                    f"The closure must return the loss as a tensor, not {type(loss).__name__}."
                )
            turn, activations = len(ledger.samples), ledger.live - resting
            ledger.samples.append(ledger.live)
            if loss.requires_grad or self._trains:  # which then says what is wrong
                backward(loss)
        except Exception as error:  # perhaps it is the model's own, and perhaps it asks for values
            place, *_ = self._place(error)
            error.add_note(f"halfstep.plan was running {place} on fake tensors.")
            raise
        finally:
            operations.is_strict = False
        self._note(start, turn, activations, earlier, weights)

    def _sums(self, weights: list[Tensor]) -> int:
        return sum(bytes_of_sum(weight, self._ledger.device) for weight in weights)

    def _note(
        self, start: int, turn: int, activations: int, earlier: int, weights: list[Tensor]
    ) -> None:
        ledger, gradients = self._ledger, self._sums(weights)
        self._gradients = max(self._gradients, gradients)
        self._after = max(self._after, ledger.live)
        samples = np.array(ledger.samples[start:])
        if samples.max() < self._peak:
            return
        self._peak, self._activations = int(samples.max()), activations
        made = np.zeros(len(samples) + 1)
        for grad in (weight.grad for weight in weights if weight.grad is not None):
            if (record := ledger.enter(grad)).born >= start:
                made[record.born - start] += record.size
        # Sums that are widened take the place of earlier ones.
        growth = made.cumsum() * max(gradients - earlier, 0) / max(made.sum(), 1)
        self._curve = []
        halves = np.split(np.arange(len(samples)), [turn - start])
        for phase, half in zip(("forward", "backward"), halves, strict=True):
            for stretch in np.array_split(half, min(_POINTS, len(half))):
                top = stretch[samples[stretch].argmax()]
                self._curve.append((phase, int(samples[top]), earlier + int(growth[top])))

    def result(
        self, set_up: tuple[str, str, str | int | None], masters: int, moments: int,
        update: int | None, assumed: list[str], averages: int = 0,
    ) -> Plan:  # fmt: skip
        """No pass has counted the `moments`. `update` is the temporaries of the step."""
        buffers = {buffer: None for model in self.models for buffer in model.buffers()}
        weights = total_bytes([*parameter_names(self.models), *buffers])
        gradients, curve = self._gradients, self._curve
        if update is not None:
            held = max(self._after, weights + masters + averages + gradients)
            curve = [*curve, ("update", held + update, gradients)]
        timeline = tuple(
            Level(phase, max(total - weights - masters - averages - grads, 0), grads)
            for phase, total, grads in curve
        )
        notes = [*self._operations.assumed, *assumed, *[_ON_A_GPU] * self.is_for_a_gpu]
        notes += [_ABSENT] * self._is_absent
        precision, state, memory = set_up
        return Plan(
            peak=max(total for _, total, _ in curve) + moments,
            bytes=Bytes(weights, masters, moments, gradients, self._activations, averages),
            fits=True,
            assumptions=tuple(notes),
            precision=precision,
            state=state,
            memory=memory,
            device=str(self.device),
            micro_batches=1,
            timeline=timeline,
        )

    def _place(self, error: BaseException) -> tuple[str, str, nn.Module | None]:
        """What was running, the last line that is not a library's, and the innermost module."""
        names, place, line, module = module_names(self.models), "the closure", "", None
        with internals.disable_function_modes():
            for frame, number in traceback.walk_tb(error.__traceback__):
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module):
                    module = owner
                    name = f"the module {names[owner]!r}" if names.get(owner) else "the model"
                    place = f"{name if owner in names else 'a module'} ({type(owner).__name__})"
                elif frame.f_code is torch.autograd.backward.__code__:
                    place = "the backward pass"
                package = frame.f_globals.get("__name__", "").partition(".")[0]
                if package not in ("torch", "halfstep", "contextlib"):
                    line = f", at {frame.f_code.co_filename}:{number}"
        return place, line, module

    def _error(self, stop: Stopped) -> RuntimeError:
        (place, line, module), (operation, reason) = self._place(stop), stop.args
        cure = "Take that call out for the plan"
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            cure = "Pass is_causal (src_is_causal or tgt_is_causal to nn.Transformer)"
        return RuntimeError(
            f"No plan can be made, because {place} cannot run on fake tensors. It calls "
            f"{operation}{line}, and {reason.rstrip('.')}. {cure}, or measure a real step with "
            "run.report()."
        )


def device_for(models: Sequence[nn.Module], given: object) -> torch.device:
    """The one that `device=` names, which need not be here; else that of most of the weights."""
    if given is not None:
        if isinstance(given, bool) or not isinstance(given, str | int | torch.device):
            raise TypeError(f"device must be a torch.device, 'cpu' or 'cuda', not {given!r}.")
        return stand_ins.named(given)
    sizes: Counter[torch.device] = Counter()
    for weight in parameter_names(models):
        if not (weight.is_meta or nn.parameter.is_lazy(weight)):
            sizes[weight.device] += weight.numel()
    return stand_ins.named(max(sizes, key=sizes.__getitem__, default=CPU))
