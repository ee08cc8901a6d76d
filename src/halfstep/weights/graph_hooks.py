"""The hooks that a run puts on the graph of one backward pass, and on those of passes within it."""

from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.weights import fp32_sums, missed_reads
from halfstep.weights.gradient_values import inverse_of, times


class GraphHooks:
    """They sum gradients in fp32, and unscale those that nobody else would."""

    def __init__(
        self,
        watched: Container[Tensor],
        widen: Callable[[Tensor], bool],
        scale: Tensor | None,
        relays: Container[Tensor],
        has_policy: bool,
        hooks: ExitStack,
    ) -> None:
        """`scale` is taken off the gradients of leaves that are neither `watched` nor `relays`."""
        self._watched, self._widen, self._scale = watched, widen, scale
        self._relays, self._has_policy, self._hooks = relays, has_policy, hooks
        self._unscaling: set[Any] = set()

    def cover(self, outputs: Any, inputs: frozenset[Tensor] = frozenset()) -> list[Any]:
        """Returns the graph's nodes. `inputs`: those of the checkpoints that have made it."""
        nodes, edges = fp32_sums.reachable(fp32_sums.roots_of(outputs))
        if self._has_policy:
            missed_reads.mend(nodes, self._hooks)
        fp32_sums.widen_sums(nodes, edges, self._widen, self._hooks)

        def replay(function: Callable[..., Any], *given: Any) -> Any:
            result = function(*given)
            self.cover(result, inputs | {value for value in given if isinstance(value, Tensor)})
            return result

        for node in nodes:
            if type(node) is internals.ReentrantCheckpoint:  # its graph exists only once it replays
                self._hooks.callback(setattr, node, "run_function", node.run_function)
                node.run_function = partial(replay, node.run_function)
            elif (
                self._scale is not None and self._keeps_scale(node) and node.variable not in inputs
            ):
                self._unscale(node)
        return nodes

    def cover_inner(self, outputs: Any, seeds: Any, accumulates: bool, hooks: ExitStack) -> None:
        """For a pass that a node or a hook starts, as a hand-written checkpoint does.

        Its leaves may be inputs, whose gradients go on scaled. Only a parameter is surely none.
        """
        nodes, edges = fp32_sums.reachable(fp32_sums.roots_of(outputs))
        if internals.saved_tensor_hooks() is None:  # within a replay it must do as it first did
            missed_reads.mend(nodes, hooks)
            if accumulates:  # `autograd.grad` takes a sum before the hook that would complete it
                fp32_sums.widen_sums(nodes, edges, self._widen, hooks)
        for node in nodes if accumulates and self._scale is not None else ():
            if self._keeps_scale(node) and isinstance(node.variable, nn.Parameter):
                if seeds is not None:
                    self._unscale(node)
                else:  # a loss of its own need not be made from scaled gradients
                    errors.warn(
                        "A backward pass within run.backward() reaches a parameter of no run, "
                        "whose gradient may keep the loss scale. Give its module to "
                        "halfstep.prepare too, or use bf16."
                    )

    def _keeps_scale(self, node: Any) -> bool:
        """Nobody else would unscale inputs, and tensors that another optimizer steps."""
        if type(node) is not internals.AccumulateGrad or node in self._unscaling:
            return False
        return (leaf := node.variable) not in self._watched and leaf not in self._relays

    def _unscale(self, node: Any) -> None:
        self._unscaling.add(node)
        self._hooks.enter_context(node.register_prehook(partial(_unscaled, self._scale)))


def _unscaled(scale: Any, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(g if g is None else times(g, inverse_of(scale)).to(g.dtype) for g in grads)
