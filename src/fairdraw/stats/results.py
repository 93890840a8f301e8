"""A prediction-powered estimate, with its tests and its differences from others."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairdraw.errors import UserError, require_choice
from fairdraw.stats.design import Floats
from fairdraw.stats.estimate import Estimate

ALTERNATIVES = ("two-sided", "greater", "less")
# p-values are resolved down to this normal quantile's tail, about 1e-88.
_LARGEST_Z = 20
# Part of each margin allows for errors that the labels missed, which would not cancel.
_SHARED_TRUST = 0.9

Bounds = Callable[[float], tuple[float, float]]
Influence = tuple[NDArray[Any], Floats]


def as_level(level: float) -> float:
    """A confidence level, which may be given in percent."""
    share = level / 100 if level >= 50 else level
    if not 0.5 <= share < 1:
        raise UserError(f"--level is a confidence from 0.5 to below 1, such as 0.95, not {level}.")
    return share


def z_of(level: float) -> float:
    return NormalDist().inv_cdf((1 + as_level(level)) / 2)


@dataclass(frozen=True)
class Corrected(Estimate):
    """An estimate from predictions, corrected by labels. An unbounded end is infinite.

    Attributes:
        name: What is estimated, such as which class is counted.
        lam: The weight λ that the predictions got.
        notices: Doubts about the data, which are logged too.
    """

    name: str
    level: float
    labelled: int
    unlabelled: int
    lam: float | None
    notices: tuple[str, ...]
    bounds: Bounds = field(repr=False, compare=False)
    influence: Influence | None = field(repr=False, compare=False)

    def interval(self, level: float) -> tuple[float, float]:
        return self.bounds(z_of(level))

    def p_value(self, null: float = 0, alternative: str = "two-sided") -> float:
        """One less the level at which the interval just reaches `null`, so the two always agree.

        With "greater", a small value says that the target is above `null`.
        """
        require_choice("--alternative", alternative, ALTERNATIVES)
        if not math.isfinite(null):
            raise UserError(f"--null must be a finite number, not {null}.")
        inside, outside = float(_LARGEST_Z), 0.0
        for _ in range(32):
            lower, upper = self.bounds(z := (inside + outside) / 2)
            inside, outside = (z, outside) if lower <= null <= upper else (inside, z)
        tail = math.erfc(outside / math.sqrt(2)) / 2
        if alternative == "two-sided":
            return 2 * tail
        return tail if (self.estimate > null) == (alternative == "greater") else 1 - tail

    def minus(self, other: "Corrected") -> "Corrected":
        """The difference from an estimate on other rows, which may be in the same clusters.

        The interval combines the two intervals' own margins (Zou and Donner's MOVER).
        """
        estimate, correlation = self.estimate - other.estimate, _correlation(self, other)

        def combine(first: float, second: float) -> float:
            if math.isinf(first + second):
                return math.inf
            return math.sqrt(max(0, first**2 + second**2 - 2 * correlation * first * second))

        def bounds(z: float) -> tuple[float, float]:
            (low, high), (other_low, other_high) = self.bounds(z), other.bounds(z)
            below = combine(self.estimate - low, other_high - other.estimate)
            above = combine(high - self.estimate, other.estimate - other_low)
            return estimate - below, estimate + above

        return Corrected(
            estimate,
            combine(self.se, other.se),
            *bounds(z_of(self.level)),
            name=self.name,
            level=self.level,
            labelled=self.labelled + other.labelled,
            unlabelled=self.unlabelled + other.unlabelled,
            lam=None,
            notices=(),
            bounds=bounds,
            influence=None,
        )


def _correlation(first: Corrected, second: Corrected) -> float:
    if first.influence is None or second.influence is None:
        return 0
    (names, ours), (other_names, theirs) = first.influence, second.influence
    _, here, there = np.intersect1d(names, other_names, return_indices=True)
    scale = np.linalg.norm(ours) * np.linalg.norm(theirs)
    return float(_SHARED_TRUST * (ours[here] @ theirs[there]) / scale) if scale else 0
