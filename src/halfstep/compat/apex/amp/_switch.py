"""Suspend O1's casts in one thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    suspended = False


this_thread = _Thread()


@contextmanager
def disable_casts() -> Iterator[None]:
    """Run plain torch in this thread. It nests, and does nothing where no casts are on."""
    before, this_thread.suspended = this_thread.suspended, True
    try:
        yield
    finally:
        this_thread.suspended = before
