"""The kernel distance between two sets of features, known as KID."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fairdraw.errors import UserError
from fairdraw.stats.estimate import Estimate

_BLOCK_VALUES = 1 << 22


def _kernel_sums(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each row, its kernel summed over the columns; its own is left out."""
    step, width = max(1, _BLOCK_VALUES // len(columns)), rows.shape[1]
    sums = []
    for start in range(0, len(rows), step):
        base = rows[start : start + step] @ columns.T / width + 1
        if rows is columns:
            np.fill_diagonal(base[:, start:], 0)
        sums.append((base * base * base).sum(1))
    return np.concatenate(sums)


def _jackknife_variance(own: np.ndarray, across: np.ndarray, others: int) -> float:
    count = len(own)
    without_each = (own.sum() - 2 * own) / ((count - 1) * (count - 2))
    without_each -= 2 * (across.sum() - across) / ((count - 1) * others)
    return float((count - 1) * without_each.var())


def kernel_distance(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The unbiased squared MMD under the kernel (x·y/d + 1)³ (Bińkowski et al., arXiv 1801.01401).

    Takes N×d and M×d features. The standard error is the jackknife's, which errs on the large
    side when the two laws are nearly equal. Memory is linear in N + M.
    """
    x, y = np.array(first, dtype=np.float64), np.array(second, dtype=np.float64)
    if x.ndim != 2 or x.shape[1:] != y.shape[1:] or min(len(x), len(y)) < 3:
        raise UserError(
            f"Need two sets of 3 or more equal-length rows, not {x.shape} and {y.shape}."
        )
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise UserError("The features hold values that are not finite.")
    n, m = len(x), len(y)
    xx, yy, xy, yx = _kernel_sums(x, x), _kernel_sums(y, y), _kernel_sums(x, y), _kernel_sums(y, x)
    value = xx.sum() / (n * (n - 1)) + yy.sum() / (m * (m - 1)) - 2 * xy.sum() / (n * m)
    variance = _jackknife_variance(xx, xy, m) + _jackknife_variance(yy, yx, n)
    return Estimate.normal(float(value), math.sqrt(variance))
