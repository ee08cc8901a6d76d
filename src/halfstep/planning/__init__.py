"""Predict the memory of a step, by running halfstep itself on tensors that have no values."""

from halfstep.planning.api import plan, plan_stock
from halfstep.planning.batches import largest_batch

__all__ = ["largest_batch", "plan", "plan_stock"]
