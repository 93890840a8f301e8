"""Tuning λ, and the interval of an estimate that is linear in its errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairdraw.stats.design import Codes, Design, Errors, Floats, Part

USUAL_Z = 1.959964
# The predictions may vary so many times more among all rows than among the labelled ones before λ
# is shrunk: a few wild ones would otherwise drag the estimate anywhere.
_MOST_EXTRAPOLATION = 25


@dataclass(frozen=True)
class Method:
    """`lam` is None for the tuned weight. `normal` asks for the textbook's interval."""

    lam: float | None = None
    normal: bool = False


class Fit(NamedTuple):
    """Estimates of several targets.

    Attributes:
        bounds: Their intervals, at the level whose normal quantile is given.
        influence: If rows are clustered, the clusters' numbers and their errors.
    """

    estimate: Floats
    se: Floats
    lam: Floats
    bounds: Callable[[float], tuple[Floats, Floats]]
    influence: tuple[Codes, Floats] | None


def dot(left: Floats, right: Floats) -> Floats:
    return np.einsum("ij,ij->j", left, right)


def divide(top: Floats, bottom: Floats, least: Floats | float = 0) -> Floats:
    """0 where `bottom` is not above `least`."""
    shape = np.broadcast_shapes(np.shape(top), np.shape(bottom))
    return np.divide(top, bottom, out=np.zeros(shape), where=bottom > least)


def student(z: float, freedom: Floats) -> Floats:
    """The quantile of t with the same tail as `z`."""
    from scipy import special

    return -special.stdtrit(freedom, special.ndtr(-z))


def influence(design: Design, errors: Errors, lam: Floats) -> tuple[Codes, Floats] | None:
    if design.unit_names is None:
        return None
    values = errors.reference.at(lam)
    values[: design.units] += errors.labelled.at(lam)
    return design.unit_names, values


def rest_variance(design: Design, errors: Errors, lam: Floats) -> Floats:
    """What the units without labels add."""
    fixed, moving = (each[design.units :] for each in errors.reference)
    variance = lam**2 * dot(moving, moving)
    if design.strata > 1:
        variance += dot(fixed, fixed) + 2 * lam * dot(fixed, moving)
    count = design.rows.unlabelled if design.unit_names is None else len(moving)
    return variance * count / max(count - 1, 1)


class Tuning:
    """The λ of least variance, by a regression over the labelled units' errors.

    With `shared`, all targets get one λ, for the least sum of variances, kept within [0, 1] so that
    an estimating equation keeps its shape.
    """

    def __init__(self, design: Design, errors: Errors, predictions: Floats, shared: bool) -> None:
        self._errors, self._shared = errors, shared
        fixed, moving = errors.labelled
        self._cross, self._spread = self._pool(dot(fixed, moving)), self._pool(dot(moving, moving))
        known = predictions[: design.rows.labelled] - errors.prediction_mean
        every = predictions - errors.prediction_mean
        near = self._pool(design.on_labelled @ np.square(known))
        far = self._pool(design.on_reference @ np.square(every, out=every))
        # Rounding leaves a constant predictor a trace of spread.
        varies = near > 1e-24 * self._pool(errors.prediction_mean**2)
        usable = varies & (design.rows.unlabelled > 0) & (design.units > design.strata + 1)
        self._trust = np.minimum(1, divide(_MOST_EXTRAPOLATION * near, far)) * usable
        self.lam = self._slope(self._cross, self._spread)

    def _pool(self, values: Floats) -> Floats:
        return values.sum(-1, keepdims=True) if self._shared else values

    def _slope(self, cross: Floats, spread: Floats) -> Floats:
        slope = self._trust * divide(-cross, spread, 1e-9 * self._spread)
        return slope.clip(0, 1) if self._shared else slope

    def without_each(self, removed: Part) -> Floats:
        """Units × targets: λ had that unit been left out, which takes `removed` off the means."""
        moving = self._errors.labelled.moving
        return self._slope(
            self._cross - self._pool(moving * removed.fixed),
            self._spread - self._pool(moving * removed.moving),
        )


def _scaled(design: Design, errors: Errors, factors: Floats) -> Part:
    return Part(*(design.by_unit(each * factors[:, None]) for each in errors.by_row))


def normal_fit(design: Design, errors: Errors, estimate: Floats, lam: Floats) -> Fit:
    units = _scaled(design, errors, (1 - design.leverage) ** -0.5).at(lam)
    units += Part(*(each[: design.units] for each in errors.reference)).at(lam)
    se = np.sqrt(dot(units, units) + rest_variance(design, errors, lam))

    def bounds(z: float) -> tuple[Floats, Floats]:
        return estimate - z * se, estimate + z * se

    return Fit(estimate, se, lam, bounds, influence(design, errors, lam))


def jackknife_fit(
    design: Design,
    errors: Errors,
    estimate: Floats,
    lam: Floats,
    tuning: Tuning | None,
    unseen_error: Floats,
    leverage: Floats | float = 0,
) -> Fit:
    """Leave out each labelled unit in turn, λ's tuning included, and use t.

    Args:
        unseen_error: The squared effect of one error of a size that the labels may well have
            missed. A few are allowed for, so that agreement by luck does not give a width of 0.
        leverage: How far each labelled row pulls a fitted equation to itself.
    """
    count = design.units
    removed = _scaled(design, errors, 1 / (1 - design.leverage) / (1 - leverage))
    own = Part(*(each[:count] for each in errors.reference))
    units = removed.at(lam) + own.at(lam)
    if tuning:
        moved = tuning.without_each(removed) - tuning.lam
        units -= moved * (errors.gap - removed.moving - own.moving)
    squares = units**2 * (count - 1) / count
    variance = (labelled := squares.sum(0)) + rest_variance(design, errors, lam)

    # Satterthwaite's degrees of freedom, from the squares' own spread where that is the greater:
    # heavy tails, uneven weights and uneven clusters all make a variance less sure.
    residual_freedom = max(1, count - design.strata - bool(tuning))
    doubt = np.maximum(count * squares.var(0) / 2, labelled**2 / residual_freedom)
    freedom = divide(variance**2, doubt).clip(0, 1e9)
    freedom = np.where(freedom > 0, freedom, residual_freedom)

    def bounds(z: float) -> tuple[Floats, Floats]:
        margin = student(z, freedom) * np.sqrt(variance + z**2 / 2 * unseen_error)
        return estimate - margin, estimate + margin

    se = np.sqrt(variance + USUAL_Z**2 / 2 * unseen_error)
    return Fit(estimate, se, lam, bounds, influence(design, errors, lam))
