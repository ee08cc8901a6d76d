"""Sparse tensors on the simulated device. Their arithmetic takes a trip to the CPU."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated.kernels import as_kernel

_aten = torch.library.Library("aten", "IMPL")
_SPARSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)

# Torch's code for these is the same for every device.
_STRUCTURAL = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty"),
    *("sparse_dim", "dense_dim", "_dimI", "_dimV", "_nnz", "is_coalesced", "_coalesced_"),
    *("indices", "values", "_indices", "_values", "clone", "empty_like", "zeros", "zero_"),
    *("copy_", "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_"),
    "sparse_resize_and_clear_",
}
_WAITING = {"_coalesce", "_to_sparse"}  # the host needs the number of entries


def _run(name, overload, *args, **kwargs):
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    if name in _STRUCTURAL:
        return op.redispatch(_SPARSE_CPU, *args, **kwargs)
    given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    device = next(t.device for t in given if t.is_cuda)
    if any(t.device != device and t.ndim for t in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if name in _WAITING:
        torch.cuda.current_stream(device).synchronize()
    with as_kernel(device), torch.no_grad():
        hosted = {id(t): t.cpu() for t in given}
        args, kwargs = tree_map_only(torch.Tensor, lambda t: hosted[id(t)], (args, kwargs))

        def back(result):
            for original in given:
                if hosted[id(original)] is result and op._schema.is_mutable:
                    if not original.is_sparse:
                        return original.resize_(result.shape).copy_(result)
                    return original.copy_(result.to(device))
            return result.to(device)

        return tree_map_only(torch.Tensor, back, op(*args, **kwargs))


def install():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU")
    dense = ["aten::_to_sparse", "aten::_to_sparse.sparse_dim"]
    for key, listed in (("SparseCUDA", names), ("CUDA", dense)):
        for full in listed:
            namespace, _, full = full.partition("::")
            if namespace == "aten":
                name, _, overload = full.partition(".")
                _aten.impl(full, functools.partial(_run, name, overload), key)
