"""Numbers and names as people read them."""

import math

from halfstep.tensors import size_name


def size(count: float | None) -> str:
    return "-" if count is None else size_name(count) if count else "0"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def factor(scale: float) -> str:
    """A loss scale, which is usually a power of two."""
    power = math.log2(scale)
    return f"2^{power:.0f}" if power.is_integer() and not 0 <= power <= 16 else f"{scale:g}"


def share(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if value < 10 else ">1000%" if value >= 10 else "nan"


def module_label(name: str) -> str:
    return name or "(the model)"


def visible(text: str) -> str:
    """One line without control characters, whatever a user has called something."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
