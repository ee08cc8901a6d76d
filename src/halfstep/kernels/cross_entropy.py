"""`cross_entropy` together with its gradient, in plain torch: the definition of the CPU kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The fp32 loss of each row, and the gradient of their sum in the logits' dtype."""
    logs = logits.log_softmax(1, dtype=torch.float32)
    losses = F.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction="none")
    counted = target != ignore_index
    classes = (target * counted)[:, None]
    shares = counted[:, None] * (logs.new_ones(()) if weight is None else weight[classes])
    return losses, logs.exp_().mul_(shares).scatter_add_(1, classes, -shares).to(logits.dtype)
