"""The private calls into `nn.Module`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.internals.assumptions import assumption, trial_leaf

# Module methods that an instance attribute can replace.
LOAD_METHOD = "_load_from_state_dict"
SAVE_METHOD = "_save_to_state_dict"
CONVERT_METHOD = "_apply"
CALL_METHOD = "_call_impl"
REPLICATE_METHOD = "_replicate_for_data_parallel"
ASKED_BY_ORTHOGONAL = "is_complex"  # the method of a weight that `orthogonal()` calls first
ASSIGN_FLAG = "assign_to_params_buffers"
NormBase = nn.modules.batchnorm._NormBase
BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of all, synchronised or not
RECURRENT_FUNCTIONS = torch._VF  # where the RNN modules and cells look theirs up
# Of both products, the carried state and both biases. The new state leads the results.
FUSED_CELLS = {
    "lstm": torch.ops.aten._thnn_fused_lstm_cell.default,
    "gru": torch.ops.aten._thnn_fused_gru_cell.default,
}


class SyncableBatchNorm(BatchNorm):
    """What `nn.SyncBatchNorm.forward` asks of its module, apart from a `process_group`."""

    _check_input_dim = nn.SyncBatchNorm._check_input_dim
    _check_non_zero_input_channels = nn.SyncBatchNorm._check_non_zero_input_channels


@assumption("a module is called, saved, loaded and converted through the methods that we wrap")
def check_module_methods() -> bool:
    """For whoever replaces one of them on an instance."""
    child, parent, called = nn.Module(), nn.Module(), list[str]()
    child._parameters["weight"] = weight = nn.Parameter(trial_leaf())
    parent.child = child
    load = getattr(child, LOAD_METHOD)
    vars(child)[LOAD_METHOD] = lambda given, prefix, metadata, *rest: load(
        given, prefix, {**metadata, ASSIGN_FLAG: False}, *rest
    )
    parent.load_state_dict({"child.weight": weight.detach()}, assign=True)
    names = [CALL_METHOD, SAVE_METHOD, CONVERT_METHOD]
    for name in names:
        vars(child)[name] = lambda *_, name=name: called.append(name)
    child()
    parent.state_dict()
    parent.double()
    replicates = REPLICATE_METHOD in nn.parallel.replicate.__code__.co_names  # it needs devices
    return child.weight is weight and called == names and replicates


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The live tables of its parameters and its children."""
    return module._parameters, module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Unlike `named_parameters`, with every name of a tied parameter."""
    return {name: value for name, value in module._parameters.items() if value is not None}


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in module._buffers.items()
        if value is not None and name not in module._non_persistent_buffers_set
    }


def unset_buffers(module: nn.Module) -> list[str]:
    """The names of the persistent ones that are None."""
    names = (name for name, value in module._buffers.items() if value is None)
    return [name for name in names if name not in module._non_persistent_buffers_set]


def replace_tensors(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
    """Give a module new tables of parameters and buffers. The old tables stay as they are."""
    for table in ("_parameters", "_buffers"):
        entries = vars(module)[table].items()
        vars(module)[table] = {k: None if v is None else replace(v) for k, v in entries}


def has_forward_hooks(module: nn.Module) -> bool:
    """Other than FSDP's, which only gather weights and free them."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(".fsdp." not in str(getattr(hook, "__module__", "")) for hook in hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_called_by_parametrization() -> bool:
    """Whether torch's parametrizations have called the caller. They offer no hook."""
    return sys._getframe(2).f_globals.get("__name__") == "torch.nn.utils.parametrizations"
