"""The private calls into `fully_shard` and DTensor, without importing either."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part, outside autograd. Any other tensor is returned as it is."""
    return tensor._local_tensor.detach() if is_dtensor(tensor) else tensor


def is_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def spans_units(module: nn.Module) -> bool:
    return any(is_unit(part) for part in module.modules() if part is not module)


def fsdp_groups(module: Any) -> list[Any]:
    """The sets of parameters that the module gathers together."""
    if not is_unit(module):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def sharded_in(group: Any) -> list[Any]:
    return [each.sharded_param for each in group.fsdp_params]


def gathered_in(group: Any) -> list[Tensor]:
    """The whole parameters that forward computes with. They exist from the first call on."""
    return [p._unsharded_param for p in group.fsdp_params if hasattr(p, "_unsharded_param")]


def unsupported_fsdp_option(group: Any) -> str | None:
    if any(each.mp_policy.param_dtype is not None for each in group.fsdp_params):
        return "a MixedPrecisionPolicy with a param_dtype"
    if any(each.is_dtensor for each in group.fsdp_params):
        return "a tensor-parallel model"
    return "a CPUOffloadPolicy" if any(p.offload_to_cpu for p in group.fsdp_params) else None


def adopt_shard(group: Any, weight: Tensor) -> None:
    """Have FSDP gather from the parameter's new memory, and free the old."""
    next(each for each in group.fsdp_params if each.sharded_param is weight).reset_sharded_param()


def adopt_parameters(module: nn.Module) -> None:
    """The same for all that the unit's modules hold now, even if they are other objects."""
    for group in fsdp_groups(module):
        for each in group.fsdp_params:
            each.reset_sharded_param()


def reshard(model: nn.Module) -> None:
    """Have every module hold its sharded parameters."""
    units: Any = filter(is_unit, model.modules())
    for unit in units:
        unit.reshard()


def has_run(model: nn.Module) -> bool:
    return any(gathered_in(group) for part in model.modules() for group in fsdp_groups(part))


def change_policies(model: nn.Module, change: Callable[[Any], Any]) -> Callable[[], None]:
    """Of each `MixedPrecisionPolicy`, before the first call. Returns what puts them back."""
    units: Any = [module for module in model.modules() if is_unit(module)]
    groups = [group for unit in units for group in fsdp_groups(unit)]
    holders = [*(u._get_fsdp_state() for u in units), *groups]
    holders += [each for group in groups for each in group.fsdp_params]
    names = ("mp_policy", "_mp_policy")
    before = [(each, n, vars(each)[n]) for each in holders for n in names if n in vars(each)]
    for holder, name, policy in before:
        setattr(holder, name, change(policy))

    def undo() -> None:
        for each in before:
            setattr(*each)

    return undo
