"""Recognise the linear layer that makes a model's logits, and defer its result."""

import math
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep import devices, internals
from halfstep.internals.tracing import break_graph_if_harmless, compiler_takes_operators
from halfstep.ops import compiling, deferred, sums
from halfstep.ops.casts import cast, widest
from halfstep.ops.compiling import surely
from halfstep.precision import cast_rules
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.precision.fast_paths import FastPaths
from halfstep.tensors import CASTABLE, HALF
from halfstep.weights.loans import Loan

Lend = Callable[[Tensor], Loan | None]

LEAST_CLASSES, LEAST_LOGITS = 4096, 1 << 22
_WIDER = 4  # times its input; an MLP's first layer is often just so wide
_AT_ONCE = 2048  # rows that are widened
_MOST_CAUSES = 4
_LIBRARIES = ("torch", "halfstep")


class HeadRules:
    """The cast rules of the products that may be a head. All other calls go to `FastPaths`.

    Attributes:
        lend: Gives a loan of a weight, or None if the head must copy it.
    """

    def __init__(self, fast_paths: FastPaths, defers: bool) -> None:
        self._fast_paths, self._defers = fast_paths, defers
        self.lend: Lend = lambda weight: None
        self._hidden_widths: set[int] = set()
        self._vocabularies: tuple[int, ...] = ()
        self._has_deferred = self._trains = False
        self._causes: dict[str, None] = {}

    def study(self, modules: Iterable[nn.Module]) -> None:
        """Find the widths of hidden layers, to which a gated MLP or an adapter also projects."""
        vocabularies = set()
        for module in modules:
            self._trains |= any(each.requires_grad for each in module.parameters(recurse=False))
            depth, width = (vars(module).get(name) for name in ("in_features", "out_features"))
            if type(depth) is int and type(width) is int:
                self._hidden_widths |= {depth, 2 * depth, width if width <= _WIDER * depth else 0}
            elif isinstance(module, nn.Embedding):
                vocabularies.add(module.num_embeddings)
        self._hidden_widths -= vocabularies
        self._vocabularies = tuple(sorted(vocabularies))

    def may_defer(self, module: nn.Module) -> bool:
        """Whether it is a linear layer with the shape of a head."""
        depth, width = (vars(module).get(name) for name in ("in_features", "out_features"))
        is_linear = type(depth) is int and type(width) is int
        return self._defers and is_linear and self._has_shape_of_head(width, depth)

    def linear(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        if len(args) < 2 or (args[1].ndim == 2 and surely(args[1].shape[0] >= LEAST_CLASSES)):
            named = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
            if "out" not in named and (logits := self._defer(dtype, native, **named)) is not None:
                return logits
        return self._fast_paths.matrix(func, args, kwargs, dtype, native)

    def product(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """For `hidden @ weight.T`."""
        right = args[1] if len(args) == 2 else None
        if (
            isinstance(right, Tensor)
            and right.ndim == 2
            and surely(right.shape[1] >= LEAST_CLASSES)
        ):
            usual = not (kwargs or func is Tensor.__rmatmul__)
            fits = args[0].ndim == 2 or func not in (torch.mm, Tensor.mm)
            if usual and fits and self._is_weight(right):
                logits = self._defer(dtype, native, args[0], right.t())
                if logits is not None:
                    return logits
        return self._fast_paths.product(func, args, kwargs, dtype, native)

    def _is_weight(self, turned: Tensor) -> bool:
        if internals.is_transforming():  # where a view does not show its base
            return turned.shape[1] in self._vocabularies
        return isinstance(internals.view_base(turned), nn.Parameter)

    def linear_cross_entropy(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native
    ) -> Any:
        """As a head and its loss. `options` only says how torch would split the work."""
        if dtype is torch.float32 and len(args) == 3 and args[0].ndim == 2:
            (input, weight, target), ignored = args, kwargs.get("ignore_index")
            compute = torch.get_autocast_dtype(input.device.type)
            logits = None
            if ignored is None or not target.is_floating_point():
                logits = self._defer(compute, native, input, weight, kwargs.get("linear_bias"))
            if logits is not None:
                passed = ("weight", "reduction", "label_smoothing")
                options = {key: cast(kwargs[key], dtype) for key in passed if key in kwargs}
                options["ignore_index"] = -100 if ignored is None else ignored
                return F.cross_entropy(logits.float(), cast(target, dtype), **options)
        return cast_rules.plain(func, args, kwargs, dtype, native)

    def _defer(
        self, dtype: Target, native: Native, input: Tensor, weight: Tensor, bias: Any = None
    ) -> Tensor | None:
        if self._defers and compiler_takes_operators() and self._is_head(input, weight, bias):
            break_graph_if_harmless()  # no graph can return deferred logits
        if not self._defers or internals.needs_stock_operations():
            return None
        if not self._is_head(input, weight, bias) or devices.is_capturing(weight.device):
            return None
        dtype = dtype or widest((input, weight, bias), {})
        is_wide = weight.is_cpu and dtype in HALF and dtype not in native

        def linear(*operands: Any) -> Tensor:
            return self._fast_paths.matrix(F.linear, operands, {}, dtype, native)

        kernels = self._fast_paths.kernels
        if is_wide and not self._fast_paths.suits_cpu:
            add_product = _add_in_fp32
        else:
            adder = self._fast_paths.adder(weight.is_cpu, dtype, native)
            add_product = partial(sums.add_product, adder=adder)
        self._has_deferred = True
        loss_kernel = kernels.operation("cross_entropy") if weight.is_cpu else None
        arithmetic = deferred.Arithmetic(linear, add_product, loss_kernel, self._note_whole)
        loan = self.lend(weight) if weight.dtype is dtype else None  # a cast is a copy
        return deferred.project(input, weight, bias, dtype, arithmetic, loan)

    def _is_head(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        operands = (input, weight) if bias is None else (input, weight, bias)
        for each in operands:
            is_usual = compiling.has_own_memory(each) and each.dtype in CASTABLE
            if not is_usual or each.device != weight.device:
                return False
        if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:] or surely(input.numel() == 0):
            return False
        (width, depth), rows = weight.shape, math.prod(input.shape[:-1])
        # Few rows take less than the copy of the weight that a step may force. But no step writes
        # a frozen head, as in training an adapter, whose evaluation must not need more either.
        is_adapted = (self._trains or input.requires_grad) and not weight.requires_grad
        pays = is_adapted or not surely(2 * rows < depth)
        return (
            self._has_shape_of_head(width, depth)
            and not surely(rows * width < LEAST_LOGITS)
            and pays
            and (bias is None or bias.shape == (width,))
        )

    def _has_shape_of_head(self, width: Any, depth: Any) -> bool:
        is_wide = surely(width >= LEAST_CLASSES) and surely(width > _WIDER * depth)
        return is_wide and width not in self._hidden_widths

    def _note_whole(self, call: str) -> None:
        if len(self._causes) < _MOST_CAUSES:
            for frame, line in traceback.walk_stack(None):
                if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                    call += f" at {Path(frame.f_code.co_filename).name}:{line}"
                    break
            self._causes[call] = None

    def taken(self) -> list[str]:
        """For the report."""
        if not self._has_deferred:
            return []
        whole = f"made whole by {', '.join(self._causes)}" if self._causes else "never made whole"
        return [f"logits: deferred, {whole}"]


def _add_in_fp32(total: Tensor, d_out: Tensor, input: Tensor) -> None:
    """Where torch would emulate a 16-bit product, and our kernel does not run."""
    for slopes, features in zip(d_out.split(_AT_ONCE), input.split(_AT_ONCE), strict=True):
        total.addmm_(slopes.float().t(), features.float())
