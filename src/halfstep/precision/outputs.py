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
from halfstep.containers import DICTS, map_nested
from halfstep.internals import nodes, subclasses
from halfstep.tensors import HALF
from halfstep.weights import fp32_sums

_OUTPUTS = (Tensor, Distribution)
# The hooks of these libraries only wait for a backward to begin.
_ONLY_WAITING = ("torch.", "halfstep.", "lightning.", "lightning_fabric.")
_USERS = "halfstep.users_of_results"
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
            is_builtin = type(item) in (dict, list, tuple)  # the compiler cannot read their names
            named = not is_builtin and type(item).__name__.endswith("Cache")
            return named or any(item is each for each in given)

        if not is_cache(None, result):
            result = map_nested(widen, result, _OUTPUTS, is_cache)
        elif (name := _output_in_batch(result)) is not None:
            result[name] = map_nested(widen, result[name], _OUTPUTS)
        if is_eager:
            copies = [(narrow, wide) for narrow, wide in pairs.values() if wide is not narrow]
            self._note(copies, owner)
            if copies and len(pairs) > 1 and torch.is_grad_enabled():
                _watch_gradients(copies, [output for output, _ in pairs.values()])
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
        if any(internals.version(counter) and _is_kept(original()) for original, counter in last):
            errors.warn(
                "An output of the model has been edited in place. It is an fp32 copy of a 16-bit "
                f"tensor that is still in use, which did not get the edit. {_CURE}"
            )


def _output_in_batch(batch: object) -> str | None:
    """A model of sentence-transformers adds its output to the batch that it is given.

    What others add to such a dict may be their state, which a copy would cut off from its views.
    """
    if not isinstance(batch, DICTS):
        return None
    names = ("sentence_embedding", *(("scores", "token_embeddings") if "modality" in batch else ()))
    return next(iter([name for name in names if name in batch]), None)


def _is_kept(original: object) -> bool:
    """A graph may keep a result alive that no code will read again."""
    if type(original) is Tensor:
        return not (original.requires_grad and internals.holders_of(original))
    return original is not None


def _memory_of_weights(module: nn.Module) -> set[int]:
    """With their gradients. A method is under the policy if it names one of these."""
    weights = [w for m in (module, *module.children()) for w in m.parameters(recurse=False)]
    tensors = (*weights, *(w.grad for w in weights if w.is_leaf and w.grad is not None))
    return set(map(internals.storage_id, filter(internals.has_own_memory, tensors)))


def _watch_gradients(copies: list[tuple[Tensor, Tensor]], outputs: list[Tensor]) -> None:
    """No output can have been computed from the one that was made last."""
    with subclasses.disable_subclass_functions():
        last = max(map(_order_of, outputs))
        for narrow, wide in copies:
            if 0 <= _order_of(narrow) < last:
                _Copy(narrow, wide)


def _order_of(output: Tensor) -> int:
    """Of its node, or -1 if no gradient can come from it."""
    try:
        node = output.grad_fn
    except RuntimeError:  # a view whose base has been edited, and which torch cannot follow
        return -1
    return -1 if node is None else internals.creation_order(node)


class _Copy:
    """Watches the gradient of one output. The graph holds this, so this must not hold the graph."""

    def __init__(self, narrow: Any, wide: Tensor) -> None:
        self._wide, self._version = weakref.ref(wide), internals.version(wide)
        self._slot, self._order = narrow.output_nr, internals.creation_order(wide.grad_fn)
        self._origin = internals.creation_order(narrow.grad_fn), self._slot
        self._hooks = nodes.homes_of_new_hooks(wide)
        self._earlier: dict[int, Tensor | None] = {}  # its `.grad` before the backward with that id
        wide.register_hook(unserializable_hook(lambda _: self._at_copy()))
        narrow.grad_fn.register_prehook(self._at_original)

    @internals.outside_graphs
    def _at_copy(self) -> None:
        if (wide := self._wide()) is None:
            return
        if wide.retains_grad:  # torch adds to it after this hook
            self._earlier = {subclasses.backward_id(): wide.grad}
        is_wanted = any(each is wide for _, inputs in nodes.running_backwards() for each in inputs)
        if is_wanted and self._is_passed_by():
            _warn("torch.autograd.grad or backward(inputs=...)")

    @internals.outside_graphs
    def _at_original(self, grads: tuple[Any, ...]) -> None:
        wide, total = self._wide(), grads[self._slot]
        earlier, self._earlier = self._earlier, {}
        if total is None:
            return
        is_hooked = any(not home.startswith(_ONLY_WAITING) for home in self._hooks.values())
        if is_hooked and self._is_passed_by():
            _warn("A hook")
        if wide is None or not wide.retains_grad or internals.version(wide) != self._version:
            return
        if self._is_passed_by():
            before = earlier.get(subclasses.backward_id(), wide.grad)
            wide.grad = total.float() if before is None else before + total

    def _is_passed_by(self) -> bool:
        return _users().get(self._origin, {self._order}) != {self._order}


def _users() -> dict[tuple[int, int], set[int]]:
    """Of each result in the running backward. Nodes go by their creation orders.

    A root keeps it, since a model that is called in a loop leaves many copies in one graph.
    """
    if not (roots := fp32_sums.running_roots()):
        return {}
    backward, users = roots[0].metadata.get(_USERS, (None, {}))
    if backward != subclasses.backward_id():
        order, feeds = internals.creation_order, fp32_sums.feeds(fp32_sums.reachable(roots)[0])
        users = {
            (order(node), slot): {order(user) for user, _ in sources}
            for (node, slot), sources in feeds.items()
            if node is not None
        }
        roots[0].metadata[_USERS] = subclasses.backward_id(), users
    return users


def _warn(asker: str) -> None:
    errors.warn(
        f"{asker} gets only a part of the gradient of one of the model's outputs. That output is "
        f"an fp32 copy, and the model has computed others from the 16-bit original. {_CURE}"
    )
