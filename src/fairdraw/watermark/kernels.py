"""The tournament's arithmetic, compiled: it runs over the whole vocabulary for every token."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fairdraw.watermark.scores import Words

Weights = NDArray[np.float32]

_compile = njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy"
)
# Lighter tokens are dropped: they could never be drawn, and arithmetic on denormals is slow.
_LEAST = np.float32(1e-25)


@_compile
def _play(weights: Weights, words: Words, layers: int, rest: Any) -> None:
    """Each layer multiplies a weight by its score plus the share of weight that scores 0.

    `rest` is the weight of further tokens, taken to be so many that half of it scores 1.
    """
    zero, bits = np.float32(0), np.zeros(layers + 1, words.dtype)
    for layer in range(layers):
        bits[layer + 1] = 1 << layer
    if_low = if_high = np.float32(1)
    for layer in range(layers + 1):
        # One pass applies the last layer and weighs the next.
        last, coming = bits[layer], bits[min(layer + 1, layers)]
        low = high = zero
        for index in range(len(weights)):
            weight = weights[index] * (if_high if words[index] & last else if_low)
            weights[index] = weight = weight if weight > _LEAST else zero
            # LLVM does not vectorise sums that stand under a condition.
            high += weight * np.float32(words[index] & coming != 0)
            low += weight * np.float32(words[index] & coming == 0)
        total = low + high + rest
        losing = (low + rest / 2) / total
        if_low, if_high = np.float32(losing / total), np.float32((losing + 1) / total)
        rest *= (losing + 0.5) / total


@_compile
def _winners_law(law: NDArray[np.float64], words: Words, layers: int) -> NDArray[np.float64]:
    weights, marked, total = np.empty(len(law), np.float32), np.empty(len(law)), 0.0
    for index in range(len(law)):
        weights[index] = law[index]
    _play(weights, words, layers, 0.0)
    for index in range(len(law)):
        total += weights[index]
    for index in range(len(law)):
        marked[index] = weights[index] * (1 / total)
    return marked


@_compile
def winners_law(law: NDArray[np.float64], words: Words, layers: int) -> NDArray[np.float64]:
    live = 0
    for index in range(len(law)):
        live += law[index] > _LEAST
    if 16 * live > len(law):
        return _winners_law(law, words, layers)
    places, marked = np.flatnonzero(law > _LEAST), np.zeros(len(law))
    marked[places] = _winners_law(law[places], words[places], layers)
    return marked


@_compile
def gains(chances: Weights, tables: Words, layers: int, rest: float) -> NDArray[np.float64]:
    """For each row of words, the factor that the tournament puts on the first token's chance."""
    found, weights = np.empty(len(tables)), np.empty_like(chances)
    for row in range(len(tables)):
        for index in range(len(chances)):
            weights[index] = chances[index]
        _play(weights, tables[row], layers, rest)
        found[row] = weights[0] / chances[0]
    return found
