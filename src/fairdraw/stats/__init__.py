"""Estimates with their standard errors. Nothing here imports torch."""

from fairdraw.stats.estimate import Estimate
from fairdraw.stats.kernel_distance import kernel_distance

__all__ = ["Estimate", "kernel_distance"]
