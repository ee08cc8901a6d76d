"""Logits that are computed a tile at a time, wherever they are used.

`head.project` returns a `Deferred` tensor, which holds an `Expression` in place of values. Autograd
treats it as any other tensor. `recording` turns the operations on it, forward and backward, into
longer expressions, and `reductions` and `losses` evaluate those by rows. The gradient that a
reduction returns is deferred too, until it reaches the head.
"""

from halfstep.ops.deferred.head import Arithmetic, project
from halfstep.ops.deferred.losses import cross_entropy
from halfstep.ops.deferred.tensor import Deferred, expression_of

__all__ = ["Arithmetic", "Deferred", "cross_entropy", "expression_of", "project"]
