"""Plan a deep model from two shallow copies of it, since a plan's time grows with the layers.

Where layers repeat, the bytes at any one moment of a step are linear in their number. The peak is
not, because it moves from one moment to another, so each moment that can be the peak is extended
by itself.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace

from torch import nn

from halfstep.report import Plan
from halfstep.report.records import Bytes, in_memory

_LONGEST_PERIOD = 8  # layers
# The first layer may need no gradient for its input, and the last four are recomputed in halves.
_FEWEST, _FEWEST_RECOMPUTED = 2, 5


class Stacks:
    """The list of layers that holds most of a model's weights, and any others of its length."""

    def __init__(self, model: nn.Module) -> None:
        found = list(_outermost_lists(model))
        largest = max(found, key=lambda each: sum(w.numel() for w in each.parameters()), default=())
        self.depth = len(largest)
        self._stacks = [each for each in found if len(each) == self.depth]
        self._kinds = [tuple(map(_kind, layers)) for layers in zip(*self._stacks, strict=True)]

    def depths(self, recomputed: bool) -> tuple[int, int] | None:
        """Two that are one repeat apart, and end as the model does. None if they save nothing."""
        kinds, options = self._kinds, []
        for period in range(1, _LONGEST_PERIOD + 1):
            odd = [i for i in range(self.depth - period) if kinds[i] != kinds[i + period]]
            least = max(odd, default=-1) + 1 + (_FEWEST_RECOMPUTED if recomputed else _FEWEST)
            low = least + (self.depth - least) % period
            options.append((low, low + period))
        best = min(options, key=sum)
        return best if sum(best) < self.depth else None

    def extended(self, plan: Callable[[], Plan], depths: tuple[int, int]) -> Plan:
        """What `plan` would give for the whole model, but for its timeline and its placement."""
        plans = []
        for depth in depths:
            with self._cut_to(depth):
                plans.append(plan())
        repeats = (self.depth - depths[1]) // (depths[1] - depths[0])

        def extend(lows: Sequence[int], highs: Sequence[int]) -> list[int]:
            return [high + (high - low) * repeats for low, high in zip(lows, highs, strict=True)]

        kinds = Bytes(*extend(*(astuple(each.bytes) for each in plans)))
        peak = max(extend(*map(_peaks, plans)))
        return replace(plans[1], peak=peak, bytes=kinds, offloaded=None, timeline=())

    @contextmanager
    def _cut_to(self, depth: int) -> Iterator[None]:
        with ExitStack() as cuts:
            for stack in self._stacks:
                cuts.callback(stack.extend, list(stack)[depth:])
                del stack[depth:]
            yield


def _outermost_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _outermost_lists(child)


def _kind(layer: nn.Module) -> Hashable:
    """Its classes, shapes and switches, such as the one for a sliding window."""
    return tuple(
        (
            type(module),
            *((weight.shape, weight.requires_grad) for weight in module.parameters(recurse=False)),
            *(each for each in vars(module).items() if isinstance(each[1], bool | str | None)),
        )
        for module in layer.modules()
    )


def _peaks(plan: Plan) -> list[int]:
    """Of the step, of forward, of each half of backward, and of the update."""
    held = in_memory(plan.bytes, plan.offloaded)
    fixed = held.weights + held.masters + held.moments
    forward, backward, update = (
        [fixed + each.activations + each.gradients for each in plan.timeline if each.phase == phase]
        for phase in ("forward", "backward", "update")
    )
    parts = forward, backward[: len(backward) // 2], backward[len(backward) // 2 :], update
    return [plan.peak, *(min(max(part, default=0), plan.peak) for part in parts)]
