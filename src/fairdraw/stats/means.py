"""Prediction-powered means (Angelopoulos, Duchi and Zrnic, arXiv 2311.01453)."""

import numpy as np

from fairdraw.stats.design import Design, Floats
from fairdraw.stats.fits import Fit, Method, Tuning, jackknife_fit, normal_fit
from fairdraw.stats.proportions import fit_proportions


def is_binary(labels: Floats) -> bool:
    return bool(((labels == 0) | (labels == 1)).all())


def smallest_step(labels: Floats) -> Floats:
    """For each column, the least gap between its values; 1 if they are all alike."""
    gaps = np.diff(np.sort(labels, 0), axis=0)
    least = np.where(gaps > 1e-12 * np.abs(labels).max(0), gaps, np.inf).min(0)
    return np.where(np.isfinite(least), least, 1)


def fit_means(
    design: Design, labels: Floats, predictions: Floats, method: Method, binary: bool
) -> Fit:
    """Each column is a target of its own. `binary` says that only 0 and 1 can occur."""
    errors = design.errors(labels, predictions)
    if binary and not method.normal:
        return fit_proportions(design, errors, predictions, method.lam)
    tuning = Tuning(design, errors, predictions, shared=False) if method.lam is None else None
    lam = tuning.lam if tuning else np.full(labels.shape[1], method.lam)
    estimate = errors.label_mean + lam * errors.gap
    if method.normal:
        return normal_fit(design, errors, estimate, lam)
    unseen_error = smallest_step(labels) ** 2 * (design.unseen @ design.on_labelled**3)
    return jackknife_fit(design, errors, estimate, lam, tuning, unseen_error)
