"""`Run`: the handle that a training loop holds."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._nested import map_nested
from halfstep.memory.attachment import MemoryAttachment
from halfstep.precision import PolicyAttachment
from halfstep.report import Report
from halfstep.run.arguments import refuse_amp
from halfstep.run.reporting import gather
from halfstep.saving import files
from halfstep.saving.folders import Folders
from halfstep.saving.snapshot import Snapshots, plain_numbers
from halfstep.scaling import LossScaler
from halfstep.stepping import Step, Stepper
from halfstep.stepping.sharded import SAVE_BY_RUN
from halfstep.weights.storage import WeightStorage


class Run:
    """A prepared model with its optimizer. Only `halfstep.prepare` makes one."""

    def __init__(
        self,
        given: tuple[Any, Any],
        models: Sequence[nn.Module],
        casts: PolicyAttachment,
        storage: WeightStorage,
        stepper: Stepper,
        memory: MemoryAttachment,
    ) -> None:
        self._given, self._models = given, models
        self._casts, self._storage, self._stepper = casts, storage, stepper
        self._memory = memory
        self._snapshots = Snapshots(models, storage, stepper)
        shards = stepper.shards
        self._folders = Folders(models, shards, storage.masters, stepper) if shards else None
        self._detached = False

    @property
    def scaler(self) -> LossScaler:
        """The run's scaler. It is there, disabled, also when losses are not scaled."""
        return self._stepper.scaler

    def backward(
        self,
        loss: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """In place of `loss.backward()`, with its arguments. Calls add up; they never average."""
        self._check_attached()
        refuse_amp()
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"run.backward() needs the loss as a tensor, not {type(loss).__name__}. Pass it "
                "before any .item(), and take it out of the model's output first."
            )
        if not loss.requires_grad:
            raise RuntimeError(
                "The loss does not require grad. Compute it outside torch.no_grad(), with no "
                ".detach(), from parameters that are not all frozen."
            )
        self._follow_replacements()
        retained = create_graph if retain_graph is None else retain_graph
        with self._memory.backward(loss, retained, self._stepper.refuse):
            self._stepper.backward(
                loss,
                self._casts.for_backward(),
                gradient=gradient,
                retain_graph=retain_graph,
                create_graph=create_graph,
                inputs=inputs,
            )

    def unscale(self) -> None:
        """Make each `.grad` the true gradient, to log or edit. `step` uses the edits."""
        self._check_attached()
        self._stepper.unscale()

    def step(
        self, closure: Callable[[], Any] | None = None, *, optimizer: Optimizer | None = None
    ) -> Step:
        """Unscale, check, clip, update and schedule; then clear all the run's gradients.

        Args:
            closure: Does the forward pass, calls `run.backward` and returns the loss.
            optimizer: The only one to step, if the run has several.

        Raises:
            FloatingPointError: Too many steps in a row had gradients that were not finite.
        """
        self._check_attached()
        if closure is not None and not callable(closure):
            raise TypeError(
                f"The argument of run.step() is a closure, not {type(closure).__name__}. To step "
                "one optimizer, write run.step(optimizer=...)."
            )
        self._memory.before_update()
        return self._stepper.step(closure, optimizer)

    def autocast(self) -> AbstractContextManager[None]:
        """The cast policy as a context, for code outside any `forward`."""
        self._check_attached()
        return self._casts.autocast()

    def state_dict(self) -> dict[str, Any]:
        """A copy, on the CPU, of all that resuming needs."""
        self._check_whole()
        return _independent(self._snapshots.collect(), lambda t: t.to("cpu", copy=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume. If the state does not fit this run, nothing changes."""
        self._check_whole()
        self._snapshots.restore(state_dict)

    def save(self, path: files.PathLike, extra: Any = None) -> None:
        """Write the state and `extra` to one file. An old file survives any failure.

        A sharded run writes a folder, and every rank must call this.
        """
        self._check_attached()
        if self._folders is not None:
            self._folders.save(path, extra)
            return
        files.write(path, {**self._snapshots.collect(), "extra": plain_numbers(extra)})

    def load(self, path: files.PathLike) -> Any:
        """Resume from a file, running no code from it. Returns its `extra`."""
        self._check_attached()
        if self._folders is not None:
            return self._folders.load(path)
        state = files.read(path)
        self._snapshots.restore(state)
        return state.get("extra")

    def export(self) -> Any:
        """A copy of the model's `state_dict` in fp32, from the masters; a list for a list."""
        self._check_attached()
        states = [self._storage.full_state(model, widen_frozen=True) for model in self._models]
        if (shards := self._stepper.shards) is not None:
            states = [shards.gathered(m, s) for m, s in zip(self._models, states, strict=True)]
        states = _independent(states, Tensor.clone)
        return states[0] if isinstance(self._given[0], nn.Module) else states

    def report(self) -> Report:
        """Where the memory goes, what computes, and how the loss scale has moved."""
        self._check_attached()
        return gather(self._models, self._casts, self._storage.masters, self._stepper, self._memory)

    def detach(self) -> tuple[Any, Any]:
        """End the run. Returns the model and the optimizer as they were passed, plain and fp32."""
        if not self._detached:
            self._check_whole("FSDP has fixed its dtypes, so it cannot be detached. Use export().")
            self._memory.detach()
            self._stepper.release()
            self._casts.detach()
            self._storage.detach()
            self._detached = True
        return self._given

    def __reduce__(self) -> Any:
        raise TypeError("A Run cannot be copied or pickled. Use run.save() or run.state_dict().")

    def _follow_replacements(self) -> None:
        self._stepper.replicas.suspects |= self._storage.follow_replacements()

    def _check_whole(self, cure: str = SAVE_BY_RUN) -> None:
        self._check_attached()
        if self._folders is not None:
            raise RuntimeError(f"This run's model is sharded. {cure}")

    def _check_attached(self) -> None:
        if self._detached:
            raise RuntimeError("This run has been detached. Call halfstep.prepare for a new one.")


def _independent(state: Any, duplicate: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy whose tensors `duplicate` makes, once each, so that ties stay."""
    memo: dict[int, Any] = {}

    def note(tensor: Tensor) -> Tensor:
        if id(tensor) not in memo:
            memo[id(tensor)] = duplicate(tensor.detach())
        return tensor

    return copy.deepcopy(map_nested(note, state), memo)
