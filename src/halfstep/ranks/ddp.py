"""Notice `DistributedDataParallel` around a prepared model, and do what it leaves undone.

It copies rank 0's weights but not their masters, and it reduces a gradient only in its weight's
dtype, while we add gradients up in fp32.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import errors
from halfstep.changes import Changes
from halfstep.internals import ddp
from halfstep.ranks.agreement import Ranks
from halfstep.tensors import HALF
from halfstep.weights.gradients import Gradients
from halfstep.wrappers import Layer, Order, has_forward

WRAP_AFTERWARDS = (
    "Prepare the plain model, and wrap it afterwards: `run = halfstep.prepare(model, optimizer)`, "
    "then `model = DistributedDataParallel(model)`."
)


class Replicas:
    """The DDP wrappers under which a run's models have been called."""

    def __init__(self, ranks: Ranks, gradients: Gradients) -> None:
        self._ranks, self._gradients = ranks, gradients
        self._watchers: list[_Watcher] = []
        self._weights: dict[nn.Module, list[Tensor]] = {}  # of ours, by the wrapper
        # Wrappers called since the last backward, and whether the next will reduce.
        self._called: dict[nn.Module, bool] = {}
        self._unreduced: set[Tensor] = set()
        self._hooked: dict[nn.Module, dict[Tensor, Any]] = {}  # the nodes that a wrapper hooks
        self._suspects: set[Tensor] = set()

    def attach(self, models: Sequence[nn.Module], changes: Changes) -> None:
        if not dist.is_available():
            return
        tops = [top for model in models for top in _called_parts(model)]
        # Parts may be wrapped one by one, as those of a GAN are.
        children = [child for top in tops for child in top.children() if dist.is_initialized()]
        for module in (*tops, *(part for child in children for part in _called_parts(child))):
            self._watchers.append(_Watcher(self, traced=module in tops))
            changes.wrap(module, self._watchers[-1])

    def detach(self) -> None:
        self._weights, self._called, self._hooked = {}, {}, {}

    def note(self, wrapper: Any) -> None:
        """A forward pass that records a graph is running under `wrapper`."""
        self._called[wrapper] = wrapper.require_backward_grad_sync

    def take_up(self, replaced: set[Tensor]) -> list[Any]:
        """Before a backward: join any new wrappers, and return their process groups.

        `replaced`: the weights that have left the dtype that we gave them.
        """
        self._suspects |= replaced
        for watcher in self._watchers:
            if watcher.traced_under is not None:
                wrapper, watcher.traced_under = watcher.traced_under, None
                self._called[wrapper] = wrapper.require_forward_param_sync
        joined = []
        for wrapper in self._called:
            _check_no_join(wrapper)
            if wrapper not in self._weights and self._join(wrapper):
                joined.append(wrapper.process_group)
            self._check_hooks(self._hooked.get(wrapper, {}))
        return joined

    def _check_hooks(self, hooked: dict[Tensor, Any]) -> None:
        """A change of dtype takes DDP's hook off a weight, even if it is undone.

        Ranks would then drift apart unnoticed. Asking is slow, so the weights take turns.
        """
        in_turn = list(islice(hooked, 1))
        for weight in in_turn:
            hooked[weight] = hooked.pop(weight)  # to the back of the queue
        asked = (w for w in {*in_turn, *self._suspects} if w in hooked and w.requires_grad)
        if lost := [
            self._gradients.watched[w].name for w in asked if _accumulator(w) is not hooked[w]
        ]:
            raise RuntimeError(
                f"{errors.listing(sorted(lost))} changed dtype under DDP, which no longer reduces "
                "their gradients. Write `weight.data.copy_(new)` in place of `weight.data = new`, "
                "or use a '-mixed' precision. Lightning's ModelPruning does that to 16-bit "
                "weights, unless use_lottery_ticket_hypothesis=False."
            )

    def _join(self, wrapper: Any) -> bool:
        weights = [w for w in ddp.replicated_by(wrapper) if w in self._gradients.watched]
        if weights:
            _check_set_up(wrapper, weights)
            self._gradients.stale.has_buckets |= wrapper.gradient_as_bucket_view
            group = wrapper.process_group
            self._ranks.enlist([group], weights[0].device, weights if group.rank() else ())
            if group.size() > 1:
                self._hooked[wrapper] = {w: _accumulator(w) for w in weights if w.requires_grad}
        for weight in weights:
            extra = (
                self._gradients.watched[weight].ensure_master() if weight.requires_grad else None
            )
            if extra is not None:
                dense = extra.contiguous()
                dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=0)
                extra.copy_(dense)
                del dense
                self._gradients.watched[weight].home.put_away()
        self._weights[wrapper] = weights
        return bool(weights)

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Around a backward: hand DDP 16-bit gradients, and lose nothing of the sums so far."""
        called, self._called = self._called, {}
        reduced = {
            weight
            for wrapper, reduces in called.items()
            for weight in (self._weights[wrapper] if reduces else ())
            if weight.dtype in HALF
        }
        aside: dict[Tensor, Tensor] = {}
        for weight in reduced:
            grad = weight.grad
            if grad is not None and weight not in self._unreduced:  # the same on every rank
                aside[weight], weight.grad = grad.float(), None
        try:
            with self._gradients.kept_narrow(reduced):
                yield
        finally:
            for weight, earlier in aside.items():
                latest, weight.grad = weight.grad, None
                self._gradients.widen(weight)
                weight.grad = earlier if latest is None else earlier + latest
            self._unreduced = {w for each in self._weights.values() for w in each} - reduced


def _accumulator(weight: Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(weight).node


def _check_set_up(wrapper: Any, weights: list[Tensor]) -> None:
    if wrapper.mixed_precision is not None:
        raise ValueError(
            "DistributedDataParallel has its own mixed_precision switched on as well. Leave that "
            "argument out, and give precision= to halfstep.prepare."
        )
    dtypes = {weight.dtype for weight in weights if weight.requires_grad}
    if not all(ddp.was_built_for(wrapper, dtype) for dtype in dtypes):
        raise RuntimeError(
            "The model was wrapped in DistributedDataParallel before its weights changed dtype, so "
            f"no gradient would be reduced. {WRAP_AFTERWARDS}"
        )


def _check_no_join(wrapper: Any) -> None:
    if ddp.is_joining(wrapper):
        raise RuntimeError(
            "A rank that has run out of batches under DDP's join() cannot take part in run.step(). "
            "Give every rank the same number of steps, as DistributedSampler does."
        )


def _called_parts(module: nn.Module) -> list[nn.Module]:
    """The module, or what it holds if it is only a container."""
    if isinstance(module, torch.jit.ScriptModule) or next(module.parameters(), None) is None:
        return []
    if has_forward(module):
        return [module]
    return [part for child in module.children() for part in _called_parts(child)]


class _Watcher(Layer):
    """Notices DDP from inside a forward pass, since its constructor offers no hook."""

    order = Order.DDP

    def __init__(self, replicas: Replicas, *, traced: bool) -> None:
        """`traced`: it watches in compiled code too, where a checkpoint would forbid that."""
        self.replicas, self.traced = replicas, traced
        self.traced_under: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = ddp.active_ddp()
        if wrapper is not None and torch.is_grad_enabled():
            if not torch.compiler.is_compiling():
                self.replicas.note(wrapper)
            elif self.traced:  # reading its flags here would compile everything twice
                self.traced_under = wrapper
        return self.inner(*args, **kwargs)
