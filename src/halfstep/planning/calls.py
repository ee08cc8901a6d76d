"""The torch function mode of a plan, beneath the cast policy.

It keeps the user's tensors out of the graph, serves calls that read memory directly, and on the
stand-in for a GPU makes the choices that torch makes by the kind of device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep import internals
from halfstep.devices import stand_ins
from halfstep.devices.stand_ins import META
from halfstep.internals import fakes
from halfstep.ops.casts import cast, cast_call
from halfstep.ops.deferred import Deferred
from halfstep.planning import assumptions
from halfstep.planning.fakes import CPU
from halfstep.planning.operations import FakeOperations, Stopped
from halfstep.planning.shapes import with_tensors
from halfstep.precision import cast_rules, table

_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
# What a GPU's autocast casts, of the functions that matter to memory.
_LOWERED = """
    linear matmul mm bmm addmm baddbmm einsum prelu conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d scaled_dot_product_attention
"""
_WIDENED = """
    exp expm1 log log1p log2 log10 pow rsqrt reciprocal softplus layer_norm group_norm softmax
    log_softmax sum prod cumsum cumprod logsumexp norm cosine_similarity cross_entropy nll_loss
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits
"""


class FakeCalls(TorchFunctionMode):
    """Replaces each real tensor with its twin, and each GPU with the stand-in.

    Attributes:
        autocast: The dtype of stock autocast on a GPU, which torch does not apply to the stand-in.
    """

    def __init__(self, operations: FakeOperations, autocast: torch.dtype | None = None) -> None:
        super().__init__()
        self._operations, self._ledger = operations, operations.ledger
        self._inside = {
            function: internals.see_through(function)
            for function in (torch.autograd.backward, F.multi_head_attention_forward)
        }
        rows = () if autocast is None else ((_LOWERED, autocast), (_WIDENED, torch.float32))
        self._casts = {
            function: dtype
            for names, dtype in rows
            for name in names.split()
            for function in table.spellings(name)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with internals.disable_function_modes():
                args, kwargs = with_tensors(self._own, (args, kwargs or {}))
                if func in _READERS and type(args[0]) is not Deferred:
                    with fakes.without_dispatch():
                        return func(self._operations.read(args[0]), *args[1:], **kwargs)
        except NotImplementedError as error:
            raise Stopped(getattr(func, "__name__", str(func)), str(error)) from error
        if func is Tensor.backward:
            func, kwargs["grad_tensors"] = torch.autograd.backward, kwargs.pop("gradient", None)
        if func in self._inside:  # they would hide their calls, and a checkpoint's replay, from us
            with self:
                return self._inside[func](*args, **kwargs)
        if func in (Tensor.__repr__, Tensor.__format__):
            return f"tensor(..., size={tuple(args[0].shape)})"
        if self._ledger.device == CPU:
            return func(*args, **kwargs)
        return self._on_stand_in(func, args, kwargs)

    def _own(self, tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor or isinstance(tensor, nn.Parameter)
        return self._ledger.own(tensor) if is_plain else tensor

    def _on_stand_in(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is stand_ins.MOVE_TO_GPU:
            return args[0].to(META)
        if func is Tensor.get_device and args[0].is_meta:
            return 0
        if func is Tensor.pin_memory:
            return args[0].clone()
        if func is Tensor.data_ptr and args[0].is_meta:  # all would be at address 0
            return (id(args[0].untyped_storage()) << 40) + func(args[0])
        if kwargs.get("device") is not None:
            kwargs["device"] = _placed(kwargs["device"])
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = args[0], _placed(args[1]), *args[2:]
        if func in _FROM_DATA:  # on the meta device torch would drop the values
            device = kwargs.get("device") or getattr(args[0], "device", CPU)
            if device == META and not isinstance(args[-1], Tensor):
                return func(*args, **{**kwargs, "device": CPU}).to(META)
        if func in self._casts and torch.is_autocast_enabled("cpu") and "dtype" not in kwargs:
            args, kwargs = cast_call(args, kwargs, self._casts[func])
        if func in _RECURRENT:
            self._operations.assumed[assumptions.UNROLLED] = None
        if func is F.scaled_dot_product_attention:
            return _attention(cast_rules.attention_arguments(args, kwargs))
        drops = func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1
        if drops and not kwargs["inplace"]:  # a GPU keeps a boolean mask, and not the noise
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


def _placed(device: Any) -> torch.device:
    return CPU if not isinstance(device, int) and torch.device(device).type == "cpu" else META


def _attention(named: dict[str, Any]) -> Tensor:
    query, key, value, mask = map(named.get, ("query", "key", "value", "attn_mask"))
    assert query is not None and key is not None and value is not None
    if not stand_ins.fuses_attention(query, key, value, mask, named.get("dropout_p", 0.0)):
        return F.scaled_dot_product_attention(**named)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    causal = bool(named.get("is_causal"))
    return fakes.fused_attention(query, key, value, cast(mask, query.dtype), causal)
