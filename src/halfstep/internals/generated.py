"""The private knowledge of the code that torch.compile generates, and of its backward node."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

import torch

from halfstep.internals.tracing import never_compiled


def is_compiled_node(node: Any) -> bool:
    """Whether it runs the backward of a whole graph."""
    return node.name() == "CompiledFunctionBackward"


def outputs_of(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of a graph's results. One with no gradient shows as a scalar."""
    dense = (each for each in node._input_metadata if not each.is_nested_tensor)
    return [(tuple(each.shape), each.dtype) for each in dense]


def _compile_callbacks() -> Any:
    return getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)


class LineWatch:
    """Calls `look` between the lines of generated code, on the thread that enters it.

    Inductor allocates past the dispatcher, so no mode sees its buffers. But its Python wrapper
    holds each in a variable of its own, as an FX graph does, and a trace function can read those.

    Attributes:
        has_seen: Whether any such code ran. A C++ wrapper and the replay of a CUDA graph have none.
    """

    def __init__(self, look: Callable[[list[Any]], None], *, reads: bool) -> None:
        """With `reads`, `look` gets the values of the variables that are new."""
        self._look, self._reads = look, reads
        self._is_on = self.has_seen = False
        self._outer: Any = None
        self._paused: int | None = None  # the thread

    def __enter__(self) -> None:
        self._is_on, self._outer = True, sys.gettrace()
        if (compiles := _compile_callbacks()) is not None:  # tracing would double their time
            compiles.register_start_callback(self._pause)
            compiles.register_end_callback(self._resume)
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        # An error in `look` has switched tracing off. A debugger may have taken it over.
        if self._is_on and sys.gettrace() in (None, self._on_call):
            sys.settrace(self._outer)
        if self._is_on and (compiles := _compile_callbacks()) is not None:
            with suppress(ValueError):  # `torch.compiler.reset` has removed them
                compiles.remove_start_callback(self._pause)
                compiles.remove_end_callback(self._resume)
        self._is_on = False

    def _pause(self, _: object) -> None:
        if sys.gettrace() == self._on_call:
            self._paused = threading.get_ident()
            sys.settrace(None)

    def _resume(self, _: object) -> None:
        if self._paused == threading.get_ident():
            self._paused = None
            sys.settrace(self._on_call)

    def around(self, node: Any, hooks: ExitStack) -> None:
        """Watch while a backward node runs, until `hooks` closes."""
        hooks.enter_context(node.register_prehook(self._before_node))
        hooks.enter_context(node.register_hook(self.__exit__))
        hooks.callback(self.__exit__)

    def _before_node(self, _: object) -> None:
        self.__enter__()

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if not self._is_on:  # on a device's thread, whose node has failed
            sys.settrace(self._outer)
            return None
        is_fx = frame.f_code.co_filename.startswith("<eval_with_key>")
        if not (is_fx or "empty_strided_cpu" in frame.f_globals) or torch.compiler.is_compiling():
            return None
        self.has_seen, known = True, set[str]()

        @never_compiled
        def on_line(frame: FrameType, event: str, _: object) -> Any:
            variables = frame.f_locals if self._reads else {}
            new = variables.keys() - known
            known.update(new)
            self._look([variables[name] for name in new])
            return on_line

        return on_line
