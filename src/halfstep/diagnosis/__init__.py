"""Compare a step in two precisions, name what goes wrong, and find a policy that cures it."""

from halfstep.diagnosis.api import diagnose
from halfstep.diagnosis.records import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
