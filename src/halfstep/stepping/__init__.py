"""One step of a run, as a chain of stages."""

from halfstep.stepping.result import Step
from halfstep.stepping.stages import Stepper

__all__ = ["Step", "Stepper"]
