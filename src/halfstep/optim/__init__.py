"""The fused update as ordinary `torch.optim.Optimizer`s."""

from halfstep.optim.optimizers import SGD, AdamW

__all__ = ["SGD", "AdamW"]
