"""Read a `memory` argument as people type it."""

import math
import numbers
import re

import torch

from halfstep.devices import capacity

_FORMS = "Give None, 'min', a size such as '6GiB' or '1.5 GB', or a share such as '80%'."
_SIZE = re.compile(
    r"(?:(?P<grouped>(?!0)\d{1,3}(?:[, ]\d{3})+(?:\.\d+)?)"  # 6,000,000 or 6 000.5
    r"|(?P<plain>(?:(?:\d(?:_?\d)*)?[.,]\d(?:_?\d)*|\d(?:_?\d)*\.?)(?:e\+?\d+)?))"  # 1,5 or 6_000e3
    r" *(?P<unit>%|[kmgt]i?b?|b|bytes?)?"
)
_LARGEST_AMBIGUOUS = 1024


def parse_size(given: object, device: torch.device) -> int:
    """Bytes. K, M, G and T count in thousands, and Ki, Mi, Gi and Ti in 1024s."""
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real):
        raise TypeError(f"memory cannot be {given!r}. {_FORMS}")
    if match := _SIZE.fullmatch(" ".join(str(given).lower().split())):
        grouped, plain, unit = match.groups("")
        if re.fullmatch(r"[1-9]\d*,\d+", grouped):
            raise ValueError(
                f"memory={given!r} is ambiguous: the comma may separate thousands or decimals. "
                f"Write {grouped.replace(',', '')} or {float(grouped.replace(',', '.')):g}."
            )
        number = float(re.sub("[, ]", "", grouped) or plain.replace(",", "."))
    elif isinstance(given, numbers.Real) and 0 < float(given) < 1:
        number, unit = float(given), ""
    else:
        raise ValueError(f"memory={given!r} is not a size. {_FORMS}")
    if not 0 < number < math.inf:
        raise ValueError(f"memory={given!r} must be more than zero, and finite. {_FORMS}")
    if unit == "%":
        if number > 100:
            raise ValueError(f"memory={given!r} is more than there is. Give at most '100%'.")
        return int(capacity(device) * number / 100)
    if not unit and number <= _LARGEST_AMBIGUOUS:
        share = f"'{number * 100 if number <= 1 else number:g}%' or " if number <= 100 else ""
        raise ValueError(
            f"memory={given!r} is ambiguous: it has no unit, and is too small to mean bytes. "
            f"Write {share}'{number:g}GiB' or '{number:g}MiB'."
        )
    power = "kmgt".find(unit[0]) + 1 if unit else 0
    return int(number * (1024 if "i" in unit else 1000) ** power)
