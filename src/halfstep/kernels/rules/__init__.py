"""Update rules. Each is written once, as plain arithmetic, and every back end runs that.

A rule's `update` is called on symbols, which note what is done to them. The notes are a `Formula`.
As in torch, what depends only on the settings and the step count is worked out in fp64, and is
rounded to fp32 where it meets an element. Every other operation is rounded to fp32 by itself, in
the order written, so all back ends store the same bits.
"""

import dataclasses
import enum
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from torch import Tensor

if TYPE_CHECKING:
    from halfstep.kernels import Kernels, Slot

# An operation's name and its operands. The leaves are named below, and hold a position at most.
Term = tuple[Any, ...]
_LEAVES = ("weight", "grad", "moment", "scalar", "step", "number")
OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "gt")}


class Codec(enum.Enum):
    """How compact state stores a moment. It holds none, a mean, or a mean and then a square."""

    MEAN = "scales"  # of either sign
    SQUARE = "grids"  # never negative; the mean is stored in units of its root


class Moment(NamedTuple):
    """A tensor of optimizer state, under torch's `key`. Without a codec it cannot be compact."""

    key: str
    codec: Codec | None = None


@dataclasses.dataclass(frozen=True)
class Rule:
    """An elementwise update. A subclass's fields are read, by name, from a parameter group.

    Attributes:
        is_elementwise: False if `apply` adds a stage that needs whole tensors.
        first: The moments are new, and hold zeros.
    """

    moments: ClassVar[tuple[Moment, ...]] = ()
    is_elementwise: ClassVar[bool] = True
    first: bool = dataclasses.field(default=False, kw_only=True)

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> Self:
        """The rule with a parameter group's present settings."""
        names: tuple[str, ...] = cls.__match_args__  # the fields, apart from `first`
        return cls(*[_plain(group[name]) for name in names])

    def check(self, weights: Iterable[Tensor]) -> None:
        """Refuse settings, or a group's parameters, that it cannot step."""
        trace(self)

    def kept(self) -> tuple[Moment, ...]:
        """The moments that these settings need."""
        return self.moments

    def why_not_compact(self) -> str | None:
        """What rules compact state out, if anything does."""
        codecs, keys = [m.codec for m in self.kept()], ", ".join(m.key for m in self.kept())
        if codecs != list(Codec)[: len(codecs)]:
            return f"the moments {keys}, which are not a MEAN, or a MEAN and then a SQUARE"
        if len(codecs) == 2:
            (mean, square), (larger, its_square) = (_first_moments(self, g) for g in (1e4, 1e6))
            if not math.isclose(larger**2 * square, mean**2 * its_square, rel_tol=0.01):
                return f"the moments {keys}, of which the first does not scale as the second's root"
        return None

    def is_tame(self, norm: float) -> bool:
        """Whether, on gradients of this norm, it is sure to leave finite weights finite.

        If not, the weights are checked after the update, which costs two passes over them.
        """
        return False

    def update(self, weight: Any, grad: Any, moments: Sequence[Any], step: Any) -> Any:
        """The new weight and the new moments. `step` counts from 1.

        Use `+ - * / < >`, `where`, `sqrt`, and a setting to the power of `step`. Any Python may
        act on the settings. In arithmetic a comparison counts as 1 or 0.
        """
        raise NotImplementedError

    def apply(
        self, kernels: "Kernels", slots: Sequence["Slot"], multiplier: Tensor, applied: Tensor
    ) -> None:
        """Step the slots. A rule with stages launches each of them here, a tensor at a time."""
        kernels.launch(self, slots, multiplier, applied)

    def temporaries(self, kernels: "Kernels", weights: Iterable[Tensor]) -> int:
        """The most bytes that its stages hold, for these weights of one device."""
        return 0


class Formula(NamedTuple):
    """What a rule computes, apart from its numbers. A back end compiles each one once."""

    scalars: tuple[Term, ...]  # in fp64, once for each tensor, of "step" and "number"
    weight: Term  # in fp32, of "weight", "grad", "moment" and "scalar"
    moments: tuple[Term, ...]
    codecs: tuple[Codec | None, ...]
    counts_steps: bool

    def __str__(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]


@functools.lru_cache(maxsize=256)
def trace(rule: Rule) -> tuple[Formula, tuple[float, ...]]:
    """The rule's formula, and the numbers that these settings put into it."""
    notes, kept = _Notes([], []), rule.kept()
    weight, grad, step = (
        Symbol(notes, (name,), name != "step") for name in ("weight", "grad", "step")
    )
    old = [Symbol(notes, ("moment", index), True) for index in range(len(kept))]
    weight, new = rule.update(weight, grad, old, step)
    if len(new) != len(kept):
        raise TypeError(f"{rule} must return its {len(kept)} moments, and gave {len(new)}.")
    result, *terms = (notes.term(_as_number(each), True) for each in (weight, *new))
    check_finite(rule, notes.numbers)
    codecs, counts = tuple(m.codec for m in kept), any(s[0] != "number" for s in notes.scalars)
    return Formula(tuple(notes.scalars), result, tuple(terms), codecs, counts), tuple(notes.numbers)


def check_finite(rule: Rule, numbers: Iterable[float]) -> None:
    if not math.isfinite(sum(numbers)):
        raise ValueError(
            f"A setting of the optimizer is not finite: {rule}. No weight was changed. Check the "
            "scheduler, and whatever else writes to param_groups."
        )


def _first_moments(rule: Rule, grad: float) -> list[float]:
    formula, numbers = trace(rule)
    functions: dict[str, Callable[..., Any]] = {
        **OPERATORS,
        "sqrt": math.sqrt,
        "power": operator.pow,
        "where": lambda condition, a, b: a if condition else b,
        "number": numbers.__getitem__,
        "scalar": lambda index: evaluate(formula.scalars[index], functions, given),
        "moment": lambda _: 0.0,
    }
    given = {("weight",): 0.0, ("grad",): grad, ("step",): 1.0}
    return [evaluate(term, functions, given) for term in formula.moments]


def evaluate(
    term: Term, functions: Mapping[str, Callable[..., Any]], known: dict[Term, Any]
) -> Any:
    """The term's value by a back end's `functions`. `known` gains all that is worked out."""
    if term not in known:
        name, *operands = term
        if name not in _LEAVES:
            operands = [evaluate(each, functions, known) for each in operands]
        known[term] = functions[name](*operands)
    return known[term]


class _Notes(NamedTuple):
    """What the symbols of one trace share."""

    numbers: list[float]
    scalars: list[Term]

    def term(self, value: Any, for_elements: bool) -> Term:
        if not isinstance(value, Symbol):
            self.numbers.append(float(value))
            value = Symbol(self, ("number", len(self.numbers) - 1), False)
        if value.is_element or not for_elements:
            return value.term
        if value.term[0] in ("lt", "gt"):  # scalars travel as floats
            return ("gt", self.term(where(value, 1, 0), True), self.term(0, True))
        self.scalars.append(value.term)
        return ("scalar", len(self.scalars) - 1)


def _operation(name: str, swapped: bool = False) -> Callable[..., "Symbol"]:
    def call(*operands: Any) -> "Symbol":
        symbols = [each for each in operands if isinstance(each, Symbol)]
        if not symbols:
            raise TypeError(f"{name}() is for elements and the step. Use Python's own on settings.")
        if name == "where" and not _is_comparison(operands[0]):
            raise TypeError("The condition of where() must be one comparison, with < or >.")
        # The back ends would each do something else with arithmetic on a truth value.
        operands = tuple(
            each if name == "where" and not index else _as_number(each)
            for index, each in enumerate(operands)
        )
        notes, elements = symbols[0].notes, any([each.is_element for each in symbols])  # noqa: C419
        terms = [notes.term(each, elements) for each in operands[:: -1 if swapped else 1]]
        return Symbol(notes, (name, *terms), elements)

    return call


def _is_comparison(value: Any) -> bool:
    return isinstance(value, Symbol) and value.term[0] in ("lt", "gt")


def _as_number(value: Any) -> Any:
    return where(value, 1, 0) if _is_comparison(value) else value


where, sqrt = _operation("where"), _operation("sqrt")


class Symbol:
    """Stands for an element, or for a scalar that depends on the step count."""

    def __init__(self, notes: _Notes, term: Term, is_element: bool) -> None:
        self.notes, self.term, self.is_element = notes, term, is_element

    __add__, __sub__, __mul__, __truediv__, __lt__, __gt__ = map(_operation, OPERATORS)
    __radd__, __rmul__ = __add__, __mul__
    __rsub__, __rtruediv__ = _operation("sub", swapped=True), _operation("truediv", swapped=True)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __rpow__(self, base: float) -> "Symbol":
        if self.term != ("step",):
            raise TypeError("A rule can raise a setting only to the power of `step`.")
        return _operation("power")(base, self)

    def __bool__(self, *_: object) -> bool:
        raise TypeError("A rule cannot branch on an element or the step. Use where(), < and >.")

    __eq__ = __ne__ = __bool__  # type: ignore[assignment]


def _plain(setting: Any) -> Any:
    """Tensors and lists would make the rule unhashable, or let it change in the cache."""
    if isinstance(setting, tuple | list):
        return tuple(map(float, setting))
    return setting if setting is None or isinstance(setting, bool | str) else float(setting)
