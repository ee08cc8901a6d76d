"""TRL's callbacks that average weights, made to average the masters."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from halfstep.internals import fsdp
from halfstep.stepping import Engine
from halfstep.weights.attachment import states_of
from halfstep.weights.state import States


def give_masters(callbacks: Iterable[Any], engine: Engine) -> None:
    """Call it after their `on_train_begin`, where `BEMACallback` makes 16-bit clones."""
    for callback in callbacks:
        stock: Any = getattr(callback, "sync_target_model", None)
        if getattr(stock, "__qualname__", "") == "SyncRefModelCallback.sync_target_model":
            callback.sync_target_model = partial(_average_masters, stock)
        if hasattr(callback, "thetat_params") and not engine.shards:
            masters = callback.thetat_params = _Masters(callback.thetat_params[:], engine.states)
            callback.theta0_params = [each.to(callback.device) for each in masters]
            callback.ema_params = [each.clone() for each in callback.theta0_params]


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
    """Holds weights, and gives their masters, one at a time."""

    def __init__(self, weights: Iterable[Tensor], states: States) -> None:
        super().__init__(weights)
        self._states = states

    def __iter__(self) -> Iterator[Tensor]:
        return (self._states[weight].read() for weight in super().__iter__())
