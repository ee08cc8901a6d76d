"""The update rules, whatever masters and moments are stored in.

The arithmetic follows `kernels.reference` operation for operation. Triton's `/` and `sqrt` are
approximate in fp32, hence the `_rn` forms. `given` points to what `settings` returned.
"""

import triton
import triton.language as tl

from halfstep.kernels.interface import AdamRule, Rule


def settings(rule: Rule) -> list[float]:
    """Eight numbers, which the kernels read as fp32. The first is the gradient's sign."""
    sign, decay = -1.0 if rule.maximize else 1.0, rule.weight_decay
    if isinstance(rule, AdamRule):
        shrink, penalty = (1 - rule.lr * decay, 0.0) if rule.decoupled else (1.0, decay)
        return [sign, penalty, shrink, 1 - rule.beta1, rule.beta2, 1 - rule.beta2, rule.eps, 0]
    return [sign, decay, rule.lr, rule.momentum, 1 - rule.dampening, rule.nesterov, rule.first, 0]


@triton.jit
def penalised(
    given: tl.tensor, master: tl.tensor, grad: tl.tensor, multiplier: tl.tensor
) -> tl.tensor:
    grad, penalty = grad * (multiplier * tl.load(given)), tl.load(given + 1)
    return tl.where(penalty != 0, grad + master * penalty, grad)


@triton.jit
def adam_moments(
    given: tl.tensor, grad: tl.tensor, mean: tl.tensor, square: tl.tensor
) -> tuple[tl.tensor, ...]:
    mean = mean + (grad - mean) * tl.load(given + 3)
    return mean, square * tl.load(given + 4) + grad * tl.load(given + 5) * grad


@triton.jit
def adam_master(
    given: tl.tensor,
    step_size: tl.tensor,
    correction: tl.tensor,
    master: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
) -> tl.tensor:
    divisor = tl.sqrt_rn(square) * correction + tl.load(given + 6)
    return master * tl.load(given + 2) - tl.div_rn(mean, divisor) * step_size


@triton.jit
def sgd_momentum(given: tl.tensor, grad: tl.tensor, velocity: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the direction and the new velocity."""
    momentum = tl.load(given + 3)
    later = velocity * momentum + grad * tl.load(given + 4)
    velocity = tl.where(tl.load(given + 6) != 0, grad, later)
    return tl.where(tl.load(given + 5) != 0, grad + velocity * momentum, velocity), velocity


@triton.jit
def sgd_master(given: tl.tensor, master: tl.tensor, direction: tl.tensor) -> tl.tensor:
    return master - direction * tl.load(given + 2)
