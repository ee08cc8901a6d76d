"""apex's DDP. It reduces in every backward pass, whatever forward calls came before."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import internals
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.internals.ddp import expect_backward, stop_reducing


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run a collective once for each dtype, in place. `all_reduce` averages."""

    def run(flat: Tensor) -> Tensor:
        call(flat, *(extra_args or ()))
        return flat.div_(dist.get_world_size()) if call is dist.all_reduce else flat

    _flattened(tensors, run)


def _flattened(tensors: Iterable[Tensor], change: Callable[[Tensor], Tensor]) -> None:
    kinds = defaultdict(list)
    with torch.no_grad(), disable_casts():
        for tensor in tensors:
            if tensor.is_sparse:
                tensor.copy_(change(tensor.clone()))
            else:
                kinds[tensor.dtype, tensor.device].append(tensor)
        for alike in kinds.values():
            flat = change(torch.cat([tensor.reshape(-1) for tensor in alike]))
            for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))


class Reducer:
    """Averages a module's gradients, or a list of tensors, whenever `reduce` is called."""

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Tensor]) -> None:
        given = module_or_grads_list
        self.module = given if isinstance(given, nn.Module) else None
        self.grads = [] if isinstance(given, nn.Module) else list(given)
        if self.module is not None:
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))

    def reduce(self) -> None:
        weights = () if self.module is None else self.module.parameters()
        grads = [weight.grad for weight in weights if weight.grad is not None]
        flat_dist_call([*self.grads, *grads], dist.all_reduce)


class DistributedDataParallel(nn.Module):
    """Takes apex's arguments, and ignores those that only tune its speed."""

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: None = None,
        prof: bool = False,
    ) -> None:
        if shared_param is not None:
            raise ValueError("shared_param is no longer an option. Use delay_allreduce=True.")
        super().__init__()
        self.module, self.message_size, self.delay_allreduce = module, message_size, delay_allreduce
        self.allreduce_always_fp32, self.gradient_average = allreduce_always_fp32, gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self.world_size = dist.get_world_size()
        self._disable_allreduce = False
        flat_dist_call(module.parameters(), dist.broadcast, (0,))
        self._reduction: _Reduction | None = _Reduction(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_reduction": None}

    def disable_allreduce(self) -> None:
        """Keep gradients on this rank, until `enable_allreduce`."""
        self._disable_allreduce = True

    def enable_allreduce(self) -> None:
        self._disable_allreduce = False

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not internals.in_backward():
            if self._reduction is not None and not self._reduction.still_fits():
                self._reduction.remove()
                self._reduction = None
            self._reduction = self._reduction or _Reduction(self)
        return self.module(*inputs, **kwargs)


class _Reduction:
    """The hooks for one set of trained weights, which converting or freezing them outdates.

    Torch's DDP buckets the gradients and reduces them while backward runs. It has to be told of
    each pass, and the first gradient tells it. With `delay_allreduce`, where some gradients may
    never come, one collective follows the pass.
    """

    def __init__(self, owner: DistributedDataParallel) -> None:
        self._owner, self._layout = owner, _layout(owner.module)
        self._weights = [weight for weight in owner.module.parameters() if weight.requires_grad]
        self._under_way = False
        self._unreduced: set[Tensor] = set()
        self._ddp: nn.parallel.DistributedDataParallel | None = None
        if self._weights and not owner.delay_allreduce:
            megabytes = owner.message_size * self._weights[0].element_size() / 2**20
            with disable_casts():
                self._ddp = nn.parallel.DistributedDataParallel(
                    owner.module, init_sync=False, bucket_cap_mb=max(1, round(megabytes))
                )
            self._ddp.register_comm_hook(None, self._reduce_bucket)
        # Held, because autograd keeps an accumulator, and its hooks, only while someone else does.
        with torch.enable_grad():
            self._nodes = [torch.autograd.graph.get_gradient_edge(w).node for w in self._weights]
        self._handles = [
            node.register_prehook(lambda _, weight=weight: self._before_gradient(weight))
            for node, weight in zip(self._nodes, self._weights, strict=True)
        ]

    def still_fits(self) -> bool:
        if self._under_way and self._ddp is not None:
            raise RuntimeError(
                "The last backward pass left some parameters without a gradient, so the ranks have "
                "not averaged the others. Pass delay_allreduce=True, which allows unused ones."
            )
        self._under_way = False  # a pass that raised never reached its end
        return self._layout == _layout(self._owner.module)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._ddp is not None:
            stop_reducing(self._ddp)

    def _before_gradient(self, weight: Tensor) -> None:
        self._unreduced.add(weight)
        if self._under_way or self._owner._disable_allreduce:
            return
        self._under_way = True
        if self._ddp is None:
            internals.after_backward(self._reduce_all)
        else:
            expect_backward(self._ddp)

    def _reduce_all(self) -> None:
        def reduce(flat: Tensor) -> Tensor:
            flat = self._before_sum(flat)
            dist.all_reduce(flat)
            return self._after_sum(flat)

        grads = [weight.grad for weight in self._weights if weight in self._unreduced]
        self._under_way, self._unreduced = False, set()
        _flattened([grad for grad in grads if grad is not None], reduce)

    def _reduce_bucket(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        self._under_way = not bucket.is_last()
        dtype = bucket.buffer().dtype
        work = dist.all_reduce(self._before_sum(bucket.buffer()), async_op=True)
        return work.get_future().then(lambda done: self._after_sum(done.value()[0]).to(dtype))

    def _before_sum(self, flat: Tensor) -> Tensor:
        owner = self._owner
        if owner.allreduce_always_fp32:
            flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        factor = owner.gradient_predivide_factor
        return flat if factor == 1 else flat.div_(factor)

    def _after_sum(self, flat: Tensor) -> Tensor:
        owner = self._owner
        factor = owner.gradient_predivide_factor / owner.world_size
        return flat.mul_(factor) if owner.gradient_average else flat


def _layout(module: nn.Module) -> list[tuple[Any, ...]]:
    return [(id(w), w.dtype, w.device, w.requires_grad) for w in module.parameters()]
