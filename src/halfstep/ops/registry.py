"""Importing this tells torch of our operators, so it waits until a policy is made."""

from collections.abc import Callable
from typing import Any

import torch

from halfstep import internals
from halfstep.kernels import Kernels, attention, convolution, cross_entropy, linear, recurrent
from halfstep.ops import places

_library = torch.library.Library("halfstep", "FRAGMENT")


def _define(kernel: str, direction: str, schema: str, blank_results: Callable[..., Any]) -> None:
    @internals.never_compiled
    def compute(*args: Any) -> Any:
        return getattr(Kernels().operation(kernel), direction)(*args)

    name = kernel if direction == "forward" else f"{kernel}_{direction}"
    _library.define(name + schema)
    _library.impl(name, compute, "CPU")
    _library.impl(name, blank_results, "Meta")


_define(
    "attention",
    "forward",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale)"
    " -> (Tensor, Tensor)",
    attention.blank_results,
)
_define(
    "attention",
    "backward",
    "(Tensor d_out, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor stats,"
    " bool causal, float scale) -> Tensor[]",
    attention.blank_gradients,
)
_FORM = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding"
_define(
    "convolution",
    "forward",
    f"(Tensor input, Tensor weight, Tensor? bias, {_FORM}) -> Tensor",
    convolution.blank_output,
)
_define(
    "convolution",
    "backward",
    "(Tensor d_out, Tensor? input, Tensor? weight, bool biased, int[] input_shape,"
    f" int[] weight_shape, bool[] channels_last, {_FORM}) -> Tensor[]",
    convolution.blank_gradients,
)
_define(
    "activations",
    "forward",
    "(Tensor input, str name) -> Tensor",
    lambda input, name: torch.empty_like(input),
)
_define(
    "activations",
    "backward",
    "(Tensor d_out, Tensor input, str name) -> Tensor",
    lambda d_out, input, name: torch.empty_like(input),
)
_define(
    "cross_entropy",
    "forward",
    "(Tensor logits, Tensor target, Tensor? weight, int ignore_index) -> (Tensor, Tensor)",
    cross_entropy.forward,
)
_define(
    "linear", "forward", "(Tensor input, Tensor weight, Tensor? bias) -> Tensor", linear.forward
)
_define(
    "linear",
    "backward",
    "(Tensor d_out, Tensor? input, Tensor? weight, bool by_column, bool biased) -> Tensor[]",
    linear.backward,
)
_define(
    "linear",
    "add",
    "(Tensor(a!) total, Tensor(b!)? low, Tensor d_out, Tensor input, bool paired) -> ()",
    lambda *_: None,
)
_define(
    "linear", "add_term", "(Tensor(a!) high, Tensor(b!) low, Tensor term) -> ()", lambda *_: None
)
_define(
    "recurrent",
    "forward",
    "(Tensor input, Tensor state, Tensor[] weights, str kind, int[] sizes, ScalarType dtype,"
    " bool keep, bool native) -> (Tensor, Tensor, Tensor, Tensor)",
    recurrent.blank_results,
)
_define(
    "recurrent",
    "backward",
    "(Tensor d_out, Tensor d_last, Tensor input, Tensor[] weights, Tensor kept, Tensor marks,"
    " str kind, int[] sizes, bool for_input, bool for_weights, bool native) -> Tensor[]",
    recurrent.blank_gradients,
)
_library.define(
    "index_add_(Tensor(a!) target, Tensor values, Tensor at, int dim, int[] shape, bool signed)"
    " -> ()"
)
_library.impl("index_add_", places.add_in_fp32, "CompositeExplicitAutograd")
