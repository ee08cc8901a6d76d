"""Kernels that the CPU has no like of: a few of torch's for CUDA, and halfstep's own."""

import contextlib
import functools
import importlib
import itertools
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from halfstep.kernels.formats import KINDS
from simulated import library

_aten = torch.library.Library("aten", "IMPL")


@contextlib.contextmanager
def as_kernel(device, launches=1):
    """What runs within counts as so many launches and no wait, and may use device addresses."""
    index = torch.cuda.current_device() if device.index is None else device.index
    library.load().simulated_enter_kernel(index, launches)
    try:
        yield
    finally:
        library.load().simulated_leave_kernel()


def _dropout(x, p, train):
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    with as_kernel(x.device):
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
        return x.mul(kept).mul_(0.0 if p == 1 else 1 / (1 - p)), kept


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_hidden, hidden_bias).chunk(3, 1),
    )
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate), candidate


def _device_in(arguments):
    for leaf in tree_leaves(arguments):
        if isinstance(each := getattr(leaf, "weight", leaf), torch.Tensor | torch.UntypedStorage):
            return each.device
    return torch.device("cuda")


class _CpuBackend:
    """halfstep's back end for the CPU, in place of Triton's: the same bits, far sooner."""

    __name__ = "halfstep.kernels.gpu"

    def __getattr__(self, name):
        function = getattr(importlib.import_module("halfstep.kernels.cpu"), name)

        def launch(*args):
            device = _device_in(args)
            with as_kernel(device, launches=3):  # Triton's copies a table and runs two kernels
                if name == "sum_squares":  # it leaves these to plain torch, and mixes the results
                    args = ([t if t.numel() and t.dtype in KINDS else t.cpu() for t in args[0]],)
                return tree_map_only(torch.Tensor, lambda t: t.to(device), function(*args))

        return launch


@contextlib.contextmanager
def interpreted_triton():
    from triton.runtime.interpreter import GridExecutor

    from halfstep.kernels import backends, gpu

    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        with as_kernel(_device_in(args)), np.errstate(all="ignore"):
            return interpret(executor, *args, **kwargs)

    with (
        mock.patch.object(GridExecutor, "__call__", launch),
        mock.patch.object(gpu, "is_interpreted", lambda: False),
        mock.patch.object(backends, "_default_for_cuda", lambda device: gpu),
    ):
        yield


def install():
    from halfstep.kernels import backends

    _aten.impl("native_dropout", _dropout, "CUDA")
    for library_name, overload in itertools.product(("cudnn", "miopen"), ("", ".Tensor")):
        _aten.impl(f"_use_{library_name}_ctc_loss{overload}", lambda *_: False, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
    backends._default_for_cuda = functools.cache(lambda device: _CpuBackend())
