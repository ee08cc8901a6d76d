"""apex's functions on lists of tensors. Most set `flag` to 1 on an input that is not finite."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.compat._imports import explain_missing_names
from halfstep.compat.apex._lists import Lists, rows_of
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.compat.apex.optimizers.fused_adagrad import multi_tensor_adagrad
from halfstep.compat.apex.optimizers.fused_adam import (
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master,
)
from halfstep.compat.apex.optimizers.fused_lamb import clip_divisor, lamb_update
from halfstep.compat.apex.optimizers.fused_novograd import multi_tensor_novograd
from halfstep.compat.apex.optimizers.fused_sgd import multi_tensor_sgd
from halfstep.kernels import Kernels
from halfstep.tensors import at_least_fp32

__all__ = [
    "multi_tensor_adagrad",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_axpby",
    "multi_tensor_l2norm",
    "multi_tensor_lamb",
    "multi_tensor_novograd",
    "multi_tensor_scale",
    "multi_tensor_sgd",
]
explain_missing_names(__name__)


@torch.no_grad()
@disable_casts()
def multi_tensor_scale(chunk_size: int, flag: Tensor, tensor_lists: Lists, scale: float) -> None:
    """`[sources, targets]`: target = source * scale."""
    rows = rows_of(tensor_lists, 2)
    _check(flag, tensor_lists[0])
    for source, target in rows:
        target.copy_((at_least_fp32(source) * float(scale)).reshape_as(target))


@torch.no_grad()
@disable_casts()
def multi_tensor_axpby(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, a: float, b: float, arg_to_check: int
) -> None:
    """`[xs, ys, outs]`: out = a * x + b * y. Checks x (0), y (1) or both (-1)."""
    rows = rows_of(tensor_lists, 3)
    _check(flag, [row[side] for row in rows for side in (0, 1) if arg_to_check in (side, -1)])
    for x, y, out in rows:
        total = at_least_fp32(x) * float(a) + at_least_fp32(y).reshape_as(x) * float(b)
        out.copy_(total.reshape_as(out))


@torch.no_grad()
@disable_casts()
def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """`[xs]`: the norm of all, with shape `[1]`, and each one's norm or an empty tensor."""
    squares = _check(flag, [x for (x,) in rows_of(tensor_lists, 1)])
    each = squares if per_tensor else squares[:0]
    device = tensor_lists[0][0].device if len(squares) else flag.device
    return squares.sum(0, keepdim=True).sqrt().float().to(device), each.sqrt().float().to(device)


@torch.no_grad()
@disable_casts()
def multi_tensor_lamb(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = False,
) -> None:
    """`[grads, weights, means, squares]`: one step of `FusedLAMB`. It does not use `flag`."""
    group = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    group |= {"step": step, "bias_correction": bias_correction, "grad_averaging": grad_averaging}
    divisor = clip_divisor(torch.as_tensor(global_grad_norm).reshape(()), max_grad_norm)
    entries = [(weight, grad, moments) for grad, weight, *moments in rows_of(tensor_lists, 4)]
    lamb_update(group, entries, divisor, mode, use_nvlamb)


def _check(flag: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Returns each tensor's sum of squares."""
    squares = Kernels().sum_squares(tensors) if tensors else flag.new_zeros(0, dtype=torch.float32)
    flag.masked_fill_(~squares.isfinite().all().to(flag.device), 1)
    return squares
