"""The ways to train a workload. Each uses AdamW, and clips the gradients' norm to 1."""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from workloads import Workload

import halfstep

_LEARNING_RATE = 1e-4
_AUTOCAST = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stock:
    """Stock PyTorch with fused AdamW. Checkpoints and compilation are for each block.

    `chunked` takes the loss with torch's `linear_cross_entropy`. From bitsandbytes, `adam8` is the
    8-bit AdamW, which on a CPU is faster than torchao's, and `nf4` is QLoRA's frozen 4-bit weights.
    """

    def __init__(
        self,
        workload: Workload,
        autocast: str | None = None,
        checkpoint: bool = False,
        compile: bool = False,
        chunked: bool = False,
        adam8: bool = False,
        nf4: bool = False,
    ):
        if autocast not in _AUTOCAST:
            raise ValueError(f"autocast must be bf16 or fp16, not {autocast!r}.")
        if not isinstance(checkpoint, bool):
            raise ValueError(f"checkpoint must be True or False, not {checkpoint!r}.")
        if chunked and (workload.chunked is None or not hasattr(nn, "LinearCrossEntropyOptions")):
            raise ValueError("chunked needs torch 2.13 or newer, and finetune, llama or lora.")
        if nf4:
            _quantise_frozen_layers(workload, _AUTOCAST[autocast] or torch.float32)
        self._forward = workload.chunked if chunked else workload.forward
        self._dtype, self._weights = _AUTOCAST[autocast], _trainable(workload)
        adamw = partial(torch.optim.AdamW, lr=_LEARNING_RATE, fused=True)
        self._optimizers = _eight_bit(workload, adamw) if adam8 else [adamw(self._weights)]
        self.optimizer = self._optimizers[0]
        self._device = self._weights[0].device.type
        self._scaler = torch.amp.GradScaler(self._device, enabled=autocast == "fp16")
        for block in workload.blocks if checkpoint else ():
            block.forward = _checkpointed(block.forward)
        if checkpoint and compile:
            # Transformers' layers can have harmless side effects, which would leave them eager.
            torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        for block in workload.blocks if compile else ():
            _compile(block)

    def forward_and_backward(self) -> Tensor:
        with torch.autocast(self._device, dtype=self._dtype, enabled=self._dtype is not None):
            loss = self._forward()
        self._scaler.scale(loss).backward()
        return loss.detach()

    def update(self) -> None:
        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self._weights, max_norm=1.0)
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()


class Halfstep:
    """The same recipe with halfstep. `options` go to `prepare`, and `compile` is of the model."""

    def __init__(self, workload: Workload, compile: bool = False, **options: Any):
        self._workload, self.options = workload, {"clip_norm": 1.0, **options}
        self.optimizer = torch.optim.AdamW(_trainable(workload), lr=_LEARNING_RATE)
        self.run = halfstep.prepare(workload.model, self.optimizer, **self.options)
        if compile:
            _compile(workload.model)

    def forward_and_backward(self) -> Tensor:
        loss = self._workload.forward()
        self.run.backward(loss)
        return loss.detach()

    def update(self) -> None:
        self.run.step()


Trainer = Stock | Halfstep
_KINDS = {"stock": Stock, "halfstep": Halfstep}


def parse(set_up: str) -> Callable[[Workload], Trainer]:
    """Reads `KIND` or `KIND:KEY=VALUE,...`. A key alone stands for `KEY=True`."""
    kind, _, listed = set_up.partition(":")
    if kind not in _KINDS:
        raise ValueError(f"A set-up starts with 'stock' or 'halfstep', not {kind!r}.")
    pairs = (option.partition("=") for option in listed.split(",") if option)
    return partial(_KINDS[kind], **{key: _value(text or "True") for key, _, text in pairs})


def _trainable(workload: Workload) -> list[nn.Parameter]:
    return [weight for weight in workload.model.parameters() if weight.requires_grad]


def _eight_bit(workload: Workload, adamw: Callable[..., Any]) -> list[torch.optim.Optimizer]:
    """Embeddings keep torch's AdamW: on a CPU, bitsandbytes makes several fp32 copies of each."""
    from bitsandbytes.optim import AdamW8bit

    tables = {each.weight for each in workload.model.modules() if isinstance(each, nn.Embedding)}
    weights = _trainable(workload)
    narrow = AdamW8bit([each for each in weights if each not in tables], lr=_LEARNING_RATE)
    wide = [each for each in weights if each in tables]
    return [narrow, adamw(wide)] if wide else [narrow]


def _checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    # With a `partial`, the compiler would find no frame to trace, and silently compile nothing.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return wrapper


def _compile(module: nn.Module) -> None:
    # The set-ups of a process share the limit, and one that reached it would run uncompiled.
    torch._dynamo.config.recompile_limit = 256
    module.compile()


def _quantise_frozen_layers(workload: Workload, dtype: torch.dtype) -> None:
    """They compute in `dtype`."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    frozen = [
        (block, name, layer)
        for block in workload.blocks
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad
    ]
    if not frozen:
        raise ValueError("nf4 needs a workload with frozen layers, such as lora.")
    scheme = {"quant_type": "nf4", "compress_statistics": False}
    for block, name, layer in frozen:
        sizes = layer.in_features, layer.out_features
        packed = Linear4bit(*sizes, compute_dtype=dtype, device="meta", **scheme)
        packed.weight = Params4bit(layer.weight.data, requires_grad=False, module=packed, **scheme)
        packed.bias = layer.bias
        block.set_submodule(name, packed.to(layer.weight.device))  # the move quantises


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
