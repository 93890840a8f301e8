"""From logits to the law of the next token, and drawing from a law."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fairdraw.errors import UserError, require_between
from fairdraw.language.interface import Logits

Law = NDArray[np.float64]

_DRAW_BLOCK = 256
_GREEDY_BELOW = 1e-6


@dataclass(frozen=True)
class Sampling:
    """How logits become a law: in the order of these fields, as in transformers."""

    repetition_penalty: float = 1
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0

    def __post_init__(self) -> None:
        require_between("--repetition-penalty", self.repetition_penalty, 0.01, 100)
        require_between("--temperature", self.temperature, 0, 100)
        require_between("--top-k", self.top_k, 0, 10**9)
        require_between("--top-p", self.top_p, 0, 1)
        require_between("--min-p", self.min_p, 0, 1)

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    def require_choice(self) -> None:
        if self.greedy or self.top_k == 1 or self.top_p == 0 or self.min_p == 1:
            raise UserError(
                "A watermark lies in the choice among tokens, and at temperature 0, or with only "
                "the likeliest token kept, there is none. Give a --temperature above 0, and "
                "leave more tokens."
            )

    def law(self, logits: Logits, history: Sequence[int] = ()) -> Law:
        """A pure function, so that taking tokens back cannot corrupt it."""
        scores = logits.astype(np.float64)
        if (penalty := self.repetition_penalty) != 1:
            seen = np.array(history, np.intp)
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if not math.isfinite(peak := scores.max()):
            raise UserError("The model gives values that are not finite. Check its weights.")
        if self.greedy:
            return certainty(int(scores.argmax()), len(scores))
        scores -= peak
        scores *= 1 / self.temperature
        weights = np.exp(scores, out=scores)
        if floor := self._least_kept(weights):
            weights *= weights >= floor
        weights *= 1 / weights.sum()
        return weights

    def _least_kept(self, weights: Law) -> float:
        """The cut-off among weights whose largest is 1. Ties with it are all kept."""
        floor = 0.0
        if 0 < self.top_k < len(weights):
            floor = np.partition(weights, -self.top_k)[-self.top_k]
            weights = weights[weights >= floor]
        if self.top_p < 1:
            total = weights.sum()
            # The smaller ones together weigh less than is cut, so they need no sorting.
            bound = min(1, (1 - self.top_p) * total / len(weights))
            ranked = np.sort(weights[weights >= bound])[::-1]
            floor = ranked[np.searchsorted(ranked.cumsum()[:-1], self.top_p * total)]
        return max(floor, self.min_p)


def certainty(token: int, size: int) -> Law:
    law = np.zeros(size)
    law[token] = 1
    return law


def draw(weights: Law, rng: np.random.Generator) -> int:
    """An index in proportion to `weights`. A block is drawn first, as a running sum is slow."""
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _DRAW_BLOCK))
    start = _DRAW_BLOCK * rng.choice(len(sums), p=sums / sums.sum())
    block = weights[start : start + _DRAW_BLOCK]
    return int(start + rng.choice(len(block), p=block / block.sum()))
