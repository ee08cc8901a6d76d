"""What `internals/scopes.py` assumes about the objects that torch keeps for a thread."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from halfstep import internals


class Value:
    """Something that can be referred to weakly."""


def test_stashed_values_nest_and_belong_to_one_thread():
    with internals.scoping("key", 1), ThreadPoolExecutor(1) as other:
        with pytest.raises(KeyError), internals.scoping("key", 2):
            assert internals.scoped_value("key") == 2
            raise KeyError
        assert internals.scoped_value("key") == 1
        assert other.submit(internals.scoped_value, "key").result() is None
    assert internals.scoped_value("key") is None


def test_the_stash_holds_a_value_for_as_long_as_its_scope_and_no_longer():
    value = Value()
    alive = weakref.ref(value)
    with internals.scoping("key", value):
        del value
        gc.collect(0)
        assert internals.scoped_value("key") is alive() is not None
    assert alive() is None


def test_the_engine_restores_the_stash_for_each_node_as_it_does_on_a_device():
    x, seen = torch.ones(1, requires_grad=True), []
    loss, left_open = x.exp(), internals.owning_backward("another")
    loss.register_hook(lambda _: left_open.__enter__())
    x.register_hook(lambda _: seen.append(internals.backward_owner()))
    with internals.owning_backward("ours"):
        loss.backward()
        left_open.__exit__(None, None, None)
    assert seen == ["ours"]
    assert internals.backward_owner() is None
