"""`Policy`, and the words that name the usual ones."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from halfstep import devices, errors
from halfstep.precision import table
from halfstep.tensors import DTYPE_NAMES

DType = torch.dtype | str
Selector = str | type[nn.Module]

_SPELLINGS = {
    **dict.fromkeys(("fp32", "float32", "f32", "float", "32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "f16", "half", "16"), torch.float16),
}
_PRECISIONS = ("auto", "fp32", "bf16-mixed", "fp16-mixed", "bf16", "fp16")


def _word(value: object) -> str:
    return str(value).strip().lower().removeprefix("torch.").replace("_", "-").replace(" ", "-")


def _dtype(option: str, value: object) -> torch.dtype:
    if _word(value) not in _SPELLINGS:
        raise errors.unknown_option(option, value, list(DTYPE_NAMES.values()))
    return _SPELLINGS[_word(value)]


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """The dtypes of a run.

    Args:
        compute: The dtype of matrix products, convolutions, attention and recurrent layers.
        weights: The dtype that the model's parameters are stored in: fp32, or `compute`.
        modules: Another compute dtype for some modules and all that they contain. A key is a
            module class, or a shell-style pattern for names as `named_modules` gives them. The
            last key that matches wins.
        operations: Another dtype for some operations, by name or by torch function.
        defer_logits: Whether a large vocabulary head computes its result only where it is used, a
            tile at a time. False makes the logits a plain tensor.

    Example:
        `Policy("fp16", modules={"*.router": "fp32"}, operations={"softmax": "fp16"})`
    """

    compute: torch.dtype
    weights: torch.dtype
    modules: tuple[tuple[Selector, torch.dtype], ...]
    operations: tuple[tuple[str, torch.dtype], ...]
    defer_logits: bool = True  # also for pickles that lack it

    def __init__(
        self,
        compute: DType = "bf16",
        weights: DType = "fp32",
        *,
        modules: Mapping[Any, DType] | Iterable[tuple[Selector, DType]] = (),
        operations: Mapping[Any, DType] | Iterable[tuple[str | Callable[..., Any], DType]] = (),
        defer_logits: bool = True,
    ) -> None:
        if not isinstance(defer_logits, bool):
            raise TypeError(f"defer_logits must be True or False, not {defer_logits!r}.")
        vars(self).update(
            compute=_dtype("compute dtype", compute),
            weights=_dtype("weights dtype", weights),
            modules=_overrides("modules", modules, _selector),
            operations=_overrides("operations", operations, _operation),
            defer_logits=defer_logits,
        )
        if self.weights not in (torch.float32, self.compute):
            raise ValueError(
                f"{DTYPE_NAMES[self.weights]} weights cannot be computed with in "
                f"{DTYPE_NAMES[self.compute]}. Give weights='fp32', or the same dtype for both."
            )
        places = {self.compute, *(dtype for _, dtype in self.modules)}
        if self.operations and places == {torch.float32}:
            raise ValueError(
                "Overrides of operations apply only where the compute dtype has 16 bits, and this "
                "policy has no such place. Give compute='bf16' or 'fp16'."
            )

    def __repr__(self) -> str:
        parts = [f"compute={DTYPE_NAMES[self.compute]!r}", f"weights={DTYPE_NAMES[self.weights]!r}"]
        parts += [
            f"{field}={{{', '.join(each)}}}" for field, each in overrides_as_code(self).items()
        ]
        parts += [] if self.defer_logits else ["defer_logits=False"]
        return f"Policy({', '.join(parts)})"


def overrides_as_code(policy: Policy) -> dict[str, list[str]]:
    return {
        field: [f"{_as_code(key)}: {DTYPE_NAMES[dtype]!r}" for key, dtype in overrides]
        for field, overrides in (("modules", policy.modules), ("operations", policy.operations))
        if overrides
    }


def _as_code(key: Selector) -> str:
    if isinstance(key, str):
        return repr(key)
    return f"torch.nn.{key.__name__}" if getattr(nn, key.__name__, None) is key else key.__name__


def _overrides(
    option: str, given: Any, read_key: Callable[[Any], Any]
) -> tuple[tuple[Any, torch.dtype], ...]:
    try:
        pairs = dict(given)
    except (TypeError, ValueError):
        raise TypeError(
            f"{option} must be a dict such as {{'name': 'fp32'}}, not {given!r}."
        ) from None
    return tuple((read_key(key), _dtype(f"dtype for {key!r}", to)) for key, to in pairs.items())


def _selector(key: object) -> Selector:
    if isinstance(key, str) or (isinstance(key, type) and issubclass(key, nn.Module)):
        return key
    raise TypeError(
        f"A key of modules must be a name pattern or a module class, not a {type(key).__name__}. "
        "To pick one module, give its name as `model.named_modules()` lists it."
    )


def _operation(key: object) -> str:
    name = key.strip().lower().rpartition(".")[2] if isinstance(key, str) else table.name_of(key)
    if name.endswith("_"):
        raise ValueError(
            f"{name!r} works in place, so it cannot change dtype. Override the module instead."
        )
    if not table.spellings(name):
        known = (*table.MULTIPLYING, *table.FLOAT, *table.SATURATING)
        raise ValueError(
            f"Unknown operation {key!r}. Name a function of torch or torch.nn.functional, such as "
            f"'softmax'.{errors.suggestion(name, known)}"
        )
    return name


def compute_dtypes(policy: Policy) -> set[torch.dtype]:
    """Every dtype in which the policy has something computed."""
    return {policy.compute, *(dtype for _, dtype in (*policy.modules, *policy.operations))}


def selects(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return name == selector or fnmatchcase(name, selector)
    return isinstance(module, selector)


def resolve_precision(
    precision: object, places: Iterable[torch.device], *, half_weights: bool = False
) -> Policy:
    """The policy that a `precision` argument stands for. `half_weights` is for "auto"."""
    if isinstance(precision, Policy):
        return precision
    word = _word(precision)
    if word == "auto":
        half = "fp16" if any(map(devices.lacks_bf16, places)) else "bf16"
        word = half if half_weights else f"{half}-mixed"
    if word == "16":  # as Lightning reads it
        word = "16-mixed"
    parts = word.split("-")
    base = [part for part in parts if part not in ("mixed", "true")]
    if len(base) != 1 or len(parts) > 2 or base[0] not in _SPELLINGS:
        raise errors.unknown_option("precision", precision, _PRECISIONS)
    dtype = _SPELLINGS[base[0]]
    return Policy(dtype, torch.float32 if "mixed" in parts else dtype)
