"""Convert a network to fp16 and keep its master weights by hand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.compat.apex.amp import _models

clip_grad_norm = nn.utils.clip_grad_norm_


class tofp16(nn.Module):
    """Casts its input to fp16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """The network in fp16, with affine batch norms in fp32, behind a cast of its inputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(*(t.half() if t.is_floating_point() else t for t in inputs))


def BN_convert_float(module: nn.Module) -> nn.Module:
    for norm in filter(_models.is_affine_batch_norm, module.modules()):
        norm.float()
    return module


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert the module's own parameters and buffers, and not its children's."""
    _models.convert_own_tensors(module, dtype)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert all but the affine batch norms, in place."""
    _models.convert(network, dtype, keep_batch_norm=True)
    return network


def network_to_half(network: nn.Module) -> nn.Sequential:
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[Tensor]]:
    """The trainable parameters, and fp32 copies: one of each, or one flat tensor of all."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not flat_master:
        return weights, [w.detach().to(torch.float32, copy=True).requires_grad_() for w in weights]
    master = nn.Parameter(torch.cat([weight.detach().float().reshape(-1) for weight in weights]))
    master.grad = torch.zeros_like(master)
    return weights, [master]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in model_params]
        master_params[0].grad = torch.cat([grad.float().reshape(-1) for grad in grads])
        return
    for weight, master in zip(model_params, master_params, strict=True):
        master.grad = None if weight.grad is None else weight.grad.to(master.dtype, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        master_params = master_params[0].split([weight.numel() for weight in model_params])
    for weight, master in zip(model_params, master_params, strict=True):
        weight.copy_(master.view_as(weight))


def to_python_float(t: Any) -> float:
    return t.item() if hasattr(t, "item") else t[0]
