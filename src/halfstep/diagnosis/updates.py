"""Whether an optimizer's step is large enough to change the weights at all."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.diagnosis.trials import Trial
from halfstep.optim.optimizers import Fused
from halfstep.tensors import HALF
from halfstep.weights.attachment import states_of

_MOST_STILL = 0.5


class Stall(NamedTuple):
    module: nn.Module  # with the most elements that stand still
    rate: float
    share: float  # of the group's elements that have a gradient
    dtype: torch.dtype  # in which updates are added


def stalls(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer], reference: Trial
) -> Iterator[Stall]:
    """One for each parameter group of which most cannot move."""
    owners: dict[Tensor, nn.Module] = {
        weight: module
        for model in models
        for module in model.modules()
        for weight in module.parameters(recurse=False)
    }
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            counts = []
            for weight in group["params"]:
                value, grad = reference.weights.get(weight, (None, None))
                if (
                    value is None
                    or grad is None
                    or value.numel != grad.numel
                    or group.get("lr") is None
                ):
                    continue
                mastered = isinstance(optimizer, Fused) or states_of(owners[weight]) is not None
                dtype = torch.float32 if mastered and weight.dtype in HALF else weight.dtype
                before = torch.from_numpy(value.sample).to(dtype)
                step = torch.from_numpy(_step(optimizer, group, grad.sample))
                still = ((before.double() - step).to(dtype) == before).numpy()
                pushed, each = grad.sample != 0, value.numel / len(value.sample)
                counts.append((each * (still & pushed).sum(), each * pushed.sum(), weight, dtype))
            stuck, total = sum(entry[0] for entry in counts), sum(entry[1] for entry in counts)
            if stuck > _MOST_STILL * total:
                _, _, worst, dtype = max(counts, key=lambda entry: entry[0])
                yield Stall(owners[worst], float(group["lr"]), float(stuck / total), dtype)


def _step(optimizer: Optimizer, group: dict[str, Any], grad: np.ndarray) -> np.ndarray:
    """What a steady gradient would subtract. All but SGD are taken to normalise it, like Adam."""
    rate, grad = float(group["lr"]), grad.astype(np.float64)
    if isinstance(optimizer, torch.optim.SGD):
        return rate * grad * (1 - group["dampening"]) / max(1 - group["momentum"], 1e-3)
    epsilon = group.get("eps")
    return rate * grad / (np.abs(grad) + (epsilon if isinstance(epsilon, float) else 0) + 1e-300)
