"""`prepare`, and `Run`: the handle that a training loop holds."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.precision import Policy
from halfstep.report import Report
from halfstep.report.measurements import report_of
from halfstep.run import checks
from halfstep.saving import exports, files, folders, snapshot
from halfstep.scaling import LossScaler
from halfstep.stepping import Engine, Options, Step, take_step
from halfstep.stepping.loop import hand_to_scaler
from halfstep.stepping.sharded import SAVE_BY_RUN
from halfstep.weights.attachment import parameter_names


def prepare(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    precision: str | torch.dtype | Policy = "auto",
    state: str = "exact",
    memory: str | float | None = None,
    clip_norm: float | None = None,
    scheduler: Any = None,
    scaler: LossScaler | None = None,
    offload: str | os.PathLike[str] | None = None,
    device: str | int | torch.device | None = None,
) -> "Run":
    """Take over a model's precision, loss scaling and update, in place.

    The model keeps its class, its parameter objects, their names and their ties. If it raises,
    nothing has changed.

    Args:
        model: A module, or a list of them.
        optimizer: Any optimizer, a list of them, or None for a model that is not trained.
        precision: "fp32"; "bf16-mixed" or "fp16-mixed" for fp32 weights and 16-bit compute; "bf16"
            or "fp16" for 16-bit weights with fp32 masters; or a `Policy`. "auto" is "bf16-mixed",
            or "fp16-mixed" on a GPU without bf16; with compact state, "bf16" or "fp16".
        state: "exact", for fp32 masters and moments, or "compact", for 24-bit masters and 8-bit
            moments under Adam, AdamW, SGD or Muon. A `halfstep.optim` optimizer that was built
            compact stays so.
        memory: None keeps what autograd saves, and "min" recomputes all that it can. Bytes, or
            text such as "6GiB" or "80%", bound the peak of the whole step.
        clip_norm: The limit on the norm of all gradients that are stepped. None and 0 mean none.
        scheduler: One or a list, stepped once for each update that is applied.
        scaler: A `LossScaler`. By default losses are scaled only where fp16 is in use.
        offload: A folder, or "cpu" for a GPU's host, where the weights, gradients and optimizer
            state that do not fit `memory` wait. Without `memory` it means "min".
        device: Where to compute. The model is moved there once its weights have their dtypes.

    Example:
        >>> run = halfstep.prepare(model, optimizer, precision="bf16", clip_norm=1.0)
        >>> for inputs, targets in loader:
        ...     run.backward(loss_fn(model(inputs), targets))
        ...     run.step()
    """
    models = checks.check_models(model)
    optimizers = checks.check_optimizers(optimizer, parameter_names(models))
    schedulers = checks.check_schedulers(scheduler, optimizers)
    limit = checks.check_clip_norm(clip_norm)
    options = Options(precision, state, memory, limit, checks.check_scaler(scaler), offload, device)
    engine = Engine(options)
    engine.schedulers.take_on(schedulers)
    run = Run(engine, (model, optimizer))
    engine.add_models(models, optimizers, training=bool(optimizers), last=hand_to_scaler)
    return run


class Run:
    """A prepared model with its optimizer. Only `halfstep.prepare` makes one."""

    def __init__(self, engine: Engine, given: tuple[Any, Any]) -> None:
        self._engine, self._given = engine, given

    @property
    def scaler(self) -> LossScaler:
        """Drives the run in a loop that was written for `torch.amp.GradScaler`.

        It is there, disabled, also when losses are not scaled.
        """
        return self._engine.scaler

    def backward(
        self,
        loss: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """In place of `loss.backward()`, with its arguments. Calls add up; they never average."""
        self._attached().backward(loss, gradient, retain_graph, create_graph, inputs)

    def unscale(self) -> None:
        """Make each `.grad` the true gradient, to log or edit. `step` uses the edits."""
        self._attached().unscale()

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
        engine = self._attached()
        if closure is not None and not callable(closure):
            raise TypeError(
                f"The argument of run.step() is a closure, not {type(closure).__name__}. To step "
                "one optimizer, write run.step(optimizer=...)."
            )
        return take_step(engine, closure, optimizer, lambda: engine.options.clip_norm)

    def average(self, decay: float | Callable[[int], float]) -> Any:
        """An fp32 copy of the model that follows the masters; a list for a list.

        After each applied step, `average = decay * average + (1 - decay) * master`. `decay` is a
        number, or a function of how many steps the average has followed, from 0. The copy is in
        eval mode, and shares the model's frozen weights. The run saves and loads it.
        """
        copies = self._attached().averages.add(decay)
        return copies[0] if isinstance(self._given[0], nn.Module) else copies

    def autocast(self) -> AbstractContextManager[None]:
        """The cast policy as a context, for code outside any `forward`."""
        return self._attached().groups[0].casts.autocast()

    def state_dict(self) -> dict[str, Any]:
        """A copy, on the CPU, of all that resuming needs."""
        return snapshot.on_host(snapshot.collect(self._whole()))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume. If the state does not fit this run, nothing changes."""
        snapshot.restore(self._whole(), state_dict)

    def save(self, path: files.PathLike, extra: Any = None, *, frozen: bool = True) -> None:
        """Write the state and `extra` to one file. An old file survives any failure.

        With `frozen=False`, weights that were never trained or edited are left out, and `load`
        checks that the model has them. A sharded run writes a folder; every rank must call this.
        """
        if not isinstance(frozen, bool):
            raise TypeError(f"frozen must be True or False, not {frozen!r}.")
        if (engine := self._attached()).shards is not None:
            folders.save(engine, path, extra, frozen=frozen)
        else:
            state = snapshot.collect(engine, frozen=frozen)
            files.write(path, snapshot.plain_numbers({**state, "extra": extra}))

    def load(self, path: files.PathLike) -> Any:
        """Resume from a file, running no code from it. Returns its `extra`."""
        if (engine := self._attached()).shards is not None:
            return folders.load(engine, path)
        state = files.read(path, mapped=snapshot.LARGE)
        snapshot.restore(engine, state)
        return state.get("extra")

    def export(
        self, path: files.PathLike | None = None, *, dtype: torch.dtype = torch.float32
    ) -> Any:
        """The model's `state_dict` on the CPU, from the masters; a list for a list.

        With a path it is written as safetensors instead: to one file if the name ends so, else to
        a folder of shards, which `from_pretrained` reads if the model is a Hugging Face one.
        """
        engine, listed = self._attached(), not isinstance(self._given[0], nn.Module)
        if path is not None:
            return exports.write(engine, path, dtype, listed=listed)
        states = exports.in_memory(engine, dtype)
        return states if listed else states[0]

    def report(self) -> Report:
        """Where the memory goes, what computes, and how the loss scale has moved."""
        return report_of(self._attached())

    def detach(self) -> tuple[Any, Any]:
        """End the run. Returns the model and the optimizer as they were passed, plain and fp32."""
        if not self._engine.detached:
            self._whole(
                "FSDP has fixed its dtypes, so it cannot be detached. Use export()."
            ).detach()
        return self._given

    def __reduce__(self) -> Any:
        raise TypeError("A Run cannot be copied or pickled. Use run.save() or run.state_dict().")

    def _whole(self, cure: str = SAVE_BY_RUN) -> Engine:
        if self._attached().shards is not None:
            raise RuntimeError(f"This run's model is sharded. {cure}")
        return self._engine

    def _attached(self) -> Engine:
        if self._engine.detached:
            raise RuntimeError("This run has been detached. Call halfstep.prepare for a new one.")
        return self._engine


def engine_of(run: Run) -> Engine:
    """For the packages above this one."""
    return run._attached()
