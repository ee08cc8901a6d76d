"""New processes, so that no measurement inherits another's heap or threads."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def new_process(first: Callable[[], None] | None = None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), first)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with new_process() as process:
        return process.submit(function, *arguments).result()
