"""The fused update as ordinary `torch.optim.Optimizer`s."""

from halfstep.optim._optimizers import SGD, AdamW

__all__ = ["SGD", "AdamW"]
