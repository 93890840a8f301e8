"""A value with its uncertainty."""

from dataclasses import dataclass
from statistics import NormalDist


@dataclass(frozen=True)
class Estimate:
    """A value, its standard error and a confidence interval."""

    estimate: float
    se: float
    lower: float
    upper: float

    @classmethod
    def normal(cls, estimate: float, se: float, level: float = 0.95) -> "Estimate":
        """With the interval of a normally distributed estimator."""
        margin = NormalDist().inv_cdf((1 + level) / 2) * se
        return cls(estimate, se, estimate - margin, estimate + margin)
