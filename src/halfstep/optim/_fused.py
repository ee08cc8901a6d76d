"""Translate the groups and state of torch's Adam, AdamW and SGD for the kernels.

Exact state keeps torch's keys, so checkpoints move freely between the two.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.kernels import AdamRule, Kernels, Rule, SGDRule, Slot
from halfstep.optim import _compact
from halfstep.optim._stand_ins import weights_of
from halfstep.weights.masters import Masters, laid_out_like

Group = dict[str, Any]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_as_slot: Any = functools.partial(tuple.__new__, Slot)  # a named tuple's own `__new__` is Python


class FusedUpdate:
    """One step of one optimizer. Making it checks the groups and sorts out the weights.

    Attributes:
        left_over: The weights with gradients that the kernels do not serve: sparse, complex,
            fp64, tensor subclasses, or among `aliased`.
    """

    def __init__(self, optimizer: Optimizer, aliased: Container[Tensor]) -> None:
        self._optimizer, self._state = optimizer, optimizer.state
        self._groups: list[tuple[Rule, list[tuple[Tensor, Tensor]]]] = []
        self.left_over: list[Tensor] = []
        for group in optimizer.param_groups:
            served = []
            for weight in dict.fromkeys(group["params"]):  # a tied weight may be listed twice
                grad = weight.grad
                if grad is None:
                    continue
                if _is_plain(weight, grad) and not (aliased and weight in aliased):
                    served.append((weight, grad))
                else:
                    self.left_over.append(weight)
            self._groups.append((_rule(optimizer, group), served))

    def check_left_over(self, masters: Masters) -> None:
        """The optimizer's own code, which steps them, cannot work on compact state."""
        for weight in self.left_over:
            if weight in masters.compact:
                raise _compact.refusal(
                    f"a parameter of shape {list(weight.shape)} has a sparse gradient, is a tensor "
                    "subclass, or shares memory with another"
                )

    def apply(
        self, masters: Masters, kernels: Kernels, multiplier: Tensor, applied: Tensor
    ) -> None:
        # A skipped first step must leave no state behind, which is worth one wait for a device.
        if (applied.is_cpu or self._creates_state()) and not applied:
            return
        launches = [part for group in self._groups for part in self._slots(masters, *group)]
        for rule, slots in launches:
            kernels.update(rule, slots, multiplier, applied)

    def _creates_state(self) -> bool:
        return any(
            not _compact.has_moments(self._state.get(weight, {}), keys)
            for rule, served in self._groups
            if (keys := _moment_keys(rule))
            for weight, _ in served
        )

    def _slots(
        self, masters: Masters, rule: Rule, served: list[tuple[Tensor, Tensor]]
    ) -> Iterator[tuple[Rule, list[Slot]]]:
        keys, is_adam = _moment_keys(rule), isinstance(rule, AdamRule)
        by_novelty: dict[bool, list[Slot]] = defaultdict(list)
        if masters.compact:
            yield from self._compact_slots(masters, rule, served)
            served = [pair for pair in served if pair[0] not in masters.compact]
        for weight, grad in served:
            state = self._state[weight] if keys else {}
            if _compact.ORDER_KEY in state:
                _compact.unpack(state, weight)
            first = bool(keys) and not is_adam and state.get(keys[0]) is None
            layout = weight.shape, weight.stride(), weight.device
            step = _step_count(state, layout[2]) if is_adam else None
            moments = [_moment(state, key, weight, layout) for key in keys]
            extra = None if weight.dtype is torch.float32 else masters.ensure(weight)
            by_novelty[first].append(_as_slot((weight, extra, grad, moments, step, None)))
        yield from _launches(rule, by_novelty)

    def _compact_slots(
        self, masters: Masters, rule: Rule, served: list[tuple[Tensor, Tensor]]
    ) -> Iterator[tuple[Rule, list[Slot]]]:
        keys, is_sgd = _moment_keys(rule), isinstance(rule, SGDRule)
        by_novelty: dict[bool, list[Slot]] = defaultdict(list)
        for weight, grad in served:
            if weight in masters.compact:
                state = self._state[weight]
                first = is_sgd and bool(keys) and not _compact.has_moments(state, keys)
                moments, step = (
                    _compact.packed(state, keys, weight),
                    _step_count(state, weight.device),
                )
                slot = Slot(
                    weight, masters.ensure(weight), grad, moments, step, self._seeds[weight]
                )
                by_novelty[first].append(slot)
        return _launches(rule, by_novelty)

    @functools.cached_property
    def _seeds(self) -> dict[Tensor, int]:
        return {weight: index for index, weight in enumerate(weights_of(self._optimizer))}


def _launches(rule: Rule, by_novelty: dict[bool, list[Slot]]) -> Iterator[tuple[Rule, list[Slot]]]:
    for first, slots in by_novelty.items():
        yield (rule._replace(first=first) if isinstance(rule, SGDRule) else rule), slots


def _is_plain(weight: Tensor, grad: Tensor) -> bool:
    return (
        (type(weight) is nn.Parameter or type(weight.data) is Tensor)
        and type(grad) is Tensor
        and weight.dtype in _DTYPES
        and grad.dtype in _DTYPES
        and grad.layout is torch.strided
        and grad.shape == weight.shape
        and not grad.is_neg()
    )


def _rule(optimizer: Optimizer, group: Group) -> Rule:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    maximize = bool(group.get("maximize"))
    rule: Rule
    if isinstance(optimizer, torch.optim.SGD):
        momentum, dampening = float(group["momentum"]), float(group["dampening"])
        rule = SGDRule(lr, momentum, dampening, decay, bool(group["nesterov"]), maximize, False)
    else:
        beta1, beta2 = map(float, group["betas"])
        decoupled, amsgrad = bool(group["decoupled_weight_decay"]), bool(group["amsgrad"])
        rule = AdamRule(lr, beta1, beta2, float(group["eps"]), decay, decoupled, amsgrad, maximize)
    if not math.isfinite(sum(rule)):
        raise ValueError(
            f"A setting of the optimizer is not finite: {rule}. No weight was changed. Check the "
            "scheduler, and whatever else writes to param_groups."
        )
    return rule


def _moment_keys(rule: Rule) -> tuple[str, ...]:
    if isinstance(rule, AdamRule):
        return _ADAM_MOMENTS if rule.amsgrad else _ADAM_MOMENTS[:2]
    return ("momentum_buffer",) if rule.momentum else ()


def _moment(state: dict[str, Any], key: str, weight: Tensor, layout: tuple[Any, ...]) -> Tensor:
    """The kernels work on raw memory, so nothing about a stored tensor is taken on trust."""
    moment = state.get(key)
    if moment is None:
        moment = state[key] = torch.zeros_like(weight, dtype=torch.float32)
    elif (
        moment.dtype is not torch.float32
        or moment.is_sparse
        or (moment.shape, moment.stride(), moment.device) != layout
    ):
        _compact.check_shape(key, moment, weight)
        moment = state[key] = laid_out_like(weight, moment.to_dense(), torch.float32)
    return moment


def _step_count(state: dict[str, Any], device: torch.device) -> Tensor:
    step = state.get("step", 0)
    if type(step) is not Tensor or step.dtype is not torch.float32 or step.device != device:
        step = state["step"] = torch.tensor(float(step), dtype=torch.float32, device=device)
    return step
