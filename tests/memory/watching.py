"""Measure memory without any of halfstep's own counting."""

import json
import re
import tempfile
import weakref
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.autograd.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Alive(TorchDispatchMode):
    """The storages that operations allocate within the context, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if all(each.alias_info is None for each in func._schema.returns):
            self.made += [weakref.ref(t.untyped_storage()) for t in dense(result)]
        return result

    def now(self):
        return sum({id(s): s.nbytes() for ref in self.made if (s := ref()) is not None}.values())


@contextmanager
def activations_held(model, least=1024):
    """A list that gets, for each call of the model, how many of the tensors it made outlive it.

    Outputs do not count, nor do tensors under `least` bytes, such as a norm's statistics.
    """
    counts, watchers = [], []

    def before(module, args):
        watchers.append(Alive().__enter__())

    def after(module, args, output):
        alive = watchers.pop()
        alive.__exit__(None, None, None)
        held = {id(s) for ref in alive.made if (s := ref()) is not None and s.nbytes() >= least}
        counts.append(len(held - {id(t.untyped_storage()) for t in dense(output)}))

    with (
        model.register_forward_pre_hook(before),
        model.register_forward_hook(after, always_call=True),
    ):
        yield counts


def asked_for(refusal):
    """The bytes of the least budget that an error names, from `pytest.raises`."""
    return float(re.search(r"needs at least ([\d.]+) MiB", str(refusal.value))[1]) * 2**20


def allocator_peak(work):
    """The most bytes that `work` has had from torch's allocator at once."""
    return max(allocated(work), default=0)


def allocated(work):
    """The bytes that `work` holds from torch's allocator, after each allocation and release."""
    with profile(profile_memory=True, use_kineto=True) as traced:
        torch.autograd._enable_record_function(False)  # operations would swamp the trace
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    with tempfile.TemporaryDirectory() as folder:
        traced.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    sizes, now, history = {}, 0, []
    for event in sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"]):
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        now += max(size, 0) - sizes.pop(address, 0)
        sizes[address] = max(size, 0)
        history.append(now)
    return history


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def dense(value):
    """The tensors in it, with a jagged one's values in its place."""
    return [tensor._values if tensor.is_nested else tensor for tensor in tensors(value)]


def gradients(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def assert_same(ours, theirs):
    assert tensors(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)
