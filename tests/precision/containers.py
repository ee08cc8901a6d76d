"""The kinds of container in which models take and return tensors."""

import collections
import dataclasses

import torch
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
