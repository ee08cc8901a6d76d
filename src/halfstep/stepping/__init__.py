"""The engine that sets a run up and steps it, and the state of the step under way."""

from halfstep.stepping.engine import Engine
from halfstep.stepping.models import Options
from halfstep.stepping.result import Step
from halfstep.stepping.update import take_step

__all__ = ["Engine", "Options", "Step", "take_step"]
