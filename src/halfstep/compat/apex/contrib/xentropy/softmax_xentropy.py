"""apex's cross-entropy, on the core's chunked loss, which saves no fp32 copy of the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import internals
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.ops import deferred
from halfstep.precision.loss_rules import LEAST_LOGITS

__all__ = ["SoftmaxCrossEntropyLoss"]


class SoftmaxCrossEntropyLoss:
    """Called as an autograd function is."""

    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        """The loss of each row in at least fp32, and 0 where the label is `padding_idx`."""
        if logits.ndim != 2 or labels.shape != logits.shape[:1] or labels.dtype is not torch.long:
            raise RuntimeError(
                "SoftmaxCrossEntropyLoss takes logits of shape [rows, classes] and an int64 label "
                f"for each row, not {list(logits.shape)} and {labels.dtype} {list(labels.shape)}. "
                "Flatten the leading dimensions of both."
            )
        dtype = torch.promote_types(logits.dtype, torch.float32)
        options = {"ignore_index": padding_idx, "label_smoothing": smoothing}
        with disable_casts():
            if _is_worth_chunks(logits):
                return deferred.cross_entropy(logits, labels, None, "none", dtype, **options)  # type: ignore[arg-type]
            return F.cross_entropy(logits.to(dtype), labels, reduction="none", **options)  # type: ignore[arg-type]


def _is_worth_chunks(logits: Tensor) -> bool:
    is_large = logits.numel() >= LEAST_LOGITS and logits.dtype is not torch.float64
    return is_large and not internals.needs_stock_operations() and internals.has_own_memory(logits)
