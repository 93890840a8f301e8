"""Four experiments that check a method against its theory, each written up as one page."""

from fairdraw.labs.report import Finding
from fairdraw.labs.running import LABS, LabResult, lab

__all__ = ["LABS", "Finding", "LabResult", "lab"]
