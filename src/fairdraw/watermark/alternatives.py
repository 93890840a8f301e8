"""Other ways to weigh the same scores. Choose one beforehand: the best of several is not valid."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairdraw.errors import UserError, require_between
from fairdraw.files.texts import Text
from fairdraw.files.tokenizer import Messages
from fairdraw.watermark.detection import (
    DEFAULT_LEVEL,
    ratio_test,
    require_level,
    require_usable,
    score_texts,
)
from fairdraw.watermark.evidence import Scored, score_tokens, unpack
from fairdraw.watermark.keys import Key, Source, as_key
from fairdraw.watermark.ratio import Predictor
from fairdraw.watermark.scores import AesScores
from fairdraw.watermark.tails import upper_tail
from fairdraw.watermark.weighted import KIND_SHARES, mean_scores, z_score


class MeanScore(NamedTuple):
    """`mean` is None if no token could be scored."""

    mean: float | None
    p_value: float
    scored_tokens: int


def _score(key: Key, text: str) -> Scored:
    return next(score_texts(key, [text]))[1]


def mean_score_test(text: str, key: Key | Source) -> MeanScore:
    """The plain mean of all scores, with its exact binomial tail."""
    scored = _score(as_key(key), text)
    ones, coins = scored.ones, scored.coins
    return MeanScore(
        ones / coins if coins else None, upper_tail([1], [coins], ones), len(scored.places)
    )


def binomial_cutoff(coins: int, level: float = DEFAULT_LEVEL) -> int:
    """The fewest 1s among so many scores that are significant; `coins` + 1 if no number is."""
    require_level(level)
    return bisect_left(range(coins + 1), True, key=lambda k: upper_tail([1], [coins], k) <= level)


def randomisation_test(text: str, key: Key | Source, *, keys: int = 999, seed: int = 0) -> float:
    """The p-value of the key's weighted score among those of `keys` random ones."""
    require_between("keys", keys, 1, 10**6)
    (key := as_key(key)).require_own("The key-randomisation test")
    scored, rng = _score(key, text), np.random.default_rng(seed)
    others = (AesScores(rng.bytes(32), key.scores.layers, key.scores.width) for _ in range(keys))
    null = np.array([z_score(score_tokens(other, [scored.tokens])[0]) for other in others])
    return float(1 + (null >= z_score(scored)).sum()) / (1 + keys)


@dataclass(frozen=True)
class Threshold:
    """A cut-off for the weighted z-score. It holds for texts like those that it was set on."""

    key: Key
    z: float
    level: float

    def flags(self, text: str) -> bool:
        return z_score(_score(self.key, text)) > self.z


def calibrate_threshold(
    unmarked: Iterable[str], key: Key | Source, *, level: float = DEFAULT_LEVEL
) -> Threshold:
    """The cut-off that another text like the `unmarked` exceeds with chance at most `level`."""
    require_level(level)
    key = as_key(key)
    scores = sorted(z_score(scored) for _, scored in score_texts(key, unmarked))
    if not (above := math.floor(level * (len(scores) + 1) + 1e-9)):
        needed = math.ceil(1 / level - 1e-9) - 1
        raise UserError(
            f"A level of {level} needs {needed:,} reference texts, not {len(scores):,}."
        )
    return Threshold(key, scores[-above], level)


def posterior(
    text: str,
    key: Key | Source,
    *,
    prior: float,
    model: Predictor | None = None,
    prompt: str | Messages | None = None,
) -> float:
    """The probability that `text` is marked, if a share `prior` of such texts are.

    Without a model, marked text is taken to be a fixed mix of surer and less sure tokens. If that
    is wrong, the answer is, though unmarked text still multiplies the odds by 1 on average.
    """
    if not 0 < prior < 1:
        raise UserError(f"The prior must lie between 0 and 1, not {prior}.")
    scored = _score(key := as_key(key), text)
    if model:
        require_usable(key, model)
        test = ratio_test(key, Text("text", text, prompt), scored.tokens.tolist(), model)
        log_ratio = test.log_ratio(key.scores)
    else:
        ones, means = scored.bits(), mean_scores(scored.layers).T
        zeros = unpack(scored.counted, scored.layers) - ones
        by_kind = np.exp(ones @ np.log(2 * means) + zeros @ np.log(2 - 2 * means))
        log_ratio = np.log(by_kind @ KIND_SHARES).sum()
    return float(np.exp(-np.logaddexp(0, math.log((1 - prior) / prior) - log_ratio)))
