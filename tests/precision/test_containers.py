"""Outputs are widened in a copy of their container, which must be as good as the original."""

import collections

import pytest
import torch
from precision.containers import KINDS, tagging
from support import Calls, with_sgd
from torch import nn


def returning(make):
    torch.compiler.reset()
    return Calls(lambda m, x: make(m.layer(x)), layer=nn.Linear(2, 2))


@pytest.mark.parametrize("how", ["eager", "compiled", "whole"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_has_all_that_the_original_has(kind, how):
    if how != "eager" and kind == "own attributes":
        pytest.skip("the compiler cannot follow an assignment to `__dict__`")
    if how != "eager" and torch.__version__ < "2.13":
        pytest.skip("an older compiler cannot read an object's attributes")
    (make, read), x = KINDS[kind], torch.ones(2)
    run = with_sgd(model := returning(make), "bf16")
    call = torch.compile(model, backend="eager", fullgraph=how == "whole")
    *tensors, tag = read((model if how == "eager" else call)(x))
    assert tag == "kept" and all(each is tensors[0] for each in tensors)
    with run.autocast():
        torch.testing.assert_close(tensors[0], model.layer(x).float(), rtol=0, atol=0)


def test_a_dict_that_is_its_own_attributes_stays_so():
    def numbered(y):
        result = KINDS["own attributes"][0](y)
        result[0] = y
        return result

    with_sgd(model := returning(numbered), "bf16")
    result = model(torch.ones(2))
    assert result[0] is result.y
    result.y = result.y + 10
    assert result["y"] is result.y


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # as the graph breaks
def test_a_subclass_of_defaultdict_keeps_its_default():
    class Lists(collections.defaultdict):
        pass

    with_sgd(model := returning(tagging(lambda y: Lists(list, y=y))), "bf16")
    result = torch.compile(model, backend="eager")(torch.ones(2))
    assert result["y"].dtype is torch.float32 and result["absent"] == []
    assert model(torch.ones(2)).tag == "kept"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_dict_that_scales_and_sums_its_entries_does_so_once(compiled):
    class Halves(collections.OrderedDict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value / 2)
            self.total += value
            self.names.append(key)

    def make(y):
        result = Halves()
        result.total, result.names = torch.zeros(2), []
        result["y"] = y
        return result

    if compiled and torch.__version__ < "2.13":
        pytest.skip("an older compiler cannot read an object's attributes")
    run, x = with_sgd(model := returning(make), "bf16"), torch.ones(2)
    result = (torch.compile(model, backend="eager", fullgraph=True) if compiled else model)(x)
    with run.autocast():
        y = model.layer(x).float()
    torch.testing.assert_close((result["y"], result.total), (y / 2, y), rtol=0, atol=0)
    assert result.names == ["y"]


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # as the graph breaks
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("copies_itself", [False, True])
@pytest.mark.parametrize("base", [dict, collections.OrderedDict, collections.defaultdict])
def test_entries_are_scaled_once_however_a_dict_is_copied(base, copies_itself, compiled):
    class Halves(base):
        def __setitem__(self, key, value):
            super().__setitem__(key, value / 2)

    class Copying(Halves):
        def __copy__(self):
            result = Copying()
            for key, value in self.items():
                result[key] = value
            return result

    def make(y):
        result = Copying() if copies_itself else Halves()
        result["narrow"], result["wide"] = y, y.float()
        return result

    run, x = with_sgd(model := returning(make), "bf16"), torch.ones(2)
    result = (torch.compile(model, backend="eager") if compiled else model)(x)
    with run.autocast():
        half = model.layer(x).float() / 2
    torch.testing.assert_close(list(result.values()), [half, half], rtol=0, atol=0)
