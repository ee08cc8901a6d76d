"""Work on torch's distributed engines, and keep the ranks in agreement."""

from halfstep.ranks.agreement import Ranks

__all__ = ["Ranks"]
