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
