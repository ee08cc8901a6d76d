"""`halfstep run --memory`: the core's recomputation and budget, on the models that amp is given."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from halfstep import errors
from halfstep.changes import Changes
from halfstep.compat import _memory_flag
from halfstep.compat.apex.amp._amp_state import _amp_state, disable_casts
from halfstep.compat.apex.amp._footprint import Counter
from halfstep.compat.apex.amp._optimizers import innermost
from halfstep.internals import optim as optim_internals
from halfstep.memory.attachment import MemoryAttachment, leave_attachment
from halfstep.memory.footprint import Footprint
from halfstep.tensors import size_name


class _Living(Sequence[Any]):
    """Objects, for as long as the program keeps them. A sweep leaves many models behind."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._refs: list[weakref.ref[Any]] = []
        for each in objects:
            self.add(each)

    def add(self, new: Any) -> bool:
        """Returns whether it was absent."""
        if is_new := all(each is not new for each in self):
            self._refs.append(weakref.ref(new))
        return is_new

    def __iter__(self) -> Iterator[Any]:
        return (each for ref in self._refs if (each := ref()) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return [*self][index]


class Memory:
    """One setting for all the models of the process. Making it changes nothing."""

    def __init__(self, setting: str, models: Sequence[nn.Module], earlier: "Memory | None") -> None:
        self._models: _Living = _Living([*(earlier._models if earlier else ()), *models])
        self._optimizers: _Living = _Living(earlier._optimizers if earlier else ())
        self._attachment = MemoryAttachment(self._models, setting)
        self._counter, self._may_count_garbage = Counter(), earlier is not None
        self._has_stepped = False

    @classmethod
    def asked_for(cls, models: Sequence[nn.Module]) -> "Memory | None":
        """The one that would take in these models too, if the program runs with the flag."""
        setting = _memory_flag.take() if models else None
        if setting is None:
            return None
        named = (each for model in models for each in model.named_parameters())
        if lazy := [name for name, weight in named if nn.parameter.is_lazy(weight)]:
            raise RuntimeError(
                "--memory chooses what to recompute from the weights' shapes, and "
                f"{errors.listing(lazy, 3)} have none yet. Call the model once before "
                "amp.initialize, or leave out the flag."
            )
        return cls(setting, models, _amp_state.memory)

    def start(self) -> None:
        """Take over from the earlier one. The models must have their final dtypes."""
        for model in self._models:
            leave_attachment(model)
        self._attachment.attach(Changes(), self._footprint, self._refuse)
        _amp_state.memory = self

    def follow(self, optimizers: Iterable[Any]) -> None:
        """Count their state, and end a pass where they step."""
        for optimizer in optimizers:
            if hasattr(optimizer, "param_groups") and self._optimizers.add(optimizer):
                inner = innermost(optimizer)
                candidates = (inner, *optim_internals.wrapped_by(inner))
                if hooked := next(filter(optim_internals.takes_hooks, candidates), None):
                    hooked.register_step_pre_hook(_before_step)

    def before_step(self) -> None:
        self._has_stepped = True
        self._attachment.before_update("amp.scale_loss")

    @contextmanager
    def around_backward(self, loss: Tensor, optimizers: Iterable[Any]) -> Iterator[None]:
        """The program calls `backward` itself, so the plan allows for a graph that it retains."""
        self.follow(optimizers)
        with ExitStack() as stack:
            with disable_casts():
                stack.enter_context(self._attachment.following(loss, True, stack))
            yield
        if (error := self._attachment.refusal()) is not None:
            self._refuse(error)

    def _footprint(self, device: torch.device) -> Footprint:
        if self._may_count_garbage:  # wrapped models are in cycles, so they outlive their last use
            self._may_count_garbage = False
            gc.collect()
        with disable_casts():
            return self._counter.count(self._models, self._optimizers, device)

    def _refuse(self, error: Exception) -> NoReturn:
        """A budget's own error goes on to cures that only a run has."""
        if not isinstance(error, torch.OutOfMemoryError):
            raise error
        counted = self._footprint(self._attachment.device)
        later = (
            " Gradients that are not set to None before the next forward pass will take up to "
            f"{size_name(counted.gradients)} more."
        )
        raise torch.OutOfMemoryError(
            f"{str(error).partition('. ')[0]}. The weights take {size_name(counted.parameters)}, "
            f"and masters, optimizer state and earlier gradients {size_name(counted.state)}."
            f"{'' if self._has_stepped else later} No weight was changed. Give `halfstep run` a "
            "larger --memory, or --memory min, or use smaller batches. The limit is the budget's "
            "and not the device's, but programs may treat it like 'CUDA out of memory.'"
        ) from None


def _before_step(*_: object) -> None:
    if _amp_state.memory is not None:
        _amp_state.memory.before_step()
