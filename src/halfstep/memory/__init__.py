"""Activation memory: record a region's operations, and replay them in backward."""

from halfstep.memory.regions import recompute

__all__ = ["recompute"]
