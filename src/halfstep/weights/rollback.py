"""Take back the part of a step that an optimizer has made between calls of its closure."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer


class Overflow(Exception):
    """Raised through an optimizer's `step` by a closure whose gradients are not finite."""


@contextmanager
def undone_on_error(optimizer: Optimizer, tensors: Iterable[Tensor]) -> Iterator[None]:
    values = [(tensor, tensor.detach().clone()) for tensor in tensors]
    keep = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    state, groups = copy.deepcopy((dict(optimizer.state), optimizer.param_groups), keep)
    try:
        yield
    except BaseException:
        for tensor, value in values:
            tensor.detach().copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)
        for group, old in zip(optimizer.param_groups, groups, strict=True):
            group.update({key: value for key, value in old.items() if key != "params"})
        raise
