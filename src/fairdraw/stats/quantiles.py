"""Quantiles, by inverting intervals for the share of labels at or below each value."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fairdraw.stats.design import Design, Floats
from fairdraw.stats.fits import USUAL_Z, Fit, Method
from fairdraw.stats.means import fit_means


def weighted_quantile(values: Floats, weights: Floats, q: float) -> float:
    """The least value with a share `q` of the weight at or below it."""
    alike = weights.min() == weights.max()
    return float(np.quantile(values, q, method="inverted_cdf", weights=None if alike else weights))


def _low_predictions(
    design: Design, labels: Floats, predictions: Floats, q: float
) -> NDArray[np.bool_]:
    """Which predictions put their row below the quantile, by rank, so that no scale matters."""
    known = predictions[: len(labels)]
    low = labels <= weighted_quantile(labels, design.on_labelled, 0.5)
    if low.any() and not low.all() and np.median(known[low]) > np.median(known[~low]):
        predictions = -predictions
    cut = weighted_quantile(predictions, design.on_reference, q)
    choices = [each for each in (predictions <= cut, predictions < cut) if each.any()]
    shares = [design.on_reference @ each for each in choices]
    misses = [abs(share - q) + (share > 1 - 1e-9) for share in shares]
    return choices[int(np.argmin(misses))]


def fit_quantile(
    design: Design, labels: Floats, predictions: Floats, q: float, method: Method
) -> Fit:
    """A fixed λ compares predictions with the value itself, as in the original method."""
    fixed = None
    if method.lam:
        values = np.unique(np.append(labels, predictions))
    else:
        values = np.unique(labels)
        fixed = design.summarised(_low_predictions(design, labels, predictions, q))

    @cache
    def share_up_to(index: int) -> Fit:
        value = values[index] if index >= 0 else -np.inf
        merged, guesses = fixed or design.summarised(predictions <= value)
        below = (labels <= value).astype(float)
        return fit_means(merged, below[:, None], guesses[:, None], method, binary=True)

    def first(reaches: Callable[[Fit], bool]) -> int:
        return bisect_left(range(-1, len(values)), True, key=lambda i: reaches(share_up_to(i))) - 1

    middle = min(max(first(lambda fit: fit.estimate[0] >= q - 1e-12), 0), len(values) - 1)
    padded = np.concatenate([[-np.inf], values, [np.inf]])

    def bounds(z: float) -> tuple[Floats, Floats]:
        lower = min(middle, first(lambda fit: fit.bounds(z)[1][0] >= q - 1e-12))
        upper = max(middle, first(lambda fit: fit.bounds(z)[0][0] >= q - 1e-12))
        return padded[[lower + 1]], padded[[upper + 1]]

    lower, upper = bounds(USUAL_Z)
    at = share_up_to(middle)
    return Fit(values[[middle]], (upper - lower) / (2 * USUAL_Z), at.lam, bounds, at.influence)
