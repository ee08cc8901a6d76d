"""Train a PyTorch model in less memory and time without changing what it learns."""

from halfstep import compat, optim
from halfstep.diagnosis import Diagnosis, diagnose
from halfstep.memory import recompute
from halfstep.planning import plan
from halfstep.precision import Policy
from halfstep.report import Plan, Report
from halfstep.run import Run, prepare
from halfstep.scaling import LossScaler
from halfstep.stepping import Step

__all__ = [
    "Diagnosis",
    "LossScaler",
    "Plan",
    "Policy",
    "Report",
    "Run",
    "Step",
    "compat",
    "diagnose",
    "optim",
    "plan",
    "prepare",
    "recompute",
]
__version__ = "0.1.0"
