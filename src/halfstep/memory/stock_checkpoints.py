"""See what `torch.utils.checkpoint` makes again in backward, which no graph shows beforehand."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor

from halfstep import internals
from halfstep.containers import tensors_in
from halfstep.memory import storages
from halfstep.memory.replay import Observer, Saved
from halfstep.weights import fp32_sums


def follow_reentrant(
    node: Any,
    observer: Observer,
    watch: Callable[[list[Any], ExitStack], None],
    hooks: ExitStack,
    around: Callable[[], AbstractContextManager[object]],
) -> None:
    """If the node is a reentrant checkpoint's, hand `watch` the nodes that it makes.

    Its function runs again within `around()`, and `observer` sees the replays of its regions.
    """
    if type(node) is not internals.ReentrantCheckpoint:
        return
    function = node.run_function

    def run_again(*inputs: Any) -> Any:
        with around():
            result = function(*inputs)
        with storages.unobserved():
            graph = fp32_sums.graph_of(tuple(tensors_in(result)))
            # The inputs' gradients go on into the outer graph, so they must not count as weights'.
            given = set(map(id, inputs))
            nodes = [each for each in graph if not _fills(each, given)]
            saved = (item for each in nodes for item in internals.saved_by(each))
            for replayer in {item.replayer for item in saved if isinstance(item, Saved)}:
                if replayer is not None:
                    replayer.observers.append(weakref.ref(observer))
            watch(nodes, hooks)
        return result

    node.run_function = run_again
    hooks.callback(setattr, node, "run_function", function)


def follow_non_reentrant(
    checkpoint: Any,
    count: Callable[[list[Tensor]], None],
    hooks: ExitStack,
    around: Callable[[], AbstractContextManager[object]],
) -> None:
    """Hand `count` the saved tensors that one of `internals.checkpoints_of` makes.

    Its function runs again within `around()`.
    """
    # It holds its inputs, which must be freed as backward goes by.
    function, alive = checkpoint.recompute_fn, weakref.ref(checkpoint)

    @functools.wraps(function)
    def run_again(*args: Any, **kwargs: Any) -> Any:
        try:
            with around():
                return function(*args, **kwargs)
        finally:  # torch ends it with an exception, once it has all that was saved
            with storages.unobserved():
                count(internals.recomputed_by(alive()))

    def restore() -> None:
        if (retained := alive()) is not None:
            retained.recompute_fn = retained.recompute_fn.__wrapped__

    checkpoint.recompute_fn = run_again
    hooks.callback(restore)


def _fills(node: Any, leaves: set[int]) -> bool:
    return type(node) is internals.AccumulateGrad and id(node.variable) in leaves
