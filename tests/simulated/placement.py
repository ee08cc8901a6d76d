"""Moves tests that were written for the CPU to the simulated device.

Parameters and buffers move as they are registered, and the factories that test files call make
CUDA tensors. `torch.set_default_device` would be shorter, but it would also mend every call in
halfstep that forgets its `device=`, and its function mode switches fast paths off.
"""

import builtins
import contextlib
import functools
import types
from pathlib import Path

import torch
from torch.nn.modules import module
from torch.utils._pytree import tree_map_only

import halfstep

TESTS = Path(__file__).parents[1]
FACTORIES = {
    *("arange", "as_tensor", "empty", "empty_strided", "eye", "full", "linspace", "logspace"),
    *("ones", "rand", "randint", "randn", "randperm", "sparse_coo_tensor", "tensor", "zeros"),
}

_moving = False


def is_moved(path):
    return path.is_relative_to(TESTS) and path.parent.name not in ("gpu", "simulated")


@contextlib.contextmanager
def moving(path):
    """While the tests of this file are collected or run."""
    global _moving
    before, _moving = _moving, is_moved(path)
    try:
        yield
    finally:
        _moving = before


def _on_device(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        chosen = kwargs.get("device") is not None or kwargs.get("pin_memory")
        if not _moving or chosen or torch.get_default_device().type != "cpu":
            return factory(*args, **kwargs)
        if kwargs.get("generator") is None:
            return factory(*args, **{**kwargs, "device": "cuda"})
        if kwargs["generator"].device.type == "cuda":
            return factory(*args, **{**kwargs, "device": kwargs["generator"].device})
        made = factory(*args, **kwargs)
        return made.detach().cuda().requires_grad_() if made.requires_grad else made.cuda()

    return make


def _result_on_device(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, result) if _moving else result

    return call


def _autocast(device_type, *args, **kwargs):
    return torch.autocast("cuda" if _moving else device_type, *args, **kwargs)


class _Torch(types.ModuleType):
    """What `import torch` gives a test file."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def __setattr__(self, name, value):
        setattr(torch, name, value)


def _move_parameter(owner, name, parameter):
    if _moving and parameter is not None and parameter.is_cpu:
        with torch._C.DisableTorchFunction():
            parameter.data = parameter.data.cuda()


def _move_buffer(owner, name, buffer):
    if _moving and type(buffer) is torch.Tensor and buffer.is_cpu:
        return buffer.cuda()
    return _move_parameter(owner, name, buffer)


def install():
    """Returns what to call once all test files have been imported."""
    module.register_module_parameter_registration_hook(_move_parameter)
    module.register_module_buffer_registration_hook(_move_buffer)
    proxy, real_import = _Torch("torch"), builtins.__import__
    vars(proxy).update({name: _on_device(getattr(torch, name)) for name in FACTORIES})
    vars(proxy).update(autocast=_autocast, from_numpy=_result_on_device(torch.from_numpy))
    # Tests mix exported weights, which are on the host, with their own tensors.
    halfstep.Run.export = _result_on_device(halfstep.Run.export)
    # A run keeps `step` beside its weight, and a stock optimizer on the host.
    close = functools.partial(torch.testing.assert_close, check_device=False)
    vars(proxy)["testing"] = types.SimpleNamespace(**{**vars(torch.testing), "assert_close": close})
    as_array = torch.Tensor.__array__  # for pytest.approx
    torch.Tensor.__array__ = lambda t, *args: as_array(t.cpu() if _moving else t, *args)

    def importing(name, globals=None, locals=None, fromlist=(), level=0):
        found = real_import(name, globals, locals, fromlist, level)
        if found is torch and not fromlist and is_moved(Path((globals or {}).get("__file__", ""))):
            return proxy
        return found

    builtins.__import__ = importing
    return functools.partial(setattr, builtins, "__import__", real_import)
