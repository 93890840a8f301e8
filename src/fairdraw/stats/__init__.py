"""Estimates with their standard errors. Nothing here imports torch."""

from fairdraw.stats.arrays import Options
from fairdraw.stats.conformal import (
    Intervals,
    Sets,
    conformal_intervals,
    conformal_sets,
    conformal_threshold,
)
from fairdraw.stats.cross_fitting import cross_fit
from fairdraw.stats.equations import Equation
from fairdraw.stats.estimate import Estimate
from fairdraw.stats.inference import mean, paired, quantile, regression, shares
from fairdraw.stats.kernel_distance import kernel_distance
from fairdraw.stats.results import Corrected

__all__ = [
    "Corrected",
    "Equation",
    "Estimate",
    "Intervals",
    "Options",
    "Sets",
    "conformal_intervals",
    "conformal_sets",
    "conformal_threshold",
    "cross_fit",
    "kernel_distance",
    "mean",
    "paired",
    "quantile",
    "regression",
    "shares",
]
