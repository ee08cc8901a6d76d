"""TRL's callbacks that average weights, made to average the masters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep import errors, internals
from halfstep.internals import fsdp
from halfstep.stepping import Engine
from halfstep.tensors import HALF, at_least_fp32
from halfstep.weights import slices
from halfstep.weights.attachment import states_of
from halfstep.weights.state import States


@contextmanager
def given_masters(callbacks: Sequence[Any], engine: Engine) -> Iterator[None]:
    """Around their `on_train_begin`, where `BEMACallback` clones the 16-bit weights.

    Each clone is replaced as it is made, since a saved average may be restored into it next.
    """
    for callback in callbacks:
        stock: Any = getattr(callback, "sync_target_model", None)
        if getattr(stock, "__qualname__", "") == "SyncRefModelCallback.sync_target_model":
            callback.sync_target_model = partial(_average_masters, stock)
    averaging = [each for each in callbacks if hasattr(each, "thetat_params") and not engine.shards]
    for callback in averaging:
        _widen_lists(callback, engine.states, lambda clones: clones)
    try:
        yield
    finally:
        for callback in averaging:  # a subclass may have made new lists, and may save them
            _widen_lists(callback, engine.states, list)


def check_copies(callbacks: Sequence[Any]) -> None:
    """After each event, warn if one of them has written to its copy of a master."""
    for callback in callbacks:
        if isinstance(weights := getattr(callback, "thetat_params", None), _Masters):
            weights.check_copies(held_too=True)


def _widen_lists(callback: Any, states: States, finish: Callable[[list[Tensor]], Any]) -> None:
    callback.thetat_params = _Masters(callback.thetat_params[:], states)
    for name in ("theta0_params", "ema_params"):
        setattr(callback, name, finish(_Clones(getattr(callback, name), callback.thetat_params)))


def _average_masters(stock: Callable[..., None], model: Any, target: Any, alpha: float) -> None:
    """TRL's `sync_ref_model`, whose small steps 16-bit weights would round away."""
    ours, theirs = states_of(model), states_of(target)
    if ours is None or theirs is None:
        return stock(model, target, alpha)
    fsdp.reshard(model)
    fsdp.reshard(target)
    for weight, source in zip(target.parameters(), model.parameters(), strict=True):
        state = theirs[weight]
        state.ensure_master()
        state.write(state.read().mul_(1 - alpha).add_(ours[source].read(), alpha=alpha))


class _Masters(list[Tensor]):
    """Holds weights, and gives copies of the masters of 16-bit ones, one at a time.

    A changed copy gets a warning. It is not written back, since a script may have taken it for a
    tensor of its own: `float()` copies a 16-bit weight, but not this.
    """

    def __init__(self, weights: Iterable[Tensor], states: States) -> None:
        super().__init__(weights)
        self.states = states
        self._given: list[tuple[Tensor, int]] = []  # with fingerprints: `.data` has no versions
        self._has_warned = False

    def __iter__(self) -> Iterator[Tensor]:
        for weight in super().__iter__():
            if weight.dtype not in HALF:
                yield weight
                continue
            copy = self.states[weight].read()
            self._given.append((copy.detach(), before := slices.fingerprint(copy)))
            yield copy
            self._compare(copy, before)  # it may have been given other memory
            self.check_copies(held_too=False)

    def check_copies(self, held_too: bool) -> None:
        """Those that the callback has let go of are checked for the last time."""
        given, self._given = self._given, []
        for copy, before in given:
            if is_held := internals.storage_users(copy) > 1:
                self._given.append((copy, before))
            if held_too or not is_held:
                self._compare(copy, before)

    def _compare(self, copy: Tensor, before: int) -> None:
        if not self._has_warned and slices.fingerprint(copy) != before:
            self._has_warned = True
            errors.warn(
                "A callback has changed a tensor from `thetat_params`. Those are copies of the "
                "master weights, so the model has not changed. To change it, call "
                "`model.load_state_dict` with the new values; otherwise clone the tensor first."
            )


class _Clones(list[Tensor]):
    """Takes a tensor for each weight, and holds it in fp32: for a plain clone, the master."""

    def __init__(self, clones: Iterable[Tensor], weights: _Masters) -> None:
        self._weights = weights
        for clone in clones:
            self.append(clone)

    def append(self, clone: Tensor) -> None:
        if clone.dtype in HALF and len(self) < len(self._weights):
            weight = self._weights[len(self)]
            if torch.equal(clone, weight.to(clone.device)):
                clone = self._weights.states[weight].read().to(clone.device)
        super().append(at_least_fp32(clone))
