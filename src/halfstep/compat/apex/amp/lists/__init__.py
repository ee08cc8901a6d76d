"""The names that O1 casts. Programs may edit the lists before they initialise."""

from halfstep.compat.apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides

__all__ = ["functional_overrides", "tensor_overrides", "torch_overrides"]
