"""Predict the memory of a step, by running halfstep itself on tensors that have no values."""

from halfstep.planning.api import plan, plan_stock

__all__ = ["plan", "plan_stock"]
