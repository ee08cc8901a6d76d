"""The dispatch mode that runs ATen operations on fake tensors, beneath all of halfstep's own."""

import functools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import internals
from halfstep.devices.late import Readings
from halfstep.internals import fakes
from halfstep.memory import scratch
from halfstep.memory.program import Traits, flatten, traits_of
from halfstep.memory.storages import PLAIN, layout_of
from halfstep.planning import assumptions
from halfstep.planning.fakes import CPU, Ledger, Record, blank_storage, is_small, on
from halfstep.planning.shapes import Shaped, Shapes, with_tensors

_NO_DATA = (
    "set_",
    "is_set_to",
    "is_same_size",
    "record_stream",
    "is_pinned",
    "_fused_sdp_choice",
    "unsafe_split",
    "unsafe_split_with_sizes",
)
_LOOKUPS = ("index.Tensor", "index_select")
_MASKS = (torch.bool, torch.uint8)
# Under a dispatch mode backward calls these where it would otherwise write in place.
_IN_PLACE = ("add.Tensor", "scatter_add", "index_add", "index_put", "scatter.src")


class Stopped(BaseException):
    """An operation cannot run on fake tensors. It is no `Exception`, which a model might catch."""


class _Kind(NamedTuple):
    """What is read once from an operation's name and schema."""

    name: str  # without its namespace
    traits: Traits
    has_parts: bool
    reads_nothing: bool
    needs_values: bool  # for its result, or for its result's shape


@functools.cache
def _kind(func: Any) -> _Kind:
    traits, (space, _, name) = traits_of(func), func.name().partition("::")
    has_parts = fakes.is_composite(func) or func.name() == "halfstep::index_add_"
    reads_nothing = traits.view or name.partition(".")[0] in _NO_DATA or space == "profiler"
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return _Kind(name, traits, has_parts, reads_nothing, not tags.isdisjoint(func.tags))


class FakeOperations(internals.TorchDispatchMode):
    """Gives each operation results of the right shapes, and has the ledger count them.

    Attributes:
        assumed: The assumptions that have decided a shape or a branch.
        is_strict: Whether the user's code is running, which gets no value that is not known.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger, self._shapes = ledger, Shapes()
        self.assumed: dict[str, None] = {}
        self.is_strict = False
        self._doubtful: tuple[Record, int] | None = None  # a sample, unless this storage is freed

    @contextmanager
    def for_halfstep(self) -> Iterator[None]:
        """For halfstep's own checks of values, which then find nothing wrong."""
        before, self.is_strict = self.is_strict, False
        try:
            yield
        finally:
            self.is_strict = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and not set(types) <= set(PLAIN):  # deferred logits come back as plain tensors
            return NotImplemented
        kind, kwargs = _kind(func), kwargs or {}
        with internals.disable_function_modes():
            if kind.has_parts:
                with self:
                    return fakes.run_parts(func, args, kwargs)
            try:
                return self._run(func, kind, args, kwargs)
            except NotImplementedError as error:
                raise Stopped(str(func), str(error).partition("\n")[0]) from error

    def _run(self, func: Any, kind: _Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        ledger, operands = self.ledger, list[Tensor]()
        if kind.name == "lift_fresh":  # made by `torch.tensor`, or on the memory of an array
            return ledger.holding(args[0].clone(), CPU) if args[0].is_cpu else args[0]

        def own(tensor: Tensor) -> Tensor:
            operands.append(ledger.own(tensor))
            return operands[-1]

        args, kwargs = with_tensors(own, args), with_tensors(own, kwargs)
        if kind.reads_nothing:
            result = func(*args, **kwargs)
            if kind.name.startswith("set_"):
                ledger.enter(result)
            return result
        if kind.name == "resize_":
            self._grow(args[0], torch.Size(args[1]).numel() * args[0].element_size())
            return func(*args, **kwargs)
        result = self._results(func, kind, args, kwargs, operands)
        self._count(func, kind, args, operands, result)
        return result

    def _results(
        self, func: Any, kind: _Kind, args: Any, kwargs: dict[str, Any], operands: list[Tensor]
    ) -> Any:
        traits, ledger = kind.traits, self.ledger
        written = (
            [t for t in traits.written(args, kwargs) if t is not None] if traits.writes else []
        )
        read = operands[traits.shape_only :]
        if traits.overwrites:
            read = [t for t in read if not any(t is w and _is_whole(w) for w in written)]
        records = [ledger.enter(tensor) for tensor in read if tensor.numel()]
        is_known = all(record.known for record in records) and not traits.uninitialised
        assumed = {each for record in records for each in record.assumptions}
        device = _device_of(operands, kwargs)
        if kind.name == "_pack_padded_sequence":
            return self._packed(func, *args)
        if kind.name == "index.Tensor":
            args = args[0], self._without_masks(args[1])
        elif kind.needs_values and not _has_its_size(kind, kwargs):
            if is_known:
                self.assumed.update(dict.fromkeys(sorted(assumed)))
                return self._computed(func, args, kwargs, written, device, assumed)
            return self._without_values(func, kind, args, device)
        shaped = self._shapes.of(func, args, kwargs)
        if is_known and func.namespace == "aten" and _are_small(shaped, written, self.is_strict):
            assumed |= {assumptions.DRAWN} if traits.random else set()
            return self._computed(func, args, kwargs, written, device, assumed)
        for tensor in written:
            record = ledger.enter(tensor)
            record.known, record.values = False, None
        result = with_tensors(lambda each: self._made(each, operands, device), shaped, Shaped)
        if assumptions.is_choice(kind.name) and not written:
            self._choose_evenly(kind.name, args, flatten(result)[-1])
        return result

    def _made(self, shaped: Shaped, operands: list[Tensor], device: torch.device) -> Tensor:
        if shaped.operand is None:
            return self.ledger.blank(shaped.layout, shaped.size, device)
        tensor, (_, _, sizes, strides) = operands[shaped.operand], shaped.layout
        if tensor.shape != sizes:  # an `out` argument
            self._grow(tensor, shaped.size)
            tensor.as_strided_(sizes, strides)
        return tensor

    def _grow(self, tensor: Tensor, size: int) -> None:
        size += int(tensor.storage_offset()) * tensor.element_size()
        if size > tensor.untyped_storage().nbytes():
            tensor.set_(blank_storage(size, tensor.device), *layout_of(tensor)[1:])
            self.ledger.enter(tensor).is_fake = True

    def _computed(
        self, func: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor],
        device: torch.device, assumed: set[str],
    ) -> Any:  # fmt: skip
        """By the CPU's kernel, from values that are known."""
        ledger, targets = self.ledger, {}
        for tensor in written:
            record = ledger.enter(tensor)
            if not (record.known or tensor.is_cpu):
                record.values = torch.UntypedStorage(tensor.untyped_storage().nbytes())
            record.known, record.assumptions = True, frozenset(assumed)

        def real(tensor: Tensor) -> Tensor:
            if not ledger.enter(tensor).known and not tensor.is_cpu:  # only its shape is read
                return torch.empty((), dtype=tensor.dtype, device=CPU).expand(tensor.shape)
            values = ledger.values_of(tensor)
            targets[id(values)] = tensor, values
            return values

        def fake(values: Tensor) -> Tensor:
            if id(values) in targets:
                return targets[id(values)][0]
            return ledger.holding(values, device, assumed)

        args, kwargs = with_tensors(real, (args, kwargs))
        # The user's own generators stay as they are.
        args, kwargs = with_tensors(lambda _: None, (args, kwargs), torch.Generator)
        kwargs.update({key: to for key, to in _ON_HOST.items() if key in kwargs})
        if func.name() == "aten::histc" and not args[0].is_floating_point():  # as a GPU allows
            return fake(func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype))
        return with_tensors(fake, func(*args, **kwargs))

    def _packed(self, func: Any, input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        """Its shape depends only on the lengths, so the CPU's kernel can pack a stand-in."""
        record = self.ledger.enter(lengths)
        if not record.known or assumptions.EVEN in record.assumptions:  # that is no bound here
            raise NotImplementedError("it needs the values of a tensor that the model computes")
        self.assumed.update(dict.fromkeys(sorted(record.assumptions)))
        steps = torch.empty(input.shape[:2], dtype=torch.bool, device=CPU)
        rows, sizes = func(steps, self.ledger.values_of(lengths), batch_first)
        like = torch.empty(len(rows), *input.shape[2:], dtype=input.dtype, device="meta")
        data = self.ledger.blank(layout_of(like), like.nbytes, input.device)
        return data, self.ledger.holding(sizes, CPU, record.assumptions)

    def _without_values(self, func: Any, kind: _Kind, args: Any, device: torch.device) -> Any:
        """For an operation that needs values that are not known."""
        if not self._asks_for_the_user():
            if func is fakes.READ_SCALAR:
                return torch.zeros((), dtype=args[0].dtype, device=CPU).item()
            if kind.name in ("equal", "allclose"):
                return True
            if kind.name == "nonzero":
                return self.ledger.holding(torch.empty(0, args[0].ndim, dtype=torch.long), device)
        if (largest := assumptions.largest_result(kind.name, args)) is None:
            raise NotImplementedError("it needs the values of a tensor that the model computes")
        self.assumed[largest[1]] = None
        return with_tensors(lambda t: self.ledger.blank(layout_of(t), t.nbytes, device), largest[0])

    def _asks_for_the_user(self) -> bool:
        """Within a pass, halfstep reads values for its warnings through `Readings`."""
        codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
        return self.is_strict and Readings.add.__code__ not in codes

    def _without_masks(self, indices: list[Any]) -> list[Any]:
        """The same indices, with the places that each mask selects."""
        plain = []
        for index in indices:
            if index is None or index.dtype not in _MASKS:
                plain.append(index)
            else:
                with self:
                    plain += index.nonzero().unbind(1)
        return plain

    def _choose_evenly(self, name: str, args: Any, indices: Tensor) -> None:
        if args[0].is_floating_point() and is_small(indices.dtype, indices.numel()):
            chosen, record = (
                assumptions.even_choices(name, args, indices),
                self.ledger.enter(indices),
            )
            if indices.is_cpu:
                indices.copy_(chosen)
            else:
                record.values = chosen.untyped_storage()
            record.known, record.assumptions = True, frozenset([assumptions.EVEN])
            if name == "topk":
                self.assumed[assumptions.EVEN] = None

    def _count(
        self, func: Any, kind: _Kind, args: Any, operands: list[Tensor], result: Any
    ) -> None:
        ledger = self.ledger
        if self._doubtful is not None:
            (record, sample), self._doubtful = self._doubtful, None
            ledger.samples += [sample] if record() is not None else []
        if kind.traits.uninitialised:  # it counts once it is used: some only lend their geometry
            ledger.enter(result).allocated = len(ledger.samples)
            return
        for tensor in operands[kind.traits.shape_only :]:
            if not (record := ledger.enter(tensor)).is_twin:
                if not record.size:
                    ledger.count(tensor)
            elif kind.name not in _LOOKUPS or tensor is not args[0]:  # it may be a whole data set
                ledger.count(tensor, min(tensor.nbytes, tensor.untyped_storage().nbytes()))
        made = [each for each in flatten(result) if isinstance(each, Tensor)]
        if kind.name == scratch.LSTM:
            ledger.count(made.pop(), scratch.lstm_of(args).written)
        for tensor in made:
            ledger.count(tensor)
        sample = ledger.live
        if ledger.device == CPU:
            sample += scratch.of_operation(func.name(), args, made)
        if kind.name in _IN_PLACE and internals.in_backward() and not internals.is_view(args[0]):
            self._doubtful = ledger.enter(args[0]), sample
        else:
            ledger.samples.append(sample)

    def read(self, tensor: Tensor) -> Tensor:
        """Its values on the CPU, for a call that would read its memory without an operation."""
        record = self.ledger.enter(tensor)
        with fakes.without_dispatch():
            if record.known:
                self.assumed.update(dict.fromkeys(sorted(record.assumptions)))
                return self.ledger.values_of(tensor.detach())
            if self._asks_for_the_user() and tensor.numel():
                raise NotImplementedError("it needs the values of a tensor that the model computes")
            return on(blank_storage(tensor.untyped_storage().nbytes(), CPU), layout_of(tensor))


_ON_HOST = {"device": CPU, "pin_memory": False}


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _has_its_size(kind: _Kind, kwargs: dict[str, Any]) -> bool:
    return kind.name.startswith("repeat_interleave") and kwargs.get("output_size") is not None


def _are_small(shaped: Any, written: list[Tensor], in_pass: bool) -> bool:
    """Only a pass makes masks. Large integers outside one are masters, whose values are no use."""
    results: list[Shaped] = []
    with_tensors(results.append, shaped, Shaped)
    sizes = [(each.layout[0], each.size) for each in results]
    sizes += [(tensor.dtype, tensor.untyped_storage().nbytes()) for tensor in written]
    return all(is_small(t if in_pass else torch.float32, size // t.itemsize) for t, size in sizes)


def _device_of(operands: list[Tensor], kwargs: dict[str, Any]) -> torch.device:
    """Of the results. What the closure makes on the CPU joins a GPU's tensors without an error."""
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"].type)
    return next((tensor.device for tensor in operands if not tensor.is_cpu), CPU)
