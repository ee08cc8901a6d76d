"""GELU, SiLU and Mish on our CPU kernel, as one operation to autograd and the tape."""

from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.kernels.activations import FUNCTIONS
from halfstep.ops import operators


class _Activation(torch.autograd.Function):
    """Saves the input, as torch does."""

    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, input: Tensor, name: str, kernel: Any) -> Tensor:
        ctx.save_for_backward(input)
        ctx.how, ctx.is_lean = (name, kernel), True
        return operators.call("activations", kernel.forward, input, name)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (input,), (name, kernel), again = ctx.saved_tensors, ctx.how, torch.is_grad_enabled()
        with internals.disable_function_modes(), internals.disable_autocast():
            if not again and internals.are_plain_on_cpu((d_out, input), (d_out.dtype,)):
                grad = operators.call("activations_backward", kernel.backward, d_out, input, name)
            else:  # second derivatives, or a batch of gradients
                with torch.enable_grad():
                    input = input.view_as(input)  # or hooks on the original would run twice
                    out = FUNCTIONS[name].value(input)
                (grad,) = torch.autograd.grad(out, input, d_out, create_graph=again)
        return grad, None, None


# Of the input, a key of `FUNCTIONS`, and the module of `Kernels.operation`.
activation = internals.untransformed_apply(_Activation)
