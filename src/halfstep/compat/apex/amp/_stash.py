"""What amp keeps for one optimizer: apex's `_amp_stash`.

The core hides its masters behind the model's parameters. apex's programs expect the opposite:
fp32 leaves that sit in `param_groups`, and that they clip, save and overwrite.
"""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.containers import map_nested
from halfstep.internals.optim import wrapped_by
from halfstep.kernels.formats import read_master, round_to
from halfstep.optim.fused import weights_of
from halfstep.tensors import at_least_fp32

_SAMPLE = 4096  # elements that a spot check reads
_with_masters: "weakref.WeakSet[Stash]" = weakref.WeakSet()


class _LeftGradient(NamedTuple):
    """The fp16 gradient that a pass left. Clearing it must clear the sum on the master."""

    grad: "weakref.ref[Tensor]"
    version: int
    squares: Tensor | None


def follow_load(module: nn.Module, incompatible_keys: object) -> None:
    """A `load_state_dict` hook, which restarts the masters of the weights that were loaded."""
    for stash in _with_masters:
        for weight in module.parameters(recurse=False):
            stash.follow_edit(weight, restart=True)


class Stash:
    """An optimizer's master weights, their summed gradients, and the flags that programs read."""

    def __init__(self, optimizer: Any, with_masters: bool) -> None:
        self.optimizer, self.with_masters = optimizer, with_masters
        self.lazy_init_called = False
        self.already_patched = False  # the next step is skipped
        self.overflow: tuple[int, Any] | None = None  # the loss id and scaler that it is due to
        self.params_have_scaled_gradients = False
        self.gradient_scale = 1.0  # what they carry
        self.masters: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}
        self._displaced: dict[Tensor, Tensor] = {}  # masters as they were before this step's edits
        self._left_gradients: dict[Tensor, _LeftGradient] = {}
        self._hidden_sums: dict[Tensor, Tensor | None] = {}
        self._zero_filled: dict[Tensor, weakref.ref[Tensor]] = {}
        self.spot_check: _SpotCheck | None = None
        self._steps = 0
        if with_masters:
            _with_masters.add(self)

    def weights(self) -> list[Tensor]:
        """The model's side of what the optimizer steps."""
        sources = {master: weight for weight, master in self.masters.items()}
        return [sources.get(tensor, tensor) for tensor in weights_of(self.optimizer)]

    def set_up(self) -> None:
        """Read the groups again, since weights can be added or unfrozen at any time."""
        for tensor in weights_of(self.optimizer):
            stepped = tensor.requires_grad or not self.with_masters
            if stepped and tensor.dtype not in (torch.float16, torch.float32):
                raise TypeError(
                    f"amp steps only fp16 and fp32 parameters, but one is {tensor.dtype}. Convert "
                    "it, or use halfstep.prepare, which takes any dtype."
                )
        if self.with_masters:
            self._make_masters()
        else:
            weights = self.weights()
            self.all_fp16_params = [w for w in weights if w.dtype is torch.float16]
            self.all_fp32_params = [w for w in weights if w.dtype is torch.float32]
        self.lazy_init_called = True

    def _make_masters(self) -> None:
        groups = [g["params"] for g in self.optimizer.param_groups]
        states = [each.state for each in (self.optimizer, *wrapped_by(self.optimizer))]
        drops_gradients = not (self.lazy_init_called or self.params_have_scaled_gradients)
        for group in groups:
            for index, weight in enumerate(group):
                if weight.dtype is torch.float16 and weight.requires_grad:
                    if weight not in self.masters:
                        self.masters[weight] = weight.detach().float().requires_grad_()
                        self._versions[weight] = internals.version(weight)
                    group[index] = master = self.masters[weight]
                    for state in states:
                        if weight in state:
                            state[master] = map_nested(at_least_fp32, state.pop(weight))
                elif drops_gradients:
                    weight.grad = None
        sources = {master: weight for weight, master in self.masters.items()}
        self.fp32_from_fp16_groups = [[t for t in group if t in sources] for group in groups]
        self.fp16_groups = [[sources[t] for t in group] for group in self.fp32_from_fp16_groups]
        self.fp32_from_fp32_groups = [
            [t for t in group if t.requires_grad and t not in sources] for group in groups
        ]
        self.all_fp16_params, self.all_fp32_from_fp16_params, self.all_fp32_from_fp32_params = (
            [tensor for group in nested for tensor in group]
            for nested in (self.fp16_groups, self.fp32_from_fp16_groups, self.fp32_from_fp32_groups)
        )

    def catch_up(self, thorough: bool = False) -> None:
        """Set up, and carry to the masters what the program did to the model's side.

        `thorough` also finds gradients zeroed through `.data`, at the price of reading them.
        """
        self.set_up()
        for weight in self.masters:
            self.follow_edit(weight)
        for weight, left in list(self._left_gradients.items()):
            grad = weight.grad
            if grad is not None:
                touched = grad is not left.grad() or internals.version(grad) != left.version
                had_values = thorough and left.squares is not None and left.squares != 0
                if not (touched or had_values) or grad.any():
                    continue
            self.set_sum(weight, None)

    def follow_edit(self, weight: Tensor, restart: bool = False) -> None:
        """Carry an in-place edit of a weight to its master. `restart` drops the low bits."""
        if weight in self.masters and internals.version(weight) != self._versions[weight]:
            master = self.masters[weight].detach()
            if restart:
                self._displaced.pop(weight, None)
                master.copy_(weight.detach())
            else:
                self._merge_edit(weight, master)
            self._versions[weight] = internals.version(weight)
            if self.spot_check is not None and self.spot_check.weight is weight:
                self.spot_check = _SpotCheck(weight, master)

    def _merge_edit(self, weight: Tensor, master: Tensor) -> None:
        """An edit may be taken back before the step, and the master's low bits must then return."""
        edited = round_to(weight.dtype, master) != weight.detach()
        if edited.any():
            if weight not in self._displaced:
                self._displaced[weight] = master.clone()
            earlier = read_master(weight.detach(), self._displaced[weight])
            master.copy_(torch.where(edited, earlier, master))

    def masters_to_model(self) -> None:
        """Round each master into its weight."""
        self._displaced.clear()
        for weight, master in self.masters.items():
            weight.detach().copy_(master.detach())
            self._versions[weight] = internals.version(weight)
        if self.masters:
            self.spot_check = _SpotCheck(
                *list(self.masters.items())[self._steps % len(self.masters)]
            )

    def sum_of(self, weight: Tensor) -> Tensor | None:
        """The true gradient so far of a weight that has a master."""
        return self._hidden_sums.get(weight, self.masters[weight].grad)

    def set_sum(self, weight: Tensor, total: Tensor | None) -> None:
        self._left_gradients.pop(weight, None)
        self._hidden_sums.pop(weight, None)
        if total is None or getattr(self.optimizer, "materialize_master_grads", True):
            self.masters[weight].grad = total
        else:
            self._hidden_sums[weight] = total

    def note_gradient(self, weight: Tensor, squares: Tensor | None = None) -> None:
        """Remember the weight's `.grad`, so that `catch_up` can tell when it has been cleared."""
        if weight.grad is not None and self.sum_of(weight) is not None:
            grad = weight.grad
            self._left_gradients[weight] = _LeftGradient(
                weakref.ref(grad), internals.version(grad), squares
            )

    def clear_sums(self) -> None:
        for weight in self.masters:
            self.set_sum(weight, None)

    def zero_grad(self, set_to_none: bool) -> None:
        self.set_up()
        self.clear_sums()
        self.params_have_scaled_gradients = False
        for weight in self.weights():
            if set_to_none or weight.grad is None:
                weight.grad = None
            else:
                weight.grad = weight.grad.detach().zero_()
                if weight not in self.masters:
                    self._zero_filled[weight] = weakref.ref(weight.grad)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around the optimizer's own step on the masters."""
        self.catch_up()
        if self.spot_check is not None:
            self.spot_check.around_step()
        for weight, total in self._hidden_sums.items():
            self.masters[weight].grad = total
        # Momentum and decay must not move a weight whose gradient only `zero_grad` made.
        unreached = {
            weight: grad
            for weight, filled in self._zero_filled.items()
            if (grad := weight.grad) is not None and grad is filled() and not grad.any()
        }
        try:
            for weight in unreached:
                weight.grad = None
            yield
        finally:
            for weight, grad in unreached.items():
                weight.grad = grad
        if self.spot_check is not None:
            self.spot_check.around_step()
        self._steps += 1
        self.masters_to_model()
        self.clear_sums()


class _SpotCheck:
    """Warns of edits that leave a weight and its master apart. Made when the two agree.

    An edit through `.data` shows only in the values, and reading them all would slow every step.
    So each step samples one weight: what wrappers and constraints do, they do everywhere.
    """

    def __init__(self, weight: Tensor, master: Tensor) -> None:
        self.weight, self.master = weight, master
        self._seen = _sample(weight)

    def before_backward(self) -> None:
        """Warn if the master has changed since the step, and the weight has not."""
        edited = not torch.equal(_sample(self.master), self._seen)
        if edited and torch.equal(_sample(self.weight), self._seen):
            warnings.warn(
                "The master weights in param_groups were edited after step(), so the model ran "
                "with the old values. Give amp the outermost optimizer, such as the Lookahead, or "
                "call optimizer._master_params_to_model_params() after the edit.",
                stacklevel=1,
            )

    def around_step(self) -> None:
        """Before and after the optimizer's own step, which should move only the master."""
        seen, self._seen = self._seen, _sample(self.weight)
        if not (torch.equal(self._seen, seen) or torch.equal(self._seen, _sample(self.master))):
            warnings.warn(
                "The model's fp16 weights were edited through .data or inside step(), which their "
                "masters miss, so this step undoes the edit. Between steps, edit the parameter "
                "itself under torch.no_grad(); inside step(), edit what param_groups holds.",
                stacklevel=1,
            )


def _sample(tensor: Tensor) -> Tensor:
    """Rounded to fp16, and on the CPU, since the model may move."""
    count = tensor.numel()
    stride = count // _SAMPLE | 1  # odd, so that it does not keep to a few columns
    places = torch.arange(0, count, stride, device=tensor.device)
    return tensor.detach().take(places).half().nan_to_num().to("cpu")
