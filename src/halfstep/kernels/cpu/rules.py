"""The update rules for a vector of elements, whatever its masters and moments are stored in.

The arithmetic follows `kernels.reference` operation for operation, with no fused multiply-add.
`given` holds the gradients' multiplier, followed by the fields of the rule.
"""

from halfstep.kernels.cpu.emitting import Array
from halfstep.kernels.cpu.values import F32, F64, Value, power, sqrt, where


class Adam:
    def __init__(self, given: Array, count: Value) -> None:
        multiplier, lr, beta1, beta2, eps, decay, decoupled = (given[i] for i in range(7))
        step = count.to(F64)
        self._multiplier, self._eps = multiplier.to(F32), eps.to(F32)
        self._shrink = where(decoupled != 0, 1 - lr * decay, 1).to(F32)
        self._penalty = where(decoupled != 0, 0, decay).to(F32)
        self._take1, self._keep2 = (1 - beta1).to(F32), beta2.to(F32)
        self._take2 = (1 - beta2).to(F32)
        self._correction = (1 / sqrt(1 - power(beta2, step))).to(F32)
        self._step_size = (lr / (1 - power(beta1, step))).to(F32)

    def moments(self, master: Value, grad: Value, mean: Value, square: Value) -> list[Value]:
        grad = grad * self._multiplier
        grad = where(self._penalty != 0, grad + master * self._penalty, grad)
        mean = mean + (grad - mean) * self._take1
        return [mean, square * self._keep2 + grad * self._take2 * grad]

    def master(self, master: Value, mean: Value, root: Value) -> Value:
        """`root` is that of the second moment."""
        direction = mean / (root * self._correction + self._eps)
        return master * self._shrink - direction * self._step_size


class SGD:
    def __init__(self, given: Array) -> None:
        self._multiplier, self._lr, self._momentum = (given[i].to(F32) for i in range(3))
        self._take, self._decay = (1 - given[3]).to(F32), given[4].to(F32)
        self._nesterov, self._first = given[5] != 0, given[7] != 0

    def step(self, master: Value, grad: Value, velocities: Array | None, i: Value) -> Value:
        """Returns the new master, and writes the velocity in place."""
        grad = grad * self._multiplier
        grad = where(self._decay != 0, grad + master * self._decay, grad)
        if velocities is not None:
            later = velocities[i, grad.lanes] * self._momentum + grad * self._take
            velocities[i] = velocity = where(self._first, grad, later)
            grad = where(self._nesterov, grad + velocity * self._momentum, velocity)
        return master - grad * self._lr
