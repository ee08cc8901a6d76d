"""Outputs are widened in a copy of their container, which must be as good as the original."""

import collections
import dataclasses

import pytest
import torch
from support import Calls, with_sgd
from torch import nn
from transformers.modeling_outputs import BaseModelOutput


class OwnAttributes(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.__dict__ = self


class Forwarding(dict):
    __getattr__ = dict.__getitem__


class Tagged(dict):
    def __init__(self, y, tag):
        super().__init__(y=y)
        self.y, self.tag = y, tag


class Named(list):
    def __init__(self, y, tag):
        super().__init__([y])
        self.tag = tag


@dataclasses.dataclass(frozen=True, slots=True)
class Slots:
    y: torch.Tensor
    tag: str


class SlottedDict(dict):
    __slots__ = ("tag", "unset")


@dataclasses.dataclass
class Unfinished:
    y: torch.Tensor
    unset: int = dataclasses.field(init=False)


def tagging(kind, name="y"):
    def make(y):
        result = kind(**{name: y})
        result.tag = "kept"
        return result

    return make


def with_default(y):
    result = collections.defaultdict(str)
    result["y"], result["tag"] = y, "kept"
    return result


# How each is made, and all the ways to read its tensor and then its tag.
KINDS = {
    "own attributes": (lambda y: OwnAttributes(y=y, tag="kept"), lambda o: (o.y, o["y"], o.tag)),
    "forwarding": (lambda y: Forwarding(y=y, tag="kept"), lambda o: (o.y, o["y"], o.tag)),
    "tagged": (lambda y: Tagged(y, "kept"), lambda o: (o.y, o["y"], o.tag)),
    "list": (lambda y: Named(y, "kept"), lambda o: (o[0], o.tag)),
    "slots": (lambda y: Slots(y, "kept"), lambda o: (o.y, o.tag)),
    "slotted dict": (tagging(SlottedDict), lambda o: (o["y"], o.tag)),
    "unfinished": (tagging(Unfinished), lambda o: (o.y, o.tag)),
    "model output": (
        tagging(BaseModelOutput, "last_hidden_state"),
        lambda o: (o[0], o.last_hidden_state, o.tag),
    ),
    "default": (with_default, lambda o: (o["y"], o["tag"] + o["absent"])),
}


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
    with_sgd(model := returning(KINDS["own attributes"][0]), "bf16")
    result = model(torch.ones(2))
    result.y = result.y + 10
    assert result["y"] is result.y


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # as the graph breaks
def test_a_subclass_of_defaultdict_keeps_its_default():
    class Lists(collections.defaultdict):
        pass

    with_sgd(model := returning(lambda y: Lists(list, y=y)), "bf16")
    result = torch.compile(model, backend="eager")(torch.ones(2))
    assert result["y"].dtype is torch.float32 and result["absent"] == []
