"""Replace a method of one trainer, accelerator or strategy, and leave its class alone."""

import functools
from collections.abc import Callable
from typing import Any


def replace(owner: Any, name: str, method: Callable[..., Any]) -> Callable[[], None]:
    """`method` gets the original as its first argument. Returns what puts that back."""
    original, shadowed, is_on = getattr(owner, name), vars(owner).get(name), True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    def restore() -> None:
        nonlocal is_on
        is_on = False  # somebody may have wrapped the wrapper
        if vars(owner).get(name) is wrapper:
            del vars(owner)[name]
            vars(owner).update({} if shadowed is None else {name: shadowed})

    setattr(owner, name, wrapper)
    return restore
