"""`prepare` and `Run`, which wire the parts together."""

from halfstep.run.preparing import prepare
from halfstep.run.running import Run

__all__ = ["Run", "prepare"]
