"""Every private or version-dependent PyTorch call, so that a new release breaks one package."""

import ctypes
import functools
import inspect
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C
_PLAIN = (Tensor, nn.Parameter)
_BACKWARD_OWNER = "halfstep.backward_owner"

# Module methods that an instance attribute can replace.
LOAD_METHOD = "_load_from_state_dict"
SAVE_METHOD = "_save_to_state_dict"
CONVERT_METHOD = "_apply"
CALL_METHOD = "_call_impl"
REPLICATE_METHOD = "_replicate_for_data_parallel"
ASKED_BY_ORTHOGONAL = "is_complex"  # the method of a weight that `orthogonal()` calls first
ASSIGN_FLAG = "assign_to_params_buffers"
COMPILED_CHECKPOINT = "tag_activation_checkpoint"  # the name under which it meets a function mode

assert_later: Callable[[Tensor, str], None] = torch._assert_async
NormBase = nn.modules.batchnorm._NormBase
disable_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
disable_dispatch_modes: Callable[[], AbstractContextManager[None]] = _C._DisableTorchDispatch
disable_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction


def top_function_mode(kind: type) -> Any:
    """The innermost active torch function mode of this class, or None."""
    for index in range(_C._len_torch_function_stack() - 1, -1, -1):
        mode: TorchFunctionMode = _C._get_function_stack_at(index)
        if isinstance(mode, kind):
            return mode
    return None


def see_through(function: Any) -> Callable[..., Any]:
    """A copy of a Python-level torch function that runs its body under the active mode.

    The original hands itself to the mode, which is then off for all that the body calls.
    `torch.overrides.redispatch_function` can replace this once the oldest torch we serve has it.
    """
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def in_backward() -> bool:
    return not torch.compiler.is_compiling() and _C._current_graph_task_id() != -1


_REENTRANT_CODE = checkpoint.CheckpointFunction.forward.__code__
_NON_REENTRANT_CODE = inspect.unwrap(checkpoint.checkpoint).__code__


def may_be_in_checkpoint() -> bool:
    """A quick test: one kind hooks saved tensors, and the other is an `autograd.Function`."""
    return not torch.compiler.is_compiling() and (
        _C._autograd._top_saved_tensors_default_hooks(False) is not None
        or not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def checkpoint_replays() -> Iterator[tuple[Any, str]]:
    """Where each stock checkpoint around the caller keeps what it will replay, innermost first.

    Torch has no way to ask. This can go once a checkpoint restores torch function modes itself.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _REENTRANT_CODE:
            yield frame.f_locals["ctx"], "run_function"
        elif frame.f_code is _NON_REENTRANT_CODE:
            steps = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            if steps is not None and "new_frame" in steps.f_locals:
                yield steps.f_locals["new_frame"], "recompute_fn"
        frame = frame.f_back


def scoped_value(key: str) -> object:
    return _C._get_obj_in_tls(key)[0] if _C._is_key_in_tls(key) else None


@contextmanager
def scoping(key: str, value: object) -> Iterator[None]:
    """Like a context variable, but it reaches the threads on which devices run backward."""
    outer = scoped_value(key)
    _stash(key, value)
    try:
        yield
    finally:
        if outer is None and hasattr(_C, "_remove_obj_from_tls"):
            _C._remove_obj_from_tls(key)
        else:
            _stash(key, outer)


def _stash(key: str, value: object) -> None:
    """Torch 2.11 releases a reference here that it never took, which would free a live object."""
    box = [value]  # new, so that no other thread moves its count
    references = sys.getrefcount(box)
    _C._stash_obj_in_tls(key, box)
    if sys.getrefcount(box) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))


backward_owner = functools.partial(scoped_value, _BACKWARD_OWNER)
owning_backward = functools.partial(scoping, _BACKWARD_OWNER)

AccumulateGrad: Any = _C._functions.AccumulateGrad
# The node of a reentrant checkpoint, which calls its `run_function` and starts a backward of that.
ReentrantCheckpoint: Any = checkpoint.CheckpointFunction._backward_cls


def gradient_dtype(node: Any, slot: int) -> torch.dtype:
    """The dtype in which autograd sums what flows into one input of a backward node."""
    return node._input_metadata[slot].dtype


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor counts nothing
        return 0


def mark_unwritten(tensor: Tensor) -> bool:
    """Make its storage copy-on-write, which any write ends. Nothing is ever copied."""
    try:
        with disable_dispatch_modes():
            torch._lazy_clone(tensor.detach())
    except RuntimeError:  # a mapped file, or shared memory
        return False
    return True


def was_written(tensor: Tensor) -> bool:
    """Since `mark_unwritten`, or whether its address was taken. It removes the mark."""
    marked = _C._is_cow_tensor(tensor)
    tensor.data_ptr()
    return not marked


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse tensor, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def inner_tensors(tensor: Any) -> list[Tensor]:
    """What a wrapper subclass, such as DTensor, stores. A plain tensor has none."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [getattr(tensor, name) for name in names]


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange all but the Python identity of two tensors.

    Assigning `.data` of another dtype would drop the gradient accumulator, and DDP's hooks with
    it. `torch.utils.swap_tensors` refuses tensors that a graph still refers to.
    """
    _C._swap_tensor_impl(first, second)


def unset_grad_dtype(leaf: Tensor) -> None:
    """Have `grad_dtype` follow the dtype again, which only that of a new tensor does."""
    fresh = leaf.detach().requires_grad_(leaf.requires_grad)
    fresh.grad = leaf.grad
    swap_contents(leaf, fresh)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(leaf, name)) is not None:
            setattr(leaf, name, hooks)  # registers them with the new contents


def can_hook_saved_tensors() -> bool:
    return not torch.compiler.is_compiling() and _C._autograd._saved_tensors_hooks_is_enabled()


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack hooks in force. Only the innermost pair is ever called."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def top_dispatch_mode(kind: type) -> Any:
    for index in range(_C._len_torch_dispatch_stack() - 1, -1, -1):
        if isinstance(mode := _C._get_dispatch_stack_at(index), kind):
            return mode
    return None


has_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def never_compiled(method: Any) -> Any:
    """Keeps torch.compile out of a function, and all it calls, where a graph has broken around it.

    Unlike `torch.compiler.disable` this costs nothing for each call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
    return method


class QuickDispatchMode(TorchDispatchMode):
    """Without torch's own guard: its `__torch_dispatch__` must be `never_compiled`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def direct_call(operation: Any) -> Any:
    """What an operator's `__call__` passes its arguments on to."""
    return operation._op if type(operation) is torch._ops.OpOverload else operation


def schema(operation: Any) -> Any:
    return operation._schema


def graph_is_retained() -> bool:
    """Whether the backward that is running leaves its graph for another."""
    return _C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_by(node: Any) -> Iterator[Any]:
    """What a backward node holds, as it holds it: no unpack hook is run."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                found = getattr(node, name)
            except RuntimeError:  # already freed, which backward will report
                continue
            for saved in found if isinstance(found, tuple) else (found,):
                yield getattr(saved, "data", None)


_LEGACY_VMAP = _C.DispatchKeySet(_C._dispatch_key_parse("VmapMode"))


@contextmanager
def outside_vmap() -> Iterator[None]:
    """For work that is the same for a whole batch of gradients, random operations included."""
    with _C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(_LEGACY_VMAP):
        yield


def creation_order(node: Any) -> int:
    return node._sequence_nr()


def running_node() -> Any:
    """The backward node that is being evaluated, or None."""
    return _C._current_autograd_node()


def replace_tensors(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
    """Give a module new tables of parameters and buffers. The old tables stay as they are."""
    for table in ("_parameters", "_buffers"):
        entries = vars(module)[table].items()
        vars(module)[table] = {k: None if v is None else replace(v) for k, v in entries}


def uncompiled() -> AbstractContextManager[object]:
    """Has compiled code run eagerly, without importing the compiler if nobody has."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def view_base(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def cpu_multiplies_in(dtype: torch.dtype) -> bool:
    """Whether this CPU has a matrix unit for a 16-bit dtype, and torch will use it."""
    mkldnn: Any = torch.backends.mkldnn
    if not (mkldnn.is_available() and mkldnn.enabled):
        return False
    features = torch.cpu.get_capabilities()
    if dtype is torch.float16:
        return bool(features.get("amx_fp16")) and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    present = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return present and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def openmp_entry() -> Any:
    """`GOMP_parallel` of the OpenMP library that torch uses. Intel's and LLVM's have it too."""
    if not torch.backends.openmp.is_available():
        return None
    return getattr(ctypes.CDLL(_C.__file__), "GOMP_parallel", None)


def cpu_suits_our_kernels() -> bool:
    """They multiply in fp32 with AVX. Where there is AMX, torch's own use that."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx2") and features.get("fma3") and not features.get("amx_bf16"))


def has_own_memory(tensor: Tensor) -> bool:
    """Whether an address and strides reach its values: not so for subclasses or under `vmap`."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and _C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    )


def are_plain_on_cpu(values: Iterable[Any], dtypes: Container[torch.dtype]) -> bool:
    """Whether all but None have their own memory there, and one of these real dtypes."""
    for value in values:
        if value is not None and not (
            type(value) in _PLAIN
            and value.is_cpu
            and value.dtype in dtypes
            and _C._has_storage(value)  # unlike sparse and batched ones
            and not (value.is_nested or value.is_neg() or value._is_zerotensor())
        ):
            return False
    return True


def untransformed_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the Python that serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply


def is_called_by_parametrization() -> bool:
    """Whether torch's parametrizations have called the caller. They offer no hook."""
    return sys._getframe(2).f_globals.get("__name__") == "torch.nn.utils.parametrizations"


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The live tables of its parameters and its children."""
    return module._parameters, module._modules


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Unlike `named_parameters`, with every name of a tied parameter."""
    return {name: value for name, value in module._parameters.items() if value is not None}


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in module._buffers.items()
        if value is not None and name not in module._non_persistent_buffers_set
    }


def has_forward_hooks(module: nn.Module) -> bool:
    """Other than FSDP's, which only gather weights and free them."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(".fsdp." not in str(getattr(hook, "__module__", "")) for hook in hooks)


def gradient_hook_table(tensor: Tensor) -> dict[int, Any]:
    """The live one, which autograd reads at each call."""
    return tensor._backward_hooks or {}


def accumulation_hook_table(tensor: Tensor) -> dict[int, Any]:
    return tensor._post_accumulate_grad_hooks or {}


def needs_stock_operations() -> bool:
    """Whether something is tracing, or forward-mode derivatives are being taken."""
    return is_transforming() or torch.autograd.forward_ad._current_level >= 0 or _C._is_tracing()


def is_transforming() -> bool:
    """Whether torch.compile or torch.func is tracing, where shapes cannot depend on data."""
    return torch.compiler.is_compiling() or _C._are_functorch_transforms_active()


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and bool(utilities.counters["stats"]["unique_graphs"])


def inside_compiled(module: nn.Module) -> nn.Module:
    """What `torch.compile(module)` has wrapped, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner
