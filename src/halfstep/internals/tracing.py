"""The private calls into torch.compile, torch.func and torch.jit."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from halfstep.internals.assumptions import broken, compiles_backward

Function = TypeVar("Function", bound=Callable[..., Any])

NESTED_REGION = "invoke_subgraph"  # the name of the operator behind `nested_compile_region`

_C: Any = torch._C
_MORE_FRAMES = 1000
_WRAPPED = "halfstep_backward_is_uncast"
_LEGACY_VMAP = _C.DispatchKeySet(_C._dispatch_key_parse("VmapMode"))
_TRACES_ATTRIBUTES = torch.__version__ >= "2.13"


# Gives torch.compile the frames that this thread starts, or with None takes them away. It returns
# the setting that it replaces.
switch_compiler: Callable[[Any], Any] = _C._dynamo.eval_frame.set_eval_frame


def never_compiled(method: Any) -> Any:
    """Keeps torch.compile out of a function, and all it calls, where a graph has broken around it.

    Unlike `torch.compiler.disable` this costs nothing for each call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
    return method


def outside_graphs(method: Function) -> Function:
    """As `never_compiled`, for one that users may call from compiled code. The graph breaks."""
    vars(method)["_torchdynamo_disable"] = True
    return never_compiled(method)


def shows_attributes() -> bool:
    """Whether an object's `__dict__` can be walked here. Older compilers break the graph at it."""
    return _TRACES_ATTRIBUTES or not torch.compiler.is_compiling()


def starts_no_graph(method: Any) -> Any:
    """Has a function run as Python unless its caller is traced. What it calls is still compiled."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(method.__code__, strategy)
    return method


def while_tracing(function: Any) -> Any:
    """Has torch.compile call it once, as it traces, and take the result for a constant.

    This is `torch.compiler.assume_constant_result`, which would import the compiler.
    """
    function._dynamo_marked_constant = True
    return function


def uncompiled() -> AbstractContextManager[object]:
    """Has compiled code run eagerly, without importing the compiler if nobody has."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or inside_compiled(module) is not module


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and bool(utilities.counters["stats"]["unique_graphs"])


def inside_compiled(module: nn.Module) -> nn.Module:
    """What `torch.compile(module)` has wrapped, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    if inner is None and type(module).__qualname__ == "OptimizedModule":
        raise broken("a compiled module holds the original as `_orig_mod`")
    return module if inner is None else inner


def script_builtins() -> dict[int, str]:
    """The live table of the operator that TorchScript calls for a function, by its id."""
    return torch.jit._builtins._get_builtin_table()


def is_transforming() -> bool:
    """Whether torch.compile or torch.func is tracing, where shapes cannot depend on data."""
    return torch.compiler.is_compiling() or _C._are_functorch_transforms_active()


def needs_stock_operations() -> bool:
    """Whether something is tracing, or forward-mode derivatives are being taken."""
    return is_transforming() or torch.autograd.forward_ad._current_level >= 0 or _C._is_tracing()


def compiler_takes_operators() -> bool:
    """Whether torch.compile is tracing, and nothing else that needs stock operations.

    An exported program must load without halfstep.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        and not _is_exporting()
        and not _C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


@while_tracing
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced, it is always true in some releases


def with_side_effects(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call in a compiled checkpoint, whose Python code then runs once, and breaks no graph."""
    if not (torch.compiler.is_dynamo_compiling() and _lets_tensors_out()):
        return function(*args, **kwargs)
    deepen_stack()
    allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allowing(lambda: function(*args, **kwargs))


@while_tracing
def _lets_tensors_out() -> bool:
    """Of a checkpoint, by a side effect. Older releases would lose them."""
    tracer = _graph().current_tracer
    return hasattr(tracer, "traced_with_externally_visible_side_effects")


@while_tracing
def deepen_stack() -> None:
    """Until this trace ends. Each call that it follows takes a dozen frames, and we add many."""
    hooks = _graph().cleanup_hooks
    if not any(getattr(hook, "func", None) is sys.setrecursionlimit for hook in hooks):
        hooks.append(partial(sys.setrecursionlimit, limit := sys.getrecursionlimit()))
        sys.setrecursionlimit(limit + _MORE_FRAMES)


class _Forgetful(dict[Any, Any]):
    """A `defaultdict` that stays empty."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.default_factory = factory

    def __missing__(self, key: object) -> Any:
        return self.default_factory()


@while_tracing
def trace_each_nested_region() -> None:
    """Until this trace ends. Equal graphs of a `nested_compile_region` are still compiled once.

    Torch would trace one call and rewrite its weights' paths for the others. It misses paths that
    lead through a bound method, and so gives a block the weights of another.
    """
    caches = _graph().tracing_context.hop_dispatch_set_cache
    nested = caches.get_cache(torch.ops.higher_order.invoke_subgraph)
    for name, cache in vars(nested).items():
        if name.startswith("subgraph_reuse") and not isinstance(cache, _Forgetful):
            setattr(nested, name, _Forgetful(cache.default_factory))


@while_tracing
def trace_backward_without_autocast() -> None:
    """For this graph. Torch would trace it under the autocast that was on as the graph began."""
    graph, config = _graph(), sys.modules["torch._functorch.config"]
    if config.backward_pass_autocast == "same_as_forward" and not vars(graph).get(_WRAPPED):
        vars(graph)[_WRAPPED] = True
        graph.compiler_fn = config.patch(backward_pass_autocast="off")(graph.compiler_fn)


def eager_autograd() -> AbstractContextManager[object] | None:
    """What switches compiled autograd off, if it is on."""
    is_on = compiles_backward()
    return sys.modules["torch._dynamo.compiled_autograd"]._disable() if is_on else None


def finish_graph_with(edit: Callable[[Any], None]) -> None:
    """Once, when this trace has ended, and before the back end gets its `GraphModule`."""
    if edit not in (graph := _graph()).register_finalizer_fns:
        graph.add_graph_finalizer(edit)


@while_tracing
def is_in_subgraph() -> bool:
    """Whether a checkpoint, or another operator with a graph of its own, is being traced."""
    return _graph().current_tracer.parent is not None


def _graph() -> Any:
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().output


def break_graph_if_harmless() -> None:
    """While torch.compile traces. It then runs the operation that led here as Python."""
    if can_resume():
        torch._dynamo.graph_break()


@while_tracing
def can_resume() -> bool:
    """Not with `fullgraph`. In a loop or a checkpoint it would give whole functions up.

    So it does in a `try` and in most `with` blocks, which is no loss if they only wrap a call.
    """
    graph = _graph()
    frame = graph.current_tx
    is_forbidden = graph.root_tx.one_graph or frame.error_on_graph_break
    if is_forbidden or graph.current_tracer.parent is not None:
        return False
    while frame is not None:
        handler, blocks = frame.current_instruction.exn_tab_entry, frame.block_stack
        in_try = handler and not (blocks and handler.target is blocks[-1].target)
        is_given_up = in_try or frame.active_generic_context_managers
        if frame.maybe_has_backedge() or (is_given_up and _has_other_work(frame)):
            return False
        frame = frame.parent
    return True


def _has_other_work(frame: Any) -> bool:
    """Whether the graph has operations from other lines of a function than its current one."""
    code = frame.f_code
    place = re.compile(rf'"{re.escape(code.co_filename)}", line (\d+), in {code.co_name}\n')
    stacks = (node.meta.get("stack_trace") or "" for node in frame.output.graph.nodes)
    return any(int(line) != frame.lineno for stack in stacks for line in place.findall(stack))


@contextmanager
def outside_vmap() -> Iterator[None]:
    """For work that is the same for a whole batch of gradients, random operations included."""
    with _C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(_LEGACY_VMAP):
        yield
