"""The parts of a model that its own class pins to fp32, in the attributes of transformers."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from halfstep import internals

_PINS = {
    "_keep_in_fp32_modules": (torch.float16,),
    "_keep_in_fp32_modules_strict": (torch.float16, torch.bfloat16),
}
# What peft, torch.compile and checkpoint wrappers put into the names.
_WRAPPERS = re.compile(
    r"\b(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod|_checkpoint_wrapped_module)\."
)


def pinned(model: nn.Module, dtype: torch.dtype) -> tuple[set[Tensor], set[nn.Module]]:
    """The tensors to store in fp32 and the modules to compute in it, in place of `dtype`.

    A module computes in fp32 if its `weight` is pinned, or all that it holds. A pinned bias or
    table alone does not take a whole layer with it.
    """
    tensors: set[Tensor] = set()
    modules: set[nn.Module] = set()
    for owner, pattern in _patterns(model, dtype):
        matches: dict[str, list[bool]] = {}
        named = list(owner.named_modules(remove_duplicate=False))
        for path, module in reversed(named):  # children first
            own = internals.own_parameters(module) or dict(module.named_buffers(recurse=False))
            names = {key: _WRAPPERS.sub("", f"{path}.{key}".lstrip(".")) for key in own}
            found = {key for key, name in names.items() if pattern.search(name)}
            tensors.update(own[key] for key in found)
            within = matches.setdefault(path, [])
            within += [key in found for key in own]
            if "weight" in found or (within and all(within)):
                modules.add(module)
            if path:
                matches.setdefault(path.rpartition(".")[0], []).extend(set(within))
    return tensors, modules


def _patterns(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[nn.Module, re.Pattern[str]]]:
    """As in transformers, a pin may match anywhere in a tensor's name."""
    for module in model.modules():
        pins = [
            pin.replace("*", ".*")
            for name, dtypes in _PINS.items()
            if dtype in dtypes
            # Not `getattr` on the module, which a wrapper would pass on to its model.
            for pin in vars(module).get(name, getattr(type(module), name, None)) or ()
        ]
        if pins:
            yield module, re.compile("|".join(pins))
