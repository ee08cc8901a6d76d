"""The cast policy: which operations run in 16 bits, and where."""

from halfstep.precision.attachment import PolicyAttachment
from halfstep.precision.policy import Policy, resolve_precision

__all__ = ["Policy", "PolicyAttachment", "resolve_precision"]
