"""The private calls behind a plan's fake tensors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep.internals.scopes import scoped_value, scoping

_C: Any = torch._C
_FAKING = "halfstep.faking"
_aten = torch.ops.aten

READ_SCALAR = _aten._local_scalar_dense.default  # behind `item`, `bool` and the like
without_dispatch = _C._DisableTorchDispatch  # not even a plan's mode


def faking_mode() -> Any:
    """The dispatch mode of the plan that this thread is making, or None."""
    return scoped_value(_FAKING)


@contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Enter a mode that `disable_dispatch_modes` leaves on: no kernel may see its tensors."""
    with scoping(_FAKING, mode), mode:
        yield


def disable_dispatch_modes() -> AbstractContextManager[None]:
    if _C._is_key_in_tls(_FAKING) and (mode := faking_mode()) is not None:
        return _only(mode)
    return without_dispatch()


@contextmanager
def _only(mode: Any) -> Iterator[None]:
    above = []
    while (depth := _C._len_torch_dispatch_stack()) and (
        _C._get_dispatch_stack_at(depth - 1) is not mode
    ):
        above.append(_C._pop_torch_dispatch_stack(None))
    try:
        with mode.for_halfstep():
            yield
    finally:
        for each in reversed(above):
            _C._push_on_torch_dispatch_stack(each)


def is_composite(operation: Any) -> bool:
    """Whether torch always takes it apart. A mode sees it whole only below autograd."""
    has_kernel, name = _C._dispatch_has_kernel_for_dispatch_key, operation.name()
    # Some, such as `silu_backward`, are taken apart only where a device has no kernel for them.
    return has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, "CPU")


def run_parts(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Its kernel for all devices, which only calls other operations."""
    keys = _C.DispatchKey
    is_implicit = is_composite(operation)
    key = keys.CompositeImplicitAutograd if is_implicit else keys.CompositeExplicitAutograd
    return operation._op_dk(key, *args, **kwargs)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> Tensor:
    """An operation that saves what any fused kernel does: its operands, its result and row sums."""
    attend = _aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, 0.0, causal, attn_mask=mask)[0]


def attention_is_fused(*operands: Tensor | None, dropout: float, grouped: bool) -> bool:
    """For a real query, key, value and mask. It launches nothing."""
    chosen = torch._fused_sdp_choice(*operands, dropout, False, enable_gqa=grouped)  # type: ignore[arg-type,call-arg,misc]
    return chosen != torch.nn.attention.SDPBackend.MATH.value
