"""`prepare` and `Run`: the public face of the engine."""

from halfstep.run.api import Run, prepare

__all__ = ["Run", "prepare"]
