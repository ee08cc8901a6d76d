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


class Adding(dict):
    """As a collector of losses is."""

    def __setitem__(self, key, value):
        super().__setitem__(key, self[key] + value if key in self else value)


class Listing(dict):
    def __init__(self, y):
        self.names = []
        self["y"] = y

    def __setitem__(self, key, value):
        self.names += [key] * (key not in self)
        super().__setitem__(key, value)


class Mirrored(collections.OrderedDict):
    y = None

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)
        self.all = list(self.values())


class Fixed(dict):
    def __new__(cls, y):
        return super().__new__(cls)

    def __setitem__(self, key, value):
        raise TypeError("It cannot be changed.")


class Bunch(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]

    @property
    def __dict__(self):
        return dict(self)


class Pair(collections.namedtuple("Pair", "y count")):
    pass


def pair(y):
    result = Pair(y, 1)
    result.tag, result.first = "kept", y
    return result


def filled_late(y):
    result = BaseModelOutput(hidden_states=y)
    result["last_hidden_state"], result.tag = -y, "kept"
    return result


def tagging(kind, name="y"):
    def make(y):
        result = kind(**{name: y})
        result.tag = "kept"
        return result

    return make


def cleared(y):
    result = BaseModelOutput(last_hidden_state=y, hidden_states=(y,))
    result.hidden_states = None  # its entry stays
    return result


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
    "filled late": (filled_late, lambda o: (o[0], o.hidden_states, o.tag)),
    "cleared": (cleared, lambda o: (o[0], o.hidden_states or "kept")),
    "adding": (tagging(Adding), lambda o: (o["y"], o.tag)),
    "listing": (tagging(Listing), lambda o: (o["y"], "kept" * len(o.names))),
    "mirrored": (tagging(Mirrored), lambda o: (o["y"], o.y, o.all[0], o.tag)),
    "fixed": (tagging(Fixed), lambda o: (o["y"], o.tag)),
    "bunch": (lambda y: Bunch(y=y, tag="kept"), lambda o: (o.y, o["y"], o.tag)),
    "named tuple": (pair, lambda o: (o[0], o.y, o.first, o.tag)),
    "default": (with_default, lambda o: (o["y"], o["tag"] + o["absent"])),
}
