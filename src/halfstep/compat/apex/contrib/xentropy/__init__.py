"""apex's cross-entropy with label smoothing."""

from halfstep.compat.apex.contrib.xentropy.softmax_xentropy import SoftmaxCrossEntropyLoss

__all__ = ["SoftmaxCrossEntropyLoss"]
