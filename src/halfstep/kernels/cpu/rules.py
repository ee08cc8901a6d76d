"""The update rules for one element, whatever its master and moments are stored in.

The arithmetic follows `kernels.reference` operation for operation, with no fused multiply-add.
`given` points to the gradients' multiplier, followed by the fields of the rule.
"""

import math
from typing import Any

from numpy import float32, float64

from halfstep.kernels.cpu.formats import inlined


@inlined
def adam_settings(given: Any, count: Any) -> Any:
    lr, beta1, beta2, decay, decoupled = given[1], given[2], given[3], given[5], given[6] != 0
    step = float64(count)
    for_moments = (
        float32(given[0]),
        float32(1 - lr * decay if decoupled else 1),
        float32(0 if decoupled else decay),
        float32(1 - beta1),
        float32(beta2),
        float32(1 - beta2),
    )
    correction = float32(1 / math.sqrt(1 - beta2**step))
    return for_moments, (correction, float32(given[4]), float32(lr / (1 - beta1**step)))


@inlined
def adam_moments(settings: Any, master: Any, grad: Any, mean: Any, square: Any) -> Any:
    """Returns the decayed master and the new moments."""
    multiplier, shrink, penalty, take1, keep2, take2 = settings[0]
    master, grad = master * shrink, grad * multiplier
    grad = grad + master * penalty if penalty != 0 else grad
    return master, mean + (grad - mean) * take1, square * keep2 + grad * take2 * grad


@inlined
def adam_master(settings: Any, master: Any, mean: Any, square: Any) -> Any:
    correction, eps, step_size = settings[1]
    return master - mean / (float32(math.sqrt(square)) * correction + eps) * step_size


@inlined
def sgd_settings(given: Any) -> Any:
    multiplier, lr, momentum = float32(given[0]), float32(given[1]), float32(given[2])
    take, decay = float32(1 - given[3]), float32(given[4])
    return multiplier, lr, momentum, take, decay, given[5] != 0, given[7] != 0


@inlined
def sgd_step(settings: Any, with_momentum: bool, master: Any, grad: Any, velocity: Any) -> Any:
    """Returns the new master and velocity."""
    multiplier, lr, momentum, take, decay, nesterov, first = settings
    grad = grad * multiplier
    grad = grad + master * decay if decay != 0 else grad
    if with_momentum:
        later = velocity * momentum + grad * take
        velocity = grad if first else later
        grad = grad + velocity * momentum if nesterov else velocity
    return master - grad * lr, velocity
