"""Scale, unscale and read a gradient of any layout, in at least fp32."""

import torch
from torch import Tensor

from halfstep import internals
from halfstep.internals import fsdp
from halfstep.tensors import at_least_fp32


def inverse_of(scale: Tensor) -> Tensor:
    return scale.to(torch.promote_types(scale.dtype, torch.float32)).reciprocal()


def times(tensor: Tensor, factor: Tensor, *, reuse: bool = False) -> Tensor:
    """How every loss is scaled and every gradient unscaled: in at least fp32, keeping any graph.

    With `reuse` the result may be written over the tensor.
    """
    wide = at_least_fp32(tensor)
    if factor.ndim or not factor.is_cpu:  # torch takes a CPU scalar as it is; a copy would wait
        factor = factor.to(tensor.device)
    recorded = wide.requires_grad and torch.is_grad_enabled()
    if (reuse or wide is not tensor) and wide.layout is torch.strided and not recorded:
        return wide.mul_(factor)
    return wide * factor


def true_gradient(grad: Tensor, factor: Tensor | None, *, reuse: bool = False) -> Tensor:
    """`times` without the graph, and with the repeats of a sparse gradient summed."""
    grad = grad.detach()
    grad = at_least_fp32(grad) if factor is None else times(grad, factor, reuse=reuse)
    return grad.coalesce() if grad.is_sparse else grad


def real_values(grad: Tensor) -> Tensor:
    """The entries of a gradient as a dense real tensor, for its norm."""
    if type(grad) is not Tensor:
        grad = fsdp.local(grad)
    if grad.layout is not torch.strided:
        grad = internals.sparse_values(true_gradient(grad, None))
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
