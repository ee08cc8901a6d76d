"""Plain records of a run, and the text and HTML in which findings are shown."""

from halfstep.report.plans import Plan
from halfstep.report.records import Report

__all__ = ["Plan", "Report"]
