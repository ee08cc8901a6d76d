"""Choose the modules of a model that become regions."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from halfstep.internals import fsdp
from halfstep.memory.regions import is_recomputed
from halfstep.wrappers import has_forward

# With fewer repeats than this, a block that has blocks of its own is a stage, as in a ResNet.
# With more it is a layer, and its own are experts or the like.
_FEWEST_LAYERS = 6
_FEWEST_TO_CUT = 4


def find_regions(model: nn.Module) -> dict[nn.Module, tuple[str, list[nn.Module]]]:
    """The modules to recompute: repeated blocks, else children, else the model itself.

    Each comes with its name and, if it is flat, the layers before which its region may be cut.
    """
    found = {module: (name, layers) for name, module, layers in _search("", model)}
    return found or ({model: ("", [])} if _can_wrap(model) else {})


def _search(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    if is_recomputed(module):
        yield name, module, []
        return
    parts = list(_parts(name, module))
    layers = [part for _, part in parts if next(part.parameters(), None) is not None]
    plain_layers = [layer for layer in layers if not _is_composite(layer)]
    if _can_wrap(module) and len(plain_layers) >= _FEWEST_TO_CUT and not _has_blocks(module):
        yield name, module, [layer for layer in layers if _can_wrap(layer)]
        return
    repeats = Counter(type(part) for _, part in parts)
    for part_name, part in parts:
        is_layer = repeats[type(part)] >= _FEWEST_LAYERS
        is_flat = repeats[type(part)] == 1 and isinstance(part, nn.Sequential)
        if fsdp.spans_units(part) or (not is_layer and (_has_blocks(part) or is_flat)):
            inside = list(_search(part_name, part))
            yield from inside
            if inside:
                continue
        if _can_wrap(part) and (_is_composite(part) or is_recomputed(part)):
            yield part_name, part, []


def _parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The children that get called: containers count as what they hold."""
    for key, child in module.named_children():
        full = f"{name}.{key}" if name else key
        if not has_forward(child):
            yield from _parts(full, child)
        elif not isinstance(child, ParametrizationList):
            yield full, child


def _is_composite(module: nn.Module) -> bool:
    """Whether it makes activations of its own, beside its output."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return True
    own_code = not type(module).__module__.startswith("torch.nn.")
    return any(_parts("", module)) or (own_code and next(module.parameters(), None) is not None)


def _has_blocks(module: nn.Module) -> bool:
    """Whether, at any depth, a list holds two blocks of one class.

    A block has two weight matrices or more: a convolution with its norm is only a layer.
    """
    for parent in module.modules():
        listed = isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        if listed or parent is module:
            blocks = Counter(type(part) for _, part in _parts("", parent) if _matrices(part) >= 2)
            if max(blocks.values(), default=0) >= (2 if listed else 3):
                return True
    return False


def _matrices(module: nn.Module) -> int:
    return sum(weight.ndim >= 2 for weight in module.parameters())


def _can_wrap(module: nn.Module) -> bool:
    # A replay needs gathered weights, and FSDP gathers one unit at a time.
    is_eager = not isinstance(module, torch.jit.ScriptModule)
    return has_forward(module) and is_eager and not fsdp.spans_units(module)
