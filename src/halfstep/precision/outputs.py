"""Hand a model's outputs to its caller in fp32, and notice where a copy is not enough.

An edit of a copy does not reach an original that the model has kept. A copy is also a side branch
of the graph. Where the model has computed another output from the original, as logits from
features, the other's gradient passes the copy by. The weights get all of it, but a caller who asks
for the copy's own gradient would not. Torch cannot move an edge, so a retained `.grad` is completed
afterwards, and other ways of asking give a warning.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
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
_CURE = "Call the model under `with run.autocast():`, where it returns the original."


class Outputs:
    """Those of one method."""

    def __init__(self) -> None:
        # For each copy of the last call: whether its original is held, and its count of edits.
        self._last: list[tuple[Callable[[], object], Tensor]] = []

    def widened(self, result: Any, given: Sequence[object], owner: nn.Module | None = None) -> Any:
        """In fp32, apart from caches and the containers that the method was `given`.

        `owner` is its module, unless it is `forward`. Such a method may hand out weights.
        """
        is_eager = not internals.is_transforming()
        pairs: dict[int, tuple[Tensor, Tensor]] = {}

        def widen(tensor: Tensor | Distribution) -> Tensor | Distribution:
            if isinstance(tensor, Distribution):  # or its log-probabilities would have 16 bits
                wide = copy.copy(tensor)
                vars(wide).update(map_nested(widen, vars(tensor), _OUTPUTS))
                return wide
            if is_eager and id(tensor) in pairs:
                return pairs[id(tensor)][1]
            handed_out = isinstance(tensor, nn.Parameter) and owner is not None
            made = tensor.float() if tensor.dtype in HALF and not handed_out else tensor
            if is_eager:
                pairs[id(tensor)] = tensor, made
            return made

        def is_cache(key: object, item: object) -> bool:
            named = isinstance(key, str) and ("cache" in key or key.startswith("past_key"))
            if named or isinstance(item, Tensor):
                return named
            return type(item).__name__.endswith("Cache") or any(item is each for each in given)

        result = result if is_cache(None, result) else map_nested(widen, result, _OUTPUTS, is_cache)
        if is_eager:
            copies = [(narrow, wide) for narrow, wide in pairs.values() if wide is not narrow]
            self._note(copies, owner)
            if len(pairs) > 1 and torch.is_grad_enabled():
                _watch_gradients(copies)
            pairs.clear()  # `widen` refers to itself, so only the garbage collector would free them
        return result

    def _note(self, copies: list[tuple[Tensor, Tensor]], owner: nn.Module | None) -> None:
        self._last = []
        weights = _memory_of_weights(owner) if copies and owner is not None else ()
        for narrow, wide in copies:
            if internals.has_own_memory(wide) and not wide.is_inference():
                is_weight = bool(weights) and internals.storage_id(narrow) in weights
                original = weakref.ref(owner if is_weight else narrow)
                self._last.append((original, internals.edit_counter(wide)))

    def check_edits(self) -> None:
        """Before the next call, which may replace what the model has kept."""
        last, self._last = self._last, []
        if any(internals.version(counter) and original() is not None for original, counter in last):
            errors.warn(
                "An output of the model has been edited in place. It is an fp32 copy of a 16-bit "
                f"tensor that is still in use, which did not get the edit. {_CURE}"
            )


def _memory_of_weights(module: nn.Module) -> set[int]:
    """With their gradients. A method is under the policy if it names one of these."""
    weights = [w for m in (module, *module.children()) for w in m.parameters(recurse=False)]
    tensors = (*weights, *(w.grad for w in weights if w.is_leaf and w.grad is not None))
    return set(map(internals.storage_id, filter(internals.has_own_memory, tensors)))


def _watch_gradients(copies: list[tuple[Tensor, Tensor]]) -> None:
    branches = _Branches()
    with subclasses.disable_subclass_functions():
        for narrow, wide in copies:
            if narrow.grad_fn is not None:
                _Copy(narrow, wide, branches)


class _Branches:
    """Where the copies of one call's outputs begin. It knows each node by its creation order."""

    def __init__(self) -> None:
        self.origins: dict[int, tuple[int, int]] = {}  # a node, and one of its outputs
        self._backward, self._passed_by = -1, set[int]()

    def passed_by(self) -> set[int]:
        """The copies whose originals have other uses in the backward that is running."""
        if self._backward != subclasses.backward_id():
            order, feeds = internals.creation_order, fp32_sums.feeds(fp32_sums.running_graph())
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
        f"an fp32 copy, and the model has computed others from the 16-bit original. {_CURE}"
    )
