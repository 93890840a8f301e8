"""The text-only test: layers weighted by their signal, over the whole text and its passages."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fairdraw.watermark.evidence import Scored, unpack
from fairdraw.watermark.tails import upper_tail

# Passages are looked for in texts of so many scored tokens, at the cost of half the level.
SEARCH_FROM = 256
_SHORTEST_WINDOW = 48
_HEAVIEST = 10
# Kinds of position in generated text: the chance Σp² that two draws agree, and each one's share.
_AGREEMENTS, KIND_SHARES = (1, 0.85, 0.55, 0.3, 0.1), np.array([0.4, 0.2, 0.2, 0.13, 0.07])


@dataclass(frozen=True)
class Finding:
    """A test's result. `evidence` has a value for each place, above 0 if it favours a mark."""

    p_value: float
    places: NDArray[np.intp]
    evidence: NDArray[np.floating]
    passage: slice


@cache
def mean_scores(layers: int) -> NDArray[np.float64]:
    """Kinds × layers: a marked token's chance of a 1, which is ¾ − ¼Σp² before that layer."""
    agreements = [np.array(_AGREEMENTS)]
    for _ in range(layers - 1):
        # A layer's mean effect on Σp²: exact for two tokens, or very many.
        same, apart = agreements[-1], 1 - agreements[-1]
        agreements.append(same + np.minimum(same, apart**2) / 4)
    return 0.75 - np.stack(agreements, axis=1) / 4


@cache
def layer_weights(layers: int) -> NDArray[np.int64]:
    """In proportion to each layer's expected signal; whole numbers, so that the null is exact."""
    signal = KIND_SHARES @ mean_scores(layers) - 0.5
    weights = np.rint(_HEAVIEST * signal / signal[0]).astype(np.int64)
    return weights // np.gcd.reduce(weights)


def _terms(scored: Scored) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Each token's weighted score less its mean for unmarked text, and its variance there."""
    weights = layer_weights(scored.layers).astype(np.float32)
    counted = unpack(scored.counted, scored.layers).astype(np.float32)
    return scored.bits() @ weights - counted @ weights / 2, counted @ weights**2 / 4


def z_score(scored: Scored) -> float:
    excess, variance = _terms(scored)
    return float(excess.sum(dtype=float) / np.sqrt(max(variance.sum(dtype=float), 1e-9)))


def weighted_test(scored: Scored) -> Finding:
    """Every window has a share of the level, fixed by the length alone (Bonferroni).

    Only the most promising window's tail is worked out, which can only raise the p-value.
    """
    excess, variance = _terms(scored)
    window, share = slice(0, len(excess)), 1.0
    if searched := len(excess) >= SEARCH_FROM:
        window, share = _most_promising(excess, variance)
    weights = layer_weights(scored.layers)
    observed = unpack(scored.words[window], scored.layers).sum(0, dtype=np.int64) @ weights
    counts = np.bincount(weights, unpack(scored.counted[window], scored.layers).sum(0))
    p_value = min(1, upper_tail(np.flatnonzero(counts), counts[counts > 0], observed) / share)
    # Against half the window's own drift, unmarked stretches count against a passage.
    passage = best_run(excess - excess[window].mean() / 2) if searched else window
    return Finding(p_value, scored.places, excess / np.sqrt(np.maximum(variance, 1e-9)), passage)


def _most_promising(
    excess: NDArray[np.float32], variance: NDArray[np.float32]
) -> tuple[slice, float]:
    count = len(excess)
    lengths = _SHORTEST_WINDOW << np.arange(int(np.log2(count / 1.5 / _SHORTEST_WINDOW)) + 1)
    grids = [np.append(np.arange(0, count - n, n // 4), count - n) for n in lengths]
    sizes = np.array([len(grid) for grid in grids])
    starts = np.concatenate([[0], *grids])
    ends = starts + np.append(count, np.repeat(lengths, sizes))
    shares = np.append(0.5, np.repeat(0.5 / len(sizes) / sizes, sizes))
    sums, variances = (np.append(0, each.cumsum(dtype=float)) for each in (excess, variance))
    z = (sums[ends] - sums[starts]) / np.sqrt(np.maximum(variances[ends] - variances[starts], 1e-9))
    best = np.argmax(z * abs(z) / 2 + np.log(shares))
    return slice(starts[best], ends[best]), float(shares[best])


def best_run(values: NDArray[np.floating]) -> slice:
    """The stretch with the greatest sum."""
    sums = np.append(0, values.cumsum(dtype=float))
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    return slice(int(np.argmin(sums[: end + 1])), end)
