"""Marking: the law of a tournament's winner, in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairdraw.errors import UserError
from fairdraw.watermark.scores import Scores


def tournament(p: ArrayLike, scores: ArrayLike) -> NDArray[np.float64]:
    """The winner's law when 2ᵐ tokens drawn from `p` meet in pairs, and the higher score goes on.

    `scores` is tokens × m, of 0s and 1s: column i decides round i, and ties go to a coin.
    """
    from fairdraw.watermark.kernels import winners_law

    law, table = np.array(p, np.float64), np.asarray(scores)
    if law.ndim != 1 or not ((law >= 0).all() and abs(law.sum() - 1) < 1e-3):
        raise UserError("p must be a vector of probabilities that sum to 1.")
    if (
        table.ndim != 2
        or len(table) != len(law)
        or table.shape[1] > 32
        or np.any(table * (table - 1.0))
    ):
        raise UserError("The scores must be 0s and 1s: a row for each token, and up to 32 layers.")
    words = table.astype(np.uint32) @ (1 << np.arange(table.shape[1], dtype=np.uint32))
    return winners_law(law, words, table.shape[1])


def is_repeat(history: Sequence[int], width: int) -> bool:
    """Whether the last `width` tokens also stand earlier in `history`."""
    context, end = history[-width:], width - 1
    try:
        while True:
            end = history.index(context[-1], end, len(history) - 1) + 1
            if history[end - width : end] == context:
                return True
    except ValueError:
        return False


@dataclass(frozen=True)
class Mark:
    """The last transform of a law, and a pure function of the tokens so far.

    A context that has occurred before is left unmarked: fresh scores at every step are what make
    a whole sequence's law, averaged over keys, the model's. So are the first tokens after the
    prompt, which a detector could not score without it, and which give answers their variety.
    """

    scores: Scores
    prompt_length: int

    def __call__(self, law: NDArray[np.float64], history: Sequence[int]) -> NDArray[np.float64]:
        from fairdraw.watermark.kernels import winners_law

        width = self.scores.width
        if len(history) < self.prompt_length + width or is_repeat(history, width):
            return law
        return winners_law(law, self.scores.every(history[-width:], len(law)), self.scores.layers)
