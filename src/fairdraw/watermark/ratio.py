"""The model-aware test: how much likelier the key's tournaments make the tokens that were written.

Over keys, each token's factor has mean 1 whatever law is assumed for it, and distinct contexts have
independent scores. So a wrong model, prompt or temperature costs power, and never validity.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fairdraw.files.tokenizer import Messages, Vocabulary
from fairdraw.watermark.evidence import contexts_before, new_places
from fairdraw.watermark.scores import Ids, Scores, Words
from fairdraw.watermark.tails import SMALLEST
from fairdraw.watermark.weighted import Finding, best_run

NULL_DRAWS = 999
# The chance that a token escaped the mark: by an edit, or because its law was another.
_UNMARKED = 0.2
# So many of the likeliest tokens play in the tournament one by one, and the rest as a crowd.
_RIVALS, _LEAST_RIVAL = 31, 1e-4
_LEAST_CHANCE = 1e-12


class Predictor(Protocol):
    """A language model's view of texts, as `fairdraw.language.Predictor` gives it."""

    @property
    def name(self) -> str: ...

    @property
    def tokenizer(self) -> Vocabulary: ...

    def encode_prompt(self, prompt: str | Messages | None) -> list[int]: ...

    def laws(self, prompt: Sequence[int], tokens: Sequence[int]) -> Iterator[NDArray[np.float64]]:
        """The law that each of `tokens` would have been drawn from."""


class _Contest(NamedTuple):
    """The written token, first, and its rivals. `rest` is the chance of any other."""

    tokens: Ids
    chances: NDArray[np.float32]
    rest: float


def _contest(law: NDArray[np.float64], token: int) -> _Contest:
    if token >= len(law) or law[token] < _LEAST_CHANCE:  # alone, its factor is 1
        return _Contest(np.array([token], np.uint32), np.ones(1, np.float32), 0)
    rivals = np.flatnonzero(law > _LEAST_RIVAL)
    rivals = rivals[rivals != token]
    tokens = np.append(token, rivals[np.argsort(-law[rivals])[:_RIVALS]]).astype(np.uint32)
    return _Contest(tokens, law[tokens].astype(np.float32), max(0, 1 - law[tokens].sum()))


def _log_ratio(log_factors: Iterable[NDArray[np.float64]], size: int) -> NDArray[np.float64]:
    """Half the ratio of the whole text, and half the mean ratio of all its passages."""
    whole, count = np.zeros(size), 0
    ending_here = passages = np.full(size, -np.inf)
    for factor in log_factors:
        whole, count = whole + factor, count + 1
        ending_here = np.logaddexp(ending_here, 0) + factor
        passages = np.logaddexp(passages, ending_here)
    if not count:
        return whole
    return np.logaddexp(whole, passages - math.log(count * (count + 1) / 2)) - math.log(2)


class RatioTest:
    """All of the test that the secret has no part in: the contests, and the ratio's null law."""

    def __init__(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        laws: Iterable[NDArray[np.float64]],
        layers: int,
        width: int,
    ) -> None:
        whole = np.array([*prompt, *tokens], np.uint32)
        places = new_places(whole, np.array([len(whole)]), width)
        places = places[places >= len(prompt) + width]
        self._contexts, self._layers = contexts_before(whole, places, width), layers
        self.places = places - len(prompt)
        scored = set(self.places.tolist())
        self._contests = [
            _contest(law, tokens[place]) for place, law in enumerate(laws) if place in scored
        ]
        rng = np.random.default_rng(zlib.crc32(whole.tobytes()))  # one text, one result
        draws = (
            self._log_factor(
                each, rng.integers(2**32, size=(NULL_DRAWS, len(each.tokens)), dtype=np.uint32)
            )
            for each in self._contests
        )
        self._null = _log_ratio(draws, NULL_DRAWS)

    def _log_factor(self, contest: _Contest, tables: Words) -> NDArray[np.float64]:
        from fairdraw.watermark.kernels import gains

        if len(contest.tokens) == 1 and not contest.rest:
            return np.zeros(len(tables))
        factors = gains(contest.chances, tables, self._layers, float(contest.rest))
        return np.log(_UNMARKED + (1 - _UNMARKED) * factors)

    def _log_factors(self, scores: Scores) -> NDArray[np.float64]:
        if not self._contests:
            return np.empty((0, 1))
        sizes = [len(each.tokens) for each in self._contests]
        tokens = np.concatenate([each.tokens for each in self._contests])
        words = np.split(scores.at(self._contexts.repeat(sizes, 0), tokens), np.cumsum(sizes)[:-1])
        pairs = zip(self._contests, words, strict=True)
        return np.array([self._log_factor(each, own[None]) for each, own in pairs])

    def log_ratio(self, scores: Scores) -> float:
        return float(_log_ratio(self._log_factors(scores), 1)[0])

    def finding(self, scores: Scores) -> Finding:
        """The p-value is the ratio's rank among those of random scores, while any is higher.

        Beyond them it is at most 1/ratio, by Markov's inequality. Each level is thus decided by one
        of the two, whatever the text.
        """
        factors = self._log_factors(scores)
        (observed,) = _log_ratio(factors, 1)
        higher = int((self._null >= observed - 1e-9).sum())
        p_value = (1 + higher) / (1 + NULL_DRAWS)
        if not higher:
            p_value = max(SMALLEST, min(p_value, math.exp(-max(0, observed))))
        return Finding(p_value, self.places, factors[:, 0], best_run(factors[:, 0]))
