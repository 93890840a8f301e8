"""The exact upper tail of a weighted sum of fair coins."""

import math

import numpy as np
from numpy.typing import ArrayLike

SMALLEST = 1e-300


def upper_tail(weights: ArrayLike, counts: ArrayLike, observed: int) -> float:
    """P(S ≥ observed), where S has counts[i] coins that are each worth 0 or the whole weights[i].

    The law is tilted until `observed` is typical, and its characteristic function is inverted
    there. The relative error is then near 1e-9 however far out the tail is.
    """
    w, n = np.asarray(weights, float), np.asarray(counts, float)
    total, spread = w @ n, math.sqrt(w**2 @ n) / 2
    if observed <= max(0, total / 2 - 7 * spread):
        return 1.0
    if observed >= total:
        return max(SMALLEST, 0.5 ** n[w > 0].sum())

    tilt = 1 / spread
    while True:  # Newton's method, which rises steadily as the tilted mean is concave
        heads = 1 / (1 + np.exp(-tilt * w))
        variances = n * heads * (1 - heads)
        shortfall, variance = observed - (w * n) @ heads, w**2 @ variances
        if shortfall <= math.sqrt(variance) / 2:
            break
        tilt += shortfall / variance
    log_chernoff = n @ (np.logaddexp(0, tilt * w) - math.log(2)) - tilt * observed
    if log_chernoff < math.log(SMALLEST):
        return SMALLEST

    # With this many frequencies, the mass that wraps round is negligible.
    size = math.ceil((25 + abs(log_chernoff)) / tilt + 8 * spread) | 1
    angles = np.arange(size // 2 + 1) * (2 * math.pi / size)
    # exp(−decay) bounds the characteristic function, which leaves few frequencies to work out.
    decay = np.sin(np.outer(angles / 2, w).astype(np.float32)) ** 2 @ (2 * variances).astype(
        np.float32
    )
    angles = angles[decay < 35]
    factors = 1 - heads + heads * np.exp(1j * np.outer(angles, w))
    terms = np.exp(np.log(factors) @ n - 1j * angles * observed) / -np.expm1(-tilt - 1j * angles)
    share = (2 * terms.real.sum() - terms[0].real) / size
    return float(np.clip(math.exp(log_chernoff) * share, SMALLEST, 1))
