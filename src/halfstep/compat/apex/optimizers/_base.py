"""What apex's optimizers share: fp32 moments, each group's step count, and a scaler's verdict."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.containers import tensors_in
from halfstep.devices.late import moved_to
from halfstep.internals import outside_graphs
from halfstep.internals.fsdp import is_dtensor, local
from halfstep.kernels.rules import Rule
from halfstep.kernels.rules.adam import Adam
from halfstep.optim.fused import weights_of
from halfstep.optim.optimizers import Fused
from halfstep.tensors import CASTABLE, laid_out_like
from halfstep.weights import moments
from halfstep.weights.gradient_values import inverse_of

Group = dict[str, Any]
Entry = tuple[Tensor, Tensor, Sequence[Tensor]]  # a weight, its gradient and its moments; all real
# apex refuses these, but a program that prefers apex steps them with torch where that is absent.
_WIDE = (torch.float64, torch.complex64, torch.complex128)
ANY_ADAM = Adam(0, (0, 0), 0, 0, False)  # for the keys of its moments


class Verdict(NamedTuple):
    """What unscales the gradients, and whether to step on them. The host reads neither."""

    multiplier: Tensor
    applied: Tensor

    @classmethod
    def unscaled(cls, device: torch.device) -> "Verdict":
        one = torch.ones((), dtype=torch.float32, device=device)
        return cls(one, one.bool())


class ApexOptimizer(Fused):
    """Their base. A run steps them by their own code, since none sets `rule` itself."""

    rule = Adam
    _layout: Rule = ANY_ADAM  # names the moments
    # Of a weight's size, in fp32. An elementwise rule runs on the kernels, and needs none.
    _tensors_in_update = 0

    def __init__(self, params: ParamsT, defaults: Group, amsgrad: bool, **settings: Any) -> None:
        if amsgrad:
            raise RuntimeError(
                f"{type(self).__name__} has no AMSGrad variant. halfstep.optim.AdamW has one."
            )
        super().__init__(params, defaults)
        vars(self).update(settings, _settings=tuple(settings))

    def __getstate__(self) -> dict[str, Any]:
        names = (*vars(self)["_settings"], "_settings")
        return {**super().__getstate__(), **{name: vars(self)[name] for name in names}}

    @cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        return new_flag(self)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(vars(self)["set_grad_none"] if set_to_none is None else set_to_none)

    @outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads = [weight.grad for weight in weights_of(self) if weight.grad is not None]
        for grad in grads:
            if grad.layout is not torch.strided or grad.dtype not in (*CASTABLE, *_WIDE):
                raise RuntimeError(
                    f"{type(self).__name__} takes dense gradients of 16 bits or more, not "
                    f"{grad.layout} {grad.dtype}. For sparse ones use torch.optim.SparseAdam."
                )
        if any(map(is_dtensor, grads)):
            self._check_shards()
        with torch.no_grad(), disable_casts():
            self._before_step()
            verdict = self._scalers_verdict() if grads else None
            for group in self.param_groups:
                self._count(group, verdict)
            if grads:
                if self._hooks.unclaimed:  # the model may have been loaded after the optimizer
                    self._hooks.claim_masters()
                    self._hooks.unclaimed = {}
                self._update([as_real(grad.resolve_conj()) for grad in grads], verdict)
                self._hooks.states.forget_loads()
        return loss

    def _check_shards(self) -> None:
        """Each rank steps its own part of a DTensor, which only an elementwise rule allows."""
        name, cure = type(self).__name__, "Use torch.optim.AdamW, or halfstep.prepare with it."
        if self._tensors_in_update:
            raise RuntimeError(f"{name} needs whole tensors' norms, so no DTensors. {cure}")
        for weight in (w for w in weights_of(self) if is_dtensor(w.grad)):
            if vars(self).get("master_weights") and weight.dtype is not torch.float32:
                raise RuntimeError(f"{name} keeps no master weights for DTensors. {cure}")
            held = [weight, *tensors_in(self.state.get(weight))]
            if not all(_is_split_like(weight, each) for each in held if each.ndim):
                raise RuntimeError(
                    f"{name} needs a DTensor's shard to be contiguous, and its state to be "
                    f"sharded as it is. {cure}"
                )

    def _before_step(self) -> None:
        """The last chance to refuse."""

    def _scalers_verdict(self) -> Verdict | None:
        """torch's `GradScaler` leaves it on an optimizer that offers to unscale by itself."""
        found, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        if not isinstance(found, Tensor):
            return None
        multiplier = torch.ones_like(found) if scale is None else inverse_of(scale)
        return Verdict(multiplier.reshape(()), found.reshape(()) == 0)

    def _count(self, group: Group, verdict: Verdict | None) -> None:
        done = group.get("step", 0)
        if verdict is None:
            group["step"] = int(done) + 1
        else:
            group["step"] = number_on(verdict.applied.device, done, torch.int32) + verdict.applied

    def _update(self, grads: list[Tensor], verdict: Verdict | None) -> None:
        raise NotImplementedError

    def _entries(self, group: Mapping[str, Any]) -> Iterator[Entry]:
        """Each weight that has a gradient, with that gradient and its moments."""
        for weight in dict.fromkeys(group["params"]):
            if (grad := weight.grad) is None:
                continue
            held = moments_of(self.state[weight], self._layout, weight)
            if is_dtensor(grad):  # it may be a partial sum
                grad = grad.redistribute(weight.device_mesh, weight.placements).to_local()
                grad = grad.wait() if hasattr(grad, "wait") else grad
                weight, held = local(weight), [local(moment) for moment in held]
            yield entry_of(weight, grad, held)


def new_flag(optimizer: torch.optim.Optimizer) -> Tensor:
    """The flag that subclasses pass to `amp_C`'s functions."""
    device = next((weight.device for weight in weights_of(optimizer)), None)
    return torch.zeros(1, dtype=torch.int32, device=device)


def moments_of(state: dict[str, Any], rule: Rule, weight: Tensor) -> list[Tensor]:
    """In fp32, or in the weight's dtype if that is wider, and laid out like the weight."""
    if weight.dtype not in _WIDE:
        return moments.exact(state, rule, weight)
    for key, _ in rule.kept():
        if (held := state.get(key)) is None:
            state[key] = torch.zeros_like(weight)
        elif held.shape != weight.shape:
            raise ValueError(
                f"The optimizer's {key!r} has shape {list(held.shape)}, but its parameter has "
                f"{list(weight.shape)}. Load the state of this model."
            )
        elif _form(held) != _form(weight):
            state[key] = laid_out_like(weight, held, weight.dtype)
    return [state[key] for key, _ in rule.kept()]


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.stride()


def entry_of(weight: Tensor, grad: Tensor, held: Sequence[Tensor]) -> Entry:
    return as_real(weight), as_real(grad.resolve_conj()), [as_real(moment) for moment in held]


def as_real(tensor: Tensor) -> Tensor:
    """As in torch's optimizers, a complex number is two weights."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_split_like(weight: Any, other: Any) -> bool:
    alike = is_dtensor(other) and other.placements == weight.placements
    return alike and local(other).is_contiguous() and local(other).shape == local(weight).shape


def number_on(device: torch.device, value: float | Tensor, dtype: torch.dtype) -> Tensor:
    """A new tensor without dimensions. Unlike `torch.tensor`, this does not wait for the device."""
    if isinstance(value, Tensor):
        return moved_to(device, value).reshape(()).to(dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=device)
