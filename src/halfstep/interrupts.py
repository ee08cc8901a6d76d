"""Hold Ctrl-C, and the signals of job schedulers, back while a run's state is half changed."""

import _signal  # type: ignore[import-not-found]  # `signal` costs ten times as much, for its enums
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers run when this ends. A second Ctrl-C does not wait.

    A signal that has no handler in Python still ends the process at once.
    """
    handlers: dict[int, Any] = {}
    held: dict[int, Any] = {}
    holding = True

    def hold(number: int, frame: Any) -> None:
        if holding and not (number == _signal.SIGINT and number in held):
            held[number] = frame
        else:
            held.pop(number, None)
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    handlers[number] = handler
                    _signal.signal(number, hold)
        yield
    finally:
        holding = False  # for code that has kept `hold`, to call it from a handler of its own
        for number, handler in handlers.items():
            if _signal.getsignal(number) is hold:
                _signal.signal(number, handler)
        if held:
            with ExitStack() as stack:  # each runs, though another raises
                for number, frame in reversed(held.items()):
                    stack.callback(handlers[number], number, frame)
