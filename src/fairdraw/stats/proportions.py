"""Intervals for the mean of labels that are 0 or 1.

With few labels, a judge often makes no mistake in them by luck, and the usual interval collapses.
So four pseudo-rows join the labelled ones, at the corners of label × prediction: Agresti and
Coull's device, carried over to a regression estimator. Its constants were chosen by simulation.
"""

from typing import NamedTuple

import numpy as np

from fairdraw.stats.design import Design, Errors, Floats
from fairdraw.stats.fits import USUAL_Z, Fit, divide, dot, influence, rest_variance, student

# At the 95% level each corner counts as so many rows. At others it goes with z², as in Wilson's.
_CORNER_ROWS = 0.8
_CONTINUITY = 0.12


class _Blend(NamedTuple):
    lam: Floats
    centre: Floats
    variance: Floats
    freedom: Floats
    continuity: Floats


class _PseudoRows:
    def __init__(self, design: Design, errors: Errors, predictions: Floats, lam: float | None):
        self._design, self._errors, self._lam = design, errors, lam
        low, high = predictions.min(0), predictions.max(0)
        self._middle, self._reach = (low + high) / 2, (high - low) / 2
        fixed, moving = errors.labelled
        self._products = dot(fixed, fixed), dot(fixed, moving), dot(moving, moving)
        weights = design.on_labelled[:, None]
        row, unit = (float(np.square(each).sum()) for each in (weights, design.by_unit(weights)))
        self._units = 1 / unit
        # A pseudo-row weighs what a row does times the design effect: a whole cluster's weight
        # until the labels show that they vary within clusters.
        by_row = dot(errors.by_row.fixed, errors.by_row.fixed)
        effect = (self._products[0] + unit * unit) / (by_row + unit * row)
        unseen = design.unseen @ design.on_labelled**2 / row
        self._weight = np.clip(row * effect, row, unit) * unseen

    def blend(self, z: float) -> _Blend:
        design, errors = self._design, self._errors
        added = 4 * _CORNER_ROWS * (z / USUAL_Z) ** 2 * self._weight
        share, kept = added / (1 + added), 1 / (1 + added)
        label_off, known_off = errors.label_mean - 0.5, self._middle - errors.prediction_mean
        scale = kept * share * self._weight
        pseudo = (
            scale * (0.25 + kept * label_off**2),
            scale * kept * label_off * known_off,
            scale * (self._reach**2 + kept * known_off**2),
        )
        labels, cross, spread = (
            kept**2 * real + more for real, more in zip(self._products, pseudo, strict=True)
        )
        tuned = (self._lam is None) & (self._reach > 0) & (design.rows.unlabelled > 0)
        lam = np.where(tuned, divide(-cross, spread), self._lam or 0)
        gap = errors.gap - share * known_off
        size = self._units / kept
        freedom = np.maximum(size - design.strata - tuned, 1)
        residual = np.maximum(labels + 2 * lam * cross + lam**2 * spread, 0)
        slope_doubt = residual * tuned * divide(gap**2, spread) / freedom
        own = errors.reference.fixed[: design.units] + lam * errors.reference.moving[: design.units]
        shared = dot(own, own + 2 * kept * errors.labelled.at(lam))
        from_labels = residual * size / freedom + slope_doubt
        variance = np.maximum(from_labels + shared, 0) + rest_variance(design, errors, lam)
        freedom = freedom * np.clip(divide(variance, from_labels), 1, 1e4) ** 2
        # Where predictions explain nothing, the estimate moves in steps of one label.
        continuity = (
            _CONTINUITY * min(z, 1) * self._weight * divide(residual, labels).clip(0, 1) ** 8
        )
        centre = errors.label_mean - share * label_off + lam * gap
        return _Blend(lam, centre, variance, freedom, continuity)


def fit_proportions(design: Design, errors: Errors, predictions: Floats, lam: float | None) -> Fit:
    rows = _PseudoRows(design, errors, predictions, lam)
    usual = rows.blend(USUAL_Z)
    estimate = (errors.label_mean + usual.lam * errors.gap).clip(0, 1)

    def bounds(z: float) -> tuple[Floats, Floats]:
        _, centre, variance, freedom, continuity = (
            usual if abs(z - USUAL_Z) < 1e-6 else rows.blend(z)
        )
        margin = student(z, freedom) * np.sqrt(variance) + continuity
        return (centre - margin).clip(0, estimate), (centre + margin).clip(estimate, 1)

    return Fit(
        estimate, np.sqrt(usual.variance), usual.lam, bounds, influence(design, errors, usual.lam)
    )
