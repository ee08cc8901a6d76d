"""Choose the modules of a model that become regions, from its tree of modules and their shapes.

The peak is every region's input, and all the activations of one region. So a module is either one
region, or is *opened* and gives its parts. A *block* has two weight matrices or more: a convolution
with its norm is only a *layer*. Blocks stay whole, and what runs many in a row is opened.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from halfstep.internals import fsdp
from halfstep.memory.regions import Spacing, is_recomputed
from halfstep.wrappers import has_forward

_LISTS = nn.Sequential | nn.ModuleList | nn.ModuleDict
_SAVED_BY_A_MATRIX = 3  # with its norm and its activation, in multiples of a block's input
_FEWEST_IN_A_STACK = 4  # layers; a stem or a head has fewer
_MOST_IN_A_BLOCK = 10  # matrices, as in a decoder layer with cross-attention
# Cutting a block keeps one more input and spares about ten, so it pays only in the last few.
_LAST_TO_CUT = 4
_WORTH_A_CUT = 1 << 20  # bytes of a block's input; below that the host's time counts for more


class Found(NamedTuple):
    """A module that is to be a region.

    Attributes:
        cuts: The modules inside it before which the region may be cut, and when.
    """

    name: str
    cuts: dict[nn.Module, Spacing]


def find_regions(model: nn.Module) -> dict[nn.Module, Found]:
    """The modules to recompute: repeated blocks or layers, else children, else the model itself."""
    found = dict(_search("", model, Counter(map(type, model.modules()))))
    return found or ({model: Found("", {})} if _can_wrap(model) else {})


def _search(name: str, module: nn.Module, uses: Counter[type]) -> Iterator[tuple[nn.Module, Found]]:
    if is_recomputed(module):
        yield module, Found(name, {})
        return
    parts = dict(_parts(name, module))
    opened = _to_open(module, uses)
    if _can_wrap(module) and _is_flat(module) and not any(map(_holds_many, opened)):
        yield module, Found(name, _cuts_of_a_stack(module))
        return
    copies = Counter(map(_kind, parts.values()))
    to_come = copies.copy()
    for part_name, part in parts.items():
        to_come[kind := _kind(part)] -= 1
        inside = list(_search(part_name, part, uses)) if part in opened else []
        yield from inside
        if not inside and _can_wrap(part) and (_is_composite(part) or is_recomputed(part)):
            # A block without copies may be called in a loop, and then no call is the last.
            is_late = copies[kind] > 1 and to_come[kind] < _LAST_TO_CUT
            yield part, Found(part_name, _cuts_of_a_block(part) if is_late else {})


def _to_open(module: nn.Module, uses: Counter[type]) -> set[nn.Module]:
    """Those of its parts that are better as several regions, or as one that is cut."""
    parts = _called(module)
    classes, kinds = Counter(map(type, parts)), Counter(map(_kind, parts))
    named = set() if isinstance(module, _LISTS) else set(module.children())

    def opens(part: nn.Module) -> bool:
        if blocks := _blocks_in(part):
            return _is_stage(part, blocks, kinds[_kind(part)])
        is_chain = type(part) is nn.Sequential
        count = (classes if is_chain else uses)[type(part)]
        if count == 1:
            return isinstance(part, nn.Sequential) or _holds_many(part)
        return count == 2 and part in named and _holds_many(part)  # an encoder and a decoder

    return {part for part in parts if fsdp.spans_units(part) or opens(part)}


def _is_stage(module: nn.Module, blocks: list[nn.Module], copies: int) -> bool:
    """Whether to open one of `copies` alike modules, which has blocks of its own."""
    if copies == 1:
        return True
    inner = {weight for block in blocks for weight in block.parameters()}
    beside = [weight for weight in _matrices(module) if weight not in inner]
    size = min(len(_matrices(block)) for block in blocks)
    # Beside an attention or a router they are experts, or heads. Those run side by side, and the
    # code that joins them would be left outside any region.
    if len(beside) >= size or any(w.ndim == 2 and len(blocks) in w.shape for w in beside):
        return False
    # Each further block costs an input in every copy, and saves its activations only once.
    return copies < _SAVED_BY_A_MATRIX * size


def _blocks_in(module: nn.Module) -> list[nn.Module]:
    """At any depth: two blocks in a chain, two of one class in a list, or three as its children."""
    found = []
    for parent in module.modules():
        listed = isinstance(parent, _LISTS)
        if listed or parent is module:
            blocks = [part for part in _called(parent) if len(_matrices(part)) >= 2]
            classes, is_chain = Counter(map(type, blocks)), type(parent) is nn.Sequential
            for block in blocks:
                if (len(blocks) if is_chain else classes[type(block)]) >= (2 if listed else 3):
                    found.append(block)
    return list(dict.fromkeys(found))


def _holds_many(module: nn.Module) -> bool:
    """Whether it is more than a block: it has blocks, a stack of layers, or just many matrices."""
    if len(_matrices(module)) > _MOST_IN_A_BLOCK or _blocks_in(module):
        return True
    for parent in module.modules():
        sizes = {part: size for part in _called(parent) if (size := len(_matrices(part)))}
        # Children by name may be branches or projections, unless they change the resolution.
        if sum(isinstance(parent, _LISTS) or _resamples(x) for x in sizes) >= _FEWEST_IN_A_STACK:
            return True
        # With little beside one large block, it may well call that in a loop, as ALBERT does.
        if max(sizes.values(), default=0) >= max(sum(sizes.values()) - 1, _FEWEST_IN_A_STACK):
            return True
    return False


def _is_flat(module: nn.Module) -> bool:
    """Whether it runs many of torch's own layers, which as regions would save nothing."""
    plain = [part for part in _called(module) if _has_weights(part) and not _is_composite(part)]
    return len(plain) >= _FEWEST_IN_A_STACK and not _blocks_in(module)


def _cuts_of_a_stack(module: nn.Module) -> dict[nn.Module, Spacing]:
    """The square root balances what the cuts keep against what one stretch replays."""
    parts = _called(module)
    every = math.ceil(math.sqrt(sum(map(_has_weights, parts))))
    cuts, resampled = {}, False
    for part in parts:
        # Most of the bytes lie on one side of a change of resolution, so that always gets a cut.
        resampled = resampled or _resamples(part)
        if _has_weights(part) and _can_wrap(part):
            cuts[part], resampled = Spacing(1 if resampled else every), False
    return cuts


def _cuts_of_a_block(module: nn.Module) -> dict[nn.Module, Spacing]:
    """Between its attention and its MLP, so that their activations are never alive together."""
    halves = [part for part in _called(module) if len(_matrices(part)) >= 2 and _can_wrap(part)]
    return dict.fromkeys(halves if len(halves) in (2, 3) else (), Spacing(1, _WORTH_A_CUT))


def _resamples(module: nn.Module) -> bool:
    for each in module.modules():
        stride = vars(each).get("stride", 1)
        steps = stride if isinstance(stride, tuple | list) else [stride]
        if isinstance(each, nn.Upsample) or any(isinstance(n, int) and n > 1 for n in steps):
            return True
    return False


def _parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The children that get called: containers count as what they hold."""
    for key, child in module.named_children():
        full = f"{name}.{key}" if name else key
        if not has_forward(child):
            yield from _parts(full, child)
        elif not isinstance(child, ParametrizationList):
            yield full, child


def _called(module: nn.Module) -> list[nn.Module]:
    return [part for _, part in _parts("", module)]


def _kind(module: nn.Module) -> tuple[type, torch.Size | None]:
    """Layers of one stack have the same class and width. Stages differ in width."""
    return type(module), next((weight.shape for weight in _matrices(module)), None)


def _is_composite(module: nn.Module) -> bool:
    """Whether it makes activations of its own, beside its output."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return True
    own_code = not type(module).__module__.startswith("torch.nn.")
    return any(_parts("", module)) or (own_code and _has_weights(module))


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    """Its weight matrices and filters. A frozen one with a low-rank adapter counts once."""
    # The gain of a weight norm, or a layer scale, may have many dimensions and yet be a vector.
    own = module.parameters(recurse=False)
    found = [w for w in own if w.ndim == 2 or (w.ndim > 2 and w.numel() > max(w.shape))]
    found += [weight for child in module.children() for weight in _matrices(child)]
    frozen = [weight for weight in found if not weight.requires_grad]
    return frozen if len(found) == 3 and len(frozen) == 1 else found


def _can_wrap(module: nn.Module) -> bool:
    # A replay needs gathered weights, and FSDP gathers one unit at a time.
    is_eager = not isinstance(module, torch.jit.ScriptModule)
    return has_forward(module) and is_eager and not fsdp.spans_units(module)
