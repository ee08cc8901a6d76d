"""Hand a model's outputs to its caller in fp32.

The copy of a 16-bit output is a side branch of the graph. Where the model has computed another
output from that one, as logits from features, the other's gradient passes the copy by. The weights
get all of it, but a caller who asks for the copy's own gradient would not. Torch cannot move an
edge, so a retained `.grad` is completed afterwards, and other ways of asking give a warning.
"""

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.hooks import unserializable_hook

from halfstep import errors, internals
from halfstep.internals import nodes, subclasses
from halfstep.tensors import HALF, map_nested
from halfstep.weights import fp32_sums

_OUTPUTS = (Tensor, Distribution)


def widened(result: Any, given: Sequence[object], *, is_call: bool = True) -> Any:
    """A model's output in fp32, apart from caches and the containers that it was `given`."""
    is_tracked = torch.is_grad_enabled() and not internals.is_transforming()
    pairs: list[tuple[Tensor, Tensor]] = []

    def widen(tensor: Tensor | Distribution) -> Tensor | Distribution:
        if isinstance(tensor, Distribution):  # or its log-probabilities would have 16 bits
            wide = copy.copy(tensor)
            vars(wide).update(map_nested(widen, vars(tensor), _OUTPUTS))
            return wide
        handed_out = isinstance(tensor, nn.Parameter) and not is_call
        made = tensor.float() if tensor.dtype in HALF and not handed_out else tensor
        if is_tracked:
            pairs.append((tensor, made))
        return made

    def is_cache(key: object, item: object) -> bool:
        named = isinstance(key, str) and ("cache" in key or key.startswith("past_key"))
        if named or isinstance(item, Tensor):
            return named
        return type(item).__name__.endswith("Cache") or any(item is each for each in given)

    result = result if is_cache(None, result) else map_nested(widen, result, _OUTPUTS, is_cache)
    if pairs:
        _watch(pairs)
        pairs.clear()  # `widen` refers to itself, so only the garbage collector would free them
    return result


def _watch(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Each holds an output, and what the caller gets of it."""
    if len(pairs) > 1:
        branches = _Branches()
        with subclasses.disable_subclass_functions():
            for narrow, wide in pairs:
                if wide is not narrow and narrow.grad_fn is not None:
                    _Copy(narrow, wide, branches)


class _Branches:
    """Where the copies of one call's outputs begin. It knows each node by its creation order."""

    def __init__(self) -> None:
        self.origins: dict[int, tuple[int, int]] = {}  # a node, and one of its outputs
        self._backward, self._passed_by = -1, set[int]()

    def passed_by(self) -> set[int]:
        """The copies whose originals have other uses in the backward that is running."""
        if self._backward != subclasses.backward_id():
            roots = [root for some, _ in nodes.running_backwards() for root in some]
            order, feeds = internals.creation_order, fp32_sums.feeds(fp32_sums.reachable(roots)[0])
            users = {
                (order(node), slot): {order(user) for user, _ in sources}
                for (node, slot), sources in feeds.items()
                if node is not None
            }
            self._backward = subclasses.backward_id()
            self._passed_by = {k for k, at in self.origins.items() if users.get(at, {k}) != {k}}
        return self._passed_by


class _Copy:
    """Watches the copy of one output. The graph holds this, so this must not hold the graph."""

    def __init__(self, narrow: Any, wide: Tensor, branches: _Branches) -> None:
        self._wide, self._version = weakref.ref(wide), internals.version(wide)
        self._slot, self._order = narrow.output_nr, internals.creation_order(wide.grad_fn)
        self._branches, self._hooks = branches, nodes.homes_of_new_hooks(wide)
        self._earlier: dict[int, Tensor | None] = {}  # its `.grad` before the backward with that id
        branches.origins[self._order] = internals.creation_order(narrow.grad_fn), self._slot
        wide.register_hook(unserializable_hook(lambda _: self._at_copy()))
        narrow.grad_fn.register_prehook(self._at_original)

    @internals.never_compiled
    def _at_copy(self) -> None:
        if (wide := self._wide()) is None:
            return
        if wide.retains_grad:  # torch adds to it after this hook
            self._earlier = {subclasses.backward_id(): wide.grad}
        is_wanted = any(each is wide for _, inputs in nodes.running_backwards() for each in inputs)
        if is_wanted and self._order in self._branches.passed_by():
            _warn("torch.autograd.grad or backward(inputs=...)")

    @internals.never_compiled
    def _at_original(self, grads: tuple[Any, ...]) -> None:
        wide, total = self._wide(), grads[self._slot]
        earlier, self._earlier = self._earlier, {}
        is_hooked = any(not h.startswith(("torch.", "halfstep.")) for h in self._hooks.values())
        is_asked = is_hooked or (wide is not None and wide.retains_grad)
        if total is None or not is_asked or self._order not in self._branches.passed_by():
            return
        if is_hooked:
            _warn("A hook")
        elif wide is not None and internals.version(wide) == self._version:
            before = earlier.get(subclasses.backward_id(), wide.grad)
            wide.grad = total.float() if before is None else before + total


def _warn(asker: str) -> None:
    errors.warn(
        f"{asker} gets only a part of the gradient of one of the model's outputs. That output is "
        "an fp32 copy, and the model has computed others from the 16-bit original. Call the model "
        "under `with run.autocast():`, where it returns the original."
    )
