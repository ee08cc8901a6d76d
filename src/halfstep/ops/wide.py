"""Wide arithmetic: store 16 bits, compute in fp32, round the result once.

A CPU without a 16-bit matrix unit emulates one, many times slower than it runs fp32. Here torch's
own fp32 operation does the work, so every option and double backward come with it, and backward
needs no cast policy. Saved-tensor hooks keep the 16-bit operand in place of its widened copy.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import errors, internals
from halfstep.containers import map_nested
from halfstep.ops.casts import cast_call
from halfstep.tensors import HALF, unexpanded

TILE = 1 << 22  # elements of a weight that are widened at once
PIECE = 1 << 19  # elements of a batch that are convolved at once, so that they stay in cache


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), internals.version(tensor)


def _take(kept: tuple[Tensor, int]) -> Tensor:
    tensor, version = kept
    if internals.version(tensor) != version:  # hooks switch off autograd's own check
        raise errors.edited("an operation", tensor.shape)
    return tensor


class Recipe(NamedTuple):
    """How backward makes a tensor again from a smaller one."""

    source: Tensor
    make: Callable[[Tensor], Tensor]


class _Saved(NamedTuple):
    """What the outer hooks made of a saved tensor, or of the source in its recipe."""

    packed: Any
    unpack: Callable[[Any], Tensor]
    make: Callable[[Tensor], Tensor] | None = None
    view: tuple[Any, ...] = ()  # where the saved tensor lay in what is made
    made_bytes: int = 0
    source: tuple[Any, ...] = ()  # its shape, strides and dtype


def _unpack(saved: _Saved) -> Tensor:
    tensor = saved.unpack(saved.packed)
    if saved.make is None:
        return tensor
    if (tensor.shape, tensor.stride(), tensor.dtype) != saved.source:
        tensor = _laid_out_again(tensor, *saved.source)
    return saved.make(tensor).as_strided(*saved.view)


def _laid_out_again(tensor: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    """Hooks keep only values, as `save_on_cpu` does, but a view needs them in their first order."""
    like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return torch.empty_like(like, device=tensor.device).copy_(tensor.detach())


def packed_source(packed: Any) -> Any:
    """What is really held for something that a graph has saved, if it went through our hooks."""
    while isinstance(packed, _Saved):
        packed = packed.packed[0] if packed.unpack is _take else packed.packed
    return packed


def remade_bytes(packed: Any) -> int:
    """The size of what backward makes, for one node, of something that a graph has saved."""
    size = 0
    while isinstance(packed, _Saved):
        size, packed = size + packed.made_bytes, packed.packed
    return size


class _Widening:
    """A context in which the copies that `widen` makes are not kept for backward."""

    def __init__(self) -> None:
        self._sources: dict[int, Recipe] = {}
        self._hooked = torch.is_grad_enabled() and internals.can_hook_saved_tensors()
        self._copies: list[Tensor] = []  # held, so that no other storage takes their identity

    def __enter__(self) -> "_Widening":
        # Ours would shadow those of a checkpoint or a region, so we hand everything on to them.
        self._outer = (self._hooked and internals.saved_tensor_hooks()) or (_keep, _take)
        hooks = internals.hooking_saved_tensors
        self._hooks: Any = hooks(self._pack, _unpack) if self._hooked else nullcontext()
        self._hooks.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._hooks.__exit__(*error)
        self._hooks, self._outer = None, (_keep, _take)
        self._sources.clear()  # the graph holds on to this object
        self._copies.clear()

    def widen(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALF:
            return tensor
        wide = tensor.float()
        self.remake(wide, Recipe(tensor, Tensor.float))
        return wide

    def remake(self, tensor: Tensor, recipe: Recipe) -> None:
        """Keep the recipe in place of anything in this tensor's storage."""
        if self._hooked and internals.has_own_memory(tensor):
            self._sources[internals.storage_id(tensor)] = recipe
            self._copies.append(tensor)

    def release(self, wide: Tensor) -> None:
        """For a copy that has had its last use."""
        self._sources.pop(internals.storage_id(wide), None)
        self._copies = [copy for copy in self._copies if copy is not wide]

    def _pack(self, saved: Tensor) -> _Saved:
        is_plain = internals.has_own_memory(saved)
        recipe = self._sources.get(internals.storage_id(saved)) if is_plain else None
        pack, unpack = self._outer
        if recipe is None:
            return _Saved(pack(saved), unpack)
        source, make = recipe
        size = max(saved.untyped_storage().nbytes(), 4 * source.numel())  # made in fp32
        form = source.shape, source.stride(), source.dtype
        return _Saved(pack(source), unpack, make, _view_of(saved), size, form)


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def in_fp32(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`func` on fp32 copies of its 16-bit operands, which backward makes again."""
    if torch.compiler.is_compiling():  # it decides itself what to keep
        args, kwargs = cast_call(args, kwargs, torch.float32)  # 2.11 cannot compile `map_nested`
        return func(*args, **kwargs)
    with _Widening() as context:
        args, kwargs = map_nested(context.widen, (args, kwargs))
        return func(*args, **kwargs)


class Remade:
    """Makes the result of an elementwise function again, unless it has been told to hold it."""

    def __init__(self, in_place: Callable[[Tensor], Tensor]) -> None:
        self._in_place = in_place
        self._held: tuple[Tensor, int] | None = None

    def hold(self, result: Tensor) -> None:
        """Backward must see what is written to it through `.data`, as it does in plain autograd."""
        self._held = self._held or _keep(result)

    def __call__(self, kept: Tensor) -> Tensor:
        if self._held is not None and internals.version(self._held[0]) == self._held[1]:
            return self._held[0]
        return self._in_place(kept.detach().float())


def saving_input(in_place: Callable[[Tensor], Tensor], input: Tensor) -> tuple[Tensor, Recipe]:
    """An elementwise function in fp32, whose result backward makes again from the 16-bit input."""
    wide = input.float()
    # A copy: torch saves only the result, so programs are free to edit the input.
    source = torch.empty_like(wide, dtype=input.dtype).copy_(input.detach())
    recipe = Recipe(source, Remade(in_place))
    return without_saving([(wide, recipe)], in_place, [wide]), recipe


def narrowed(tensor: Tensor, dtype: torch.dtype, of: Recipe | None) -> tuple[Tensor, Recipe | None]:
    """A cast, and its recipe if the tensor's storage has one or is smaller than the cast."""
    cast, view = tensor.to(dtype), _view_of(tensor)
    if of is not None:
        make = of.make
        return cast, Recipe(of.source, lambda kept: make(kept).as_strided(*view).to(dtype))
    if tensor.untyped_storage().nbytes() < tensor.numel():  # expanded
        small = tensor.detach()[unexpanded(tensor)].to(dtype)
        strides = cast.stride()
        return cast, Recipe(
            small, lambda kept: kept.new_empty_strided(view[0], strides).copy_(kept.detach())
        )
    return cast, None


def without_saving(
    recipes: Iterable[tuple[Tensor, Recipe]], func: Callable[..., Any], args: Iterable[Any]
) -> Any:
    """`func(*args)`, whose backward makes these tensors from their recipes."""
    with _Widening() as context:
        for tensor, recipe in recipes:
            context.remake(tensor, recipe)
        return func(*args)


def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    """`func` on operands of the 16-bit `dtype`, with a result of that dtype."""
    return map_nested(lambda tensor: tensor.to(dtype), in_fp32(func, args, kwargs))


def linear_in_tiles(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a weight, such as a vocabulary head, too large to widen whole."""
    rows = max(1, TILE // weight.shape[1])
    tiles = weight.split(rows)
    biases = [None] * len(tiles) if bias is None else bias.expand(len(weight)).split(rows)
    wide_input = input.float()  # shared, so that the tiles' gradients add up in fp32
    outputs = [
        call(F.linear, (wide_input, tile, part), {}, weight.dtype)
        for tile, part in zip(tiles, biases, strict=True)
    ]
    return torch.cat(outputs, -1)


def samples_in_a_piece(input: Tensor, weight: Tensor) -> int:
    """Enough for all threads, and to outweigh the work on the weight that each piece repeats."""
    channels = max(input.shape[1], len(weight))
    sample = max(1, channels * math.prod(input.shape[2:]))
    return max(2, torch.get_num_threads(), max(PIECE, 2 * weight.numel()) // sample)


def convolve_in_pieces(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Torch makes several fp32 copies of what it convolves, and fresh memory is slow."""
    outputs, input = [], args[0]
    with _Widening() as context:
        # Shared, so that the pieces' gradients add up in fp32.
        rest, kwargs = map_nested(context.widen, (args[1:], kwargs))
        # Even ones: torch gives a last piece of one sample another kernel, and another layout.
        count = len(input) // samples_in_a_piece(input, args[1])
        for piece in input.split([(len(input) + i) // count for i in range(count)]):
            wide = context.widen(piece)
            outputs.append(func(wide, *rest, **kwargs).to(input.dtype))
            context.release(wide)
    return torch.cat(outputs)
