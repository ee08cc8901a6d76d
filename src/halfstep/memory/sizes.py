"""Read a `memory` argument as people type it."""

import math
import numbers
import re

import torch

from halfstep.devices import capacity

_FORMS = "Give None, 'min', a size such as '6GiB' or '1.5 GB', or a share such as '80%'."
_SIZE = re.compile(r"(?P<number>[\d.,_ ]*\d\.?(?:e\+?\d+)?) *(?P<unit>%|[kmgt]i?b?|b|bytes?)?")
_LARGEST_AMBIGUOUS = 1024


def parse_size(given: object, device: torch.device) -> int:
    """Bytes. K, M, G and T count in thousands, and Ki, Mi, Gi and Ti in 1024s."""
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real):
        raise TypeError(f"memory cannot be {given!r}. {_FORMS}")
    match = _SIZE.fullmatch(" ".join(str(given).lower().split()))
    if match is None and not (isinstance(given, numbers.Real) and 0 < float(given) < 1):
        raise ValueError(f"memory={given!r} is not a size. {_FORMS}")
    number = float(given) if match is None else _number(match["number"], given)
    unit = None if match is None else match["unit"]
    if not 0 < number < math.inf:
        raise ValueError(f"memory={given!r} must be more than zero, and finite. {_FORMS}")
    if unit == "%":
        if number > 100:
            raise ValueError(f"memory={given!r} is more than there is. Give at most '100%'.")
        return int(capacity(device) * number / 100)
    if unit is None and number <= _LARGEST_AMBIGUOUS:
        share = f"'{number * 100 if number <= 1 else number:g}%' or " if number <= 100 else ""
        raise ValueError(
            f"memory={given!r} is ambiguous: it has no unit, and is too small to mean bytes. "
            f"Write {share}'{number:g}GiB' or '{number:g}MiB'."
        )
    power = "kmgt".find(unit[0]) + 1 if unit else 0
    return int(number * (1024 if unit and "i" in unit else 1000) ** power)


def _number(text: str, given: object) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(
            f"memory={given!r} is ambiguous: the comma may separate thousands or decimals. Write "
            f"{text.replace(',', '')} or {text.replace(',', '.').rstrip('0').rstrip('.')}."
        )
    if re.fullmatch(r"\d{1,3}([, ]\d{3})+(\.\d+)?", text) and not text.startswith("0"):
        text = re.sub("[, ]", "", text)
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"memory={given!r} is not a size. {_FORMS}") from None
