"""Wording and checks that the error messages share."""

import difflib
import itertools
import math
import numbers
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence

import torch

ROUNDING = "16-bit rounding"  # how each warning of that starts


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote a few names. `repr` keeps their control characters out of the terminal."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggestion(value: object, accepted: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(value), list(accepted), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def unknown_option(option: str, value: object, accepted: Sequence[str]) -> ValueError:
    return ValueError(
        f"Unknown {option} {value!r}. Use one of {listing(accepted, len(accepted))}."
        + suggestion(str(value).lower(), accepted)
    )


def choice(option: str, value: object, accepted: Sequence[str]) -> str:
    """The accepted word that `value` spells, in any letter case."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word is None or word not in accepted:
        raise unknown_option(option, value, accepted)
    return word


def forced(variable: str, accepted: Sequence[str]) -> str | None:
    """The choice that an environment variable forces, if it is set."""
    value = os.environ.get(variable, "").strip()
    return choice(variable, value, accepted) if value else None


def number(option: str, value: object, low: float, high: float = math.inf) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{option} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{option} must be {bounds}, not {value!r}.")
    return float(value)


def count(option: str, value: object) -> int:
    """A positive whole number that fits an int32 counter."""
    checked = number(option, value, 1, 2**31 - 1)
    if not checked.is_integer():
        raise ValueError(f"{option} must be a whole number, not {value!r}.")
    return int(checked)


def warn(message: str) -> None:
    """A warning that points at the user's line, however deep in halfstep or torch it arises."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    names = (frame.f_globals.get("__name__", "") for frame in frames)
    ours = itertools.takewhile(lambda name: name.startswith(("halfstep.", "torch.")), names)
    warnings.warn(message, stacklevel=1 + len(list(ours)))


def edited(user: str, shape: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        f"A tensor of shape {list(shape)} that {user} needs for backward has been modified by an "
        "inplace operation since the forward pass. Write `x = x + y` for `x += y`, edit a clone, "
        "or call backward before the weights are updated."
    )
