"""The private calls into tensors and their storages."""

import sys
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from halfstep.internals.assumptions import assumption, trial_leaf
from halfstep.internals.fakes import disable_dispatch_modes, faking_mode

_C: Any = torch._C
_PLAIN = (Tensor, nn.Parameter)
assert_later: Callable[[Tensor, str], None] = torch._assert_async


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor counts nothing
        return 0


def edit_counter(tensor: Tensor) -> Tensor:
    """An empty tensor that has its `version`, now and later, and holds none of its memory."""
    with disable_dispatch_modes():
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
    return counter


def mark_unwritten(tensor: Tensor) -> bool:
    """Make its storage copy-on-write, which any write ends. Nothing is ever copied."""
    _check_marks()
    try:
        with disable_dispatch_modes():
            torch._lazy_clone(tensor.detach())
    except RuntimeError:  # a mapped file, or shared memory
        return False
    return True


def was_written(tensor: Tensor) -> bool:
    """Since `mark_unwritten`, or whether its address was taken. It removes the mark."""
    marked = _C._is_cow_tensor(tensor)
    tensor.data_ptr()
    return not marked


@assumption("a write ends copy-on-write, a read does not, and the last owner keeps its memory")
def _check_marks() -> bool:
    tensor = trial_leaf().detach()
    address, written = tensor.data_ptr(), []
    for use in (tensor.sum, tensor.data.zero_):
        marked = mark_unwritten(tensor)
        use()
        written.append(marked and was_written(tensor))
    return written == [False, True] and tensor.data_ptr() == address


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def view_base(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def views_a_python_tensor(tensor: Tensor) -> bool:
    """Whether it is a view of one that Python code still holds, and not of DDP's bucket, say."""
    if not tensor._is_view():
        return False
    unheld = torch.empty(1, device="meta")[:]
    return sys.getrefcount(tensor._base) > sys.getrefcount(unheld._base)


def holders_of(tensor: Tensor) -> int:
    """How often torch holds it: as a `.grad`, in a graph or as a view's base."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse tensor, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def inner_tensors(tensor: Any) -> list[Tensor]:
    """What a wrapper subclass, such as DTensor, stores. A plain tensor has none."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange all but the Python identity of two tensors.

    Assigning `.data` of another dtype would drop the gradient accumulator, and DDP's hooks with
    it. `torch.utils.swap_tensors` refuses tensors that a graph still refers to.
    """
    _check_swaps()
    _C._swap_tensor_impl(first, second)


@assumption("a tensor's gradient accumulator goes with its contents when they are swapped")
def _check_swaps() -> bool:
    first, second = trial_leaf(), trial_leaf()
    node = get_gradient_edge(first).node
    swap_contents(first, second)
    went = get_gradient_edge(second).node is node
    swap_contents(first, second)
    return went and get_gradient_edge(first).node is node


def unset_grad_dtype(leaf: Tensor) -> None:
    """Have `grad_dtype` follow the dtype again, which only that of a new tensor does."""
    _check_hooks_move()
    fresh = leaf.detach().requires_grad_(leaf.requires_grad)
    fresh.grad = leaf.grad
    swap_contents(leaf, fresh)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(leaf, name)) is not None:
            setattr(leaf, name, hooks)  # registers them with the new contents


@assumption("assigning a tensor's tables of hooks registers them")
def _check_hooks_move() -> bool:
    leaf, called = trial_leaf(), list[Tensor]()
    leaf.register_hook(called.append)
    leaf.register_post_accumulate_grad_hook(called.append)
    unset_grad_dtype(leaf)
    leaf.sum().backward()
    return len(called) == 2


def has_own_memory(tensor: Tensor) -> bool:
    """Whether an address and strides reach its values: not so for subclasses or under `vmap`."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and _C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_meta and faking_mode() is None)  # in a plan it stands for a GPU's
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    )


def are_plain_on_cpu(values: Iterable[Any], dtypes: Container[torch.dtype]) -> bool:
    """Whether all but None have their own memory there, and one of these real dtypes."""
    for value in values:
        if value is not None and not (
            type(value) in _PLAIN
            and value.is_cpu
            and value.dtype in dtypes
            and _C._has_storage(value)  # unlike sparse and batched ones
            and not (value.is_nested or value.is_neg() or value._is_zerotensor())
        ):
            return False
    return True
