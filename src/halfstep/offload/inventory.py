"""Find a model's blocks, and what of its parameters may leave, from shapes and dtypes alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import errors
from halfstep.kernels.layout import is_dense
from halfstep.memory.footprint import Footprint
from halfstep.memory.search import Found, find_regions
from halfstep.offload.placement import Demand, Item, Kind, Placement, place
from halfstep.optim.fused import rule_of, weights_of
from halfstep.tensors import CASTABLE, size_name
from halfstep.weights.masters import FORMATS
from halfstep.weights.moments import PACKED_SHARE
from halfstep.weights.state import States
from halfstep.wrappers import has_forward

LEAST = 1 << 12  # elements; a smaller parameter has only a few pages
# Each is a share of the budget, inverted, and the most bytes.
_FOR_OBJECTS, _MOST_FOR_OBJECTS = 12, 64 << 20
_FOR_HEAP, _MOST_FOR_HEAP = 4, 512 << 20
_LIKE_ADAM = 8  # bytes of moments for each element, while the optimizer is not known
_IN_OWN_STEP = 12  # bytes at least for each element: a master, a true gradient and a temporary


class Block(NamedTuple):
    """A module whose weights come and go together."""

    model: nn.Module
    module: nn.Module
    weights: tuple[Tensor, ...]
    span: int = 1  # blocks that its replay runs, with itself
    is_region: bool = False


class Peaks(NamedTuple):
    """The most bytes that a pass holds while it keeps nothing."""

    with_gradients: int
    without_gradients: int


class Inventory:
    """The blocks of some models. A weight that is in none of them stays in memory."""

    def __init__(self, states: States, device: torch.device) -> None:
        self._states, self._device = states, device
        self._models: dict[nn.Module, bool] = {}  # and whether each is trained
        self.blocks: list[Block] = []

    def add(self, models: Sequence[nn.Module], *, training: bool) -> Callable[[], None]:
        """Returns what takes them out again."""
        before, known = (self._models, self.blocks), {block.module for block in self.blocks}
        found = (block for model in models for block in _blocks(model, model, find_regions(model)))
        new = {block.module: block for block in found if block.module not in known}
        self._models = self._models | dict.fromkeys(models, training)
        self.blocks = [*self.blocks, *new.values()]

        def undo() -> None:
            self._models, self.blocks = before

        return undo

    def blocks_of(self, models: Sequence[nn.Module]) -> list[tuple[int, Block]]:
        return [(index, each) for index, each in enumerate(self.blocks) if each.model in models]

    def weights(self) -> dict[Tensor, bool]:
        """Each with whether its model is trained."""
        return {w: trained for model, trained in self._models.items() for w in model.parameters()}

    def demand(
        self,
        optimizers: Sequence[Optimizer],
        passes: int = 1,
        in_flight: int = 1,
        dtypes: Mapping[Tensor, torch.dtype] | None = None,
        borrowed: Container[Tensor] = (),
        has_shelf: bool = False,
    ) -> Demand:
        """`dtypes`: those that weights are about to get. `has_shelf`: files behind a GPU's host."""
        # A block's weights may have been replaced or added to since.
        self.blocks = [b._replace(weights=tuple(b.module.parameters())) for b in self.blocks]
        users = defaultdict(list)
        for index, block in enumerate(self.blocks):
            for weight in block.weights:
                users[weight].append(index)
        moments = _moment_bytes(optimizers)
        # DDP keeps a copy of all gradients anyway, and a collective may be reading one.
        replicated = dist.is_available() and dist.is_initialized()
        # DDP refuses a model whose parameters are on two kinds of device.
        visitors, items = self._visitors() if has_shelf and not replicated else set(), []
        for weight, trained in self.weights().items():
            dtype, count = (dtypes or {}).get(weight, weight.dtype), weight.numel()
            is_kept = dtype is weight.dtype and weight.device == self._device
            if not _is_plain(weight):
                continue
            size, blocks = count * dtype.itemsize, tuple(users[weight])
            can_leave = bool(blocks) and not (is_kept and _shares_memory(weight))
            each = moments.get(weight, _LIKE_ADAM if trained and not optimizers else None)
            if not weight.requires_grad or (each is None and weight not in moments):
                shelved = weight in visitors
                stays = (is_kept or (shelved and dtype is weight.dtype)) and weight in borrowed
                if can_leave or (blocks and stays):
                    items.append(Item(weight, Kind.FROZEN, size, blocks, stays, shelved))
            elif each is not None and dtype in CASTABLE:
                compact = self._states[weight].compact
                form = FORMATS.get((dtype, compact))
                each = each * (PACKED_SHARE if compact else 1)
                each += form.dtype.itemsize if form else 0
                each += sum(twin.itemsize for twin in self._states[weight].averages)
                items += [Item(weight, Kind.STATE, int(each * count))] * bool(each)
                items += [Item(weight, Kind.WEIGHT, size, blocks)] * can_leave
                if blocks and not replicated:
                    summed = size if passes == 1 else 4 * count
                    first = size * (summed > size)
                    items.append(Item(weight, Kind.GRADIENT, summed, blocks, first=first))
        return Demand(tuple(items), tuple(each.span for each in self.blocks), passes, in_flight)

    def _visitors(self) -> set[Tensor]:
        """The frozen weights that only the forward of a repeated block is expected to use.

        Models use an embedding or a head in other places too, and ask their first parameter for
        their device. An RNN wants its weights in one buffer.
        """
        copies = Counter(type(block.module) for block in self.blocks)
        found, others = set[Any](), set[Any](next(m.parameters(), None) for m in self._models)
        for block in self.blocks:
            is_repeated = block.is_region and copies[type(block.module)] > 1
            is_plain = not any(isinstance(each, nn.RNNBase) for each in block.module.modules())
            has_matrices = sum(weight.ndim > 1 for weight in block.weights) > 1
            (found if is_repeated and is_plain and has_matrices else others).update(block.weights)
        return {w for w in found - others if w.is_floating_point() and not w.requires_grad}


def check_optimizers(
    optimizers: Sequence[Optimizer], limit: int | None, demand: Demand | None = None
) -> None:
    """Refuse one whose own code steps, if what it trains would have to leave.

    Without a limit, warn if that is more than all that can leave.
    """
    for optimizer in (each for each in optimizers if rule_of(type(each)) is None):
        count = sum(weight.numel() for weight in weights_of(optimizer) if weight.requires_grad)
        cause = (
            f"{type(optimizer).__name__} steps all its weights at once, so offload= cannot move "
            f"them or their state. They need more than {size_name(_IN_OWN_STEP * count)}"
        )
        cure = "Use torch.optim.AdamW, Adam, SGD or Muon, or train fewer parameters"
        if limit is not None and _IN_OWN_STEP * count > limit:
            raise ValueError(f"{cause}, and memory= is {size_name(limit)}. {cure}.")
        if limit is None and demand and 4 * count > sum(item.size for item in demand.items):
            errors.warn(f"{cause} of memory. {cure}, or give memory= a size that allows for them.")


class Headroom(NamedTuple):
    """Bytes for Python's objects, and for the heap's free blocks."""

    objects: int = 0
    heap: int = 0


def headroom(device: torch.device, limit: int | None) -> Headroom:
    """What a run that offloads anyway leaves unplanned.

    On a CPU they share the memory with the tensors. To read a little more costs next to nothing,
    but a heap without room is trimmed so often that every temporary has to be faulted in.
    """
    if not limit or device.type != "cpu":
        return Headroom()
    objects = min(limit // _FOR_OBJECTS, _MOST_FOR_OBJECTS)
    return Headroom(objects, min(limit // _FOR_HEAP, _MOST_FOR_HEAP))


def fit(
    demand: Demand, whole: Footprint, peaks: Peaks, limit: int | None, device: torch.device
) -> Placement:
    """Weights and state come first: activations can be made again, and get what is left over."""
    if limit is None:
        return place(demand, None)
    whole = whole._replace(accumulating=demand.passes > 1)
    in_pass = whole.summed + peaks.without_gradients if whole.accumulating else peaks.with_gradients
    if max(whole.weights + whole.state + in_pass, whole.at_update) <= limit:
        return Placement()
    others = whole.weights + whole.state + whole.summed - sum(item.size for item in demand.items)
    if whole.accumulating and any(item.kind is Kind.GRADIENT for item in demand.items):
        others -= whole.widening  # a sum that is away is widened a slice at a time
    others += sum(headroom(device, limit))
    return place(demand, limit - others - max(peaks.without_gradients, whole.update))


def resident(whole: Footprint, demand: Demand, placement: Placement) -> Footprint:
    """What the budget has to count. The window counts among the weights."""
    if not placement.away:
        return whole
    sizes = placement.sizes
    counted = whole._replace(
        parameters=whole.parameters - sizes[Kind.WEIGHT] - sizes[Kind.FROZEN] + placement.window,
        masters=0,
        moments=max(0, whole.state - sizes[Kind.STATE]),
        to_come=0,
        averages=0,
        absent=placement.window,
    )
    if not sizes[Kind.GRADIENT]:
        return counted
    # Those that stay are counted all through the pass, as sums are.
    staying = (whole.in_fp32[2] if demand.passes > 1 else whole.gradients) - sizes[Kind.GRADIENT]
    in_fp32 = (*whole.in_fp32[:2], staying)
    absent = placement.window + (0 if whole.accumulating else staying)
    return counted._replace(
        gradients=staying, in_fp32=in_fp32, widening=0, accumulating=True, absent=absent
    )


def _moment_bytes(optimizers: Sequence[Optimizer]) -> dict[Tensor, float | None]:
    """For each element. None where the optimizer's own code steps, which needs all at once."""
    found: dict[Tensor, float | None] = {}
    for optimizer in optimizers:
        rule = rule_of(type(optimizer))
        for group in optimizer.param_groups:
            each = None if rule is None else 4 * len(rule.from_group(group).kept())
            found.update(dict.fromkeys(group["params"], each))
    return found


def _is_plain(weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and weight.layout is torch.strided
    return plain and weight.numel() >= LEAST and is_dense(weight)


def _shares_memory(weight: Tensor) -> bool:
    """With other tensors, as a part of a flat buffer does, or with other processes."""
    is_part = weight.untyped_storage().nbytes() != weight.nbytes
    return is_part or (weight.is_cpu and weight.is_shared())


def _blocks(
    model: nn.Module, module: nn.Module, regions: Mapping[nn.Module, Found]
) -> Iterator[Block]:
    """The regions, and the layers outside them. A flat stack of layers gives each of those."""
    weights = tuple(module.parameters())
    if not any(map(_is_plain, weights)) or isinstance(module, torch.jit.ScriptModule):
        return
    cuts = regions[module].cuts if module in regions else {}
    if cuts and not any(spacing.nbytes for spacing in cuts.values()):
        span = max(spacing.layers for spacing in cuts.values())
        yield from (Block(model, layer, tuple(layer.parameters()), span) for layer in cuts)
    elif module in regions or (has_forward(module) and _is_a_layer(module)):
        yield Block(model, module, weights, is_region=module in regions)
    else:
        for child in module.children():
            yield from _blocks(model, child, regions)


def _is_a_layer(module: nn.Module) -> bool:
    return not any(True for child in module.children() for _ in child.parameters())
