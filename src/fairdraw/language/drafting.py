"""Proposing tokens, from lookup or a smaller model, for as long as they are expected to pay.

Each choice depends only on the tokens before it, and each token is kept with the law that it was
drawn from. That is all that verification needs, so a poor choice costs time and never exactness.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairdraw.language.costs import Cost
from fairdraw.language.interface import Cache, Extension, LanguageModel, Logits
from fairdraw.language.laws import Law, Sampling, certainty, draw
from fairdraw.language.lookup import Lookup, Match
from fairdraw.language.memory import Reading
from fairdraw.language.request import Request

MAX_DRAFT_LENGTH = 32

# How often a guess is kept, before a request has evidence of its own. Lookup's guesses are classed
# by the length of their match, and the model's by the probability that it gave them.
_MATCH_EDGES, _MATCH_PRIORS = (2, 3, 4, 6, 10), (0.1, 0.22, 0.35, 0.5, 0.65, 0.85)
_SURENESS_EDGES, _SURENESS_PRIORS = (0.1, 0.3, 0.6, 0.9), (0.55, 0.6, 0.65, 0.75, 0.93)
_MODEL_PRIOR = 0.7
_PRIOR_WEIGHT = 3
# Evidence fades a little each round, so that a source that was dropped is tried again.
_FADING = 0.99
# Lookup stands in for the model if it is this good, or this much better.
_TRUSTED_LOOKUP, _LOOKUP_LEAD = 0.85, 0.1
# The share of decoding time that a draft model can be hoped to save.
_LIKELY_SAVING = 0.3


@dataclass(frozen=True)
class Drafts:
    """The sources of draft tokens. The costs are needed unless requests fix a length."""

    lookup: bool = False
    model: LanguageModel | None = None
    target_cost: Cost | None = None
    model_cost: Cost | None = None

    def model_repays_reading(self, request: Request, known: int = 0) -> bool:
        if request.draft_length is not None or not (self.target_cost and self.model_cost):
            return request.draft_length != 0
        saving = _LIKELY_SAVING * (request.max_tokens - 1) * self.target_cost(1)
        return self.model_cost(len(request.prompt) - known) < saving


class _Tally:
    """The chance that one class of guess is kept."""

    def __init__(self, prior: float) -> None:
        self._prior, self._kept, self._tried = prior, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._kept + _PRIOR_WEIGHT * self._prior) / (self._tried + _PRIOR_WEIGHT)

    def add(self, kept: float) -> None:
        self._kept, self._tried = self._kept + kept, self._tried + 1

    def fade(self) -> None:
        self._kept, self._tried = self._kept * _FADING, self._tried * _FADING


class Guess(NamedTuple):
    """A draft token and its law. `tally` is its class if the model drew it, and None for lookup."""

    token: int
    law: Law
    tally: _Tally | None


class Drafter:
    """One sequence's guesses, and its own record of how such guesses fared."""

    def __init__(
        self,
        drafts: Drafts,
        request: Request,
        vocabulary: int,
        rng: np.random.Generator,
        known: Reading | None = None,
    ) -> None:
        self._request, self._vocabulary, self._rng = request, vocabulary, rng
        self._model, self._lookup = drafts.model, Lookup() if drafts.lookup else None
        self.cache: Cache | None = None
        if drafts.model and len(request.prompt) < drafts.model.context:
            capacity = min(request.capacity, drafts.model.context)
            if known and known.draft:
                self.cache = drafts.model.copy(known.draft, len(known.tokens), capacity)
            if not drafts.model_repays_reading(request, self.cache.length if self.cache else 0):
                self.cache = None
            elif not self.cache:
                self.cache = drafts.model.open(capacity)
        self._by_match = [_Tally(prior) for prior in _MATCH_PRIORS]
        self._by_sureness = [_Tally(prior) for prior in _SURENESS_PRIORS]
        self._model_tally = _Tally(_MODEL_PRIOR)
        self._text = list(request.prompt)  # the settled tokens, and then the guesses
        self._reach = 1.0  # the chance that every guess so far is kept
        self.guesses: list[Guess] = []
        if self._lookup:
            self._lookup.index(self._text)

    def prompt_to_read(self) -> list[Extension]:
        return [self._unread(self.cache, len(self._text) - 1, 0)] if self.cache else []

    def copy_start(self, other: "Drafter", length: int) -> None:
        """Of two prompts that agree for `length` tokens, have only the other's read."""
        if self._model and self.cache and other.cache and self.cache.length < length:
            self._model.extend([other._unread(other.cache, length, 0)])
            self.cache = self._model.copy(other.cache, length, self.cache.capacity)

    def _unread(self, cache: Cache, end: int, outputs: int) -> Extension:
        assert self._model
        # The target may be padded to more ids than the draft has. Any stand-in will do.
        tokens = [token % self._model.vocabulary for token in self._text[cache.length : end]]
        return Extension(cache, tokens, outputs)

    def _has_room(self) -> bool:
        request = self._request
        most = MAX_DRAFT_LENGTH if request.draft_length is None else request.draft_length
        ended = self.guesses and self.guesses[-1].token in request.end_tokens
        return len(self.guesses) < most and len(self._text) < request.capacity and not ended

    def _match_tally(self, match: Match) -> _Tally:
        return self._by_match[bisect(_MATCH_EDGES, match.length)]

    def choose(self, row_price: float, call_price: float) -> Match | Extension | None:
        """Where the next guess is to come from, if one is worth its price in tokens."""
        if not self._has_room():
            return None
        if self._request.draft_length is not None:
            row_price = call_price = 0
        match = self._lookup.find(self._text) if self._lookup else None
        by_lookup = self._match_tally(match).chance if match else 0
        by_model = self._model_tally.chance
        if self._reach * by_lookup <= row_price:
            match = None
        if match and by_lookup >= min(_TRUSTED_LOOKUP, by_model + _LOOKUP_LEAD):
            return match
        fits = self.cache and len(self._text) <= self.cache.capacity
        if self.cache and fits and self._reach * by_model > row_price + call_price:
            return self._unread(self.cache, len(self._text), 1)
        return match

    def add_match(self, match: Match) -> None:
        guess = Guess(match.token, certainty(match.token, self._vocabulary), None)
        self._add(guess, self._match_tally(match).chance)

    def add_drawn(self, logits: Logits) -> None:
        if (missing := self._vocabulary - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        logits, sampling = logits[: self._vocabulary], self._request.sampling
        plain = sampling.law(logits, self._text)
        law = self._request.mark(plain, self._text)
        token = draw(law, self._rng)
        sureness = (Sampling().law(logits) if sampling.greedy else plain)[token]
        tally = self._by_sureness[bisect(_SURENESS_EDGES, sureness)]
        self._add(Guess(token, law, tally), tally.chance)

    def _add(self, guess: Guess, chance: float) -> None:
        self.guesses.append(guess)
        self._text.append(guess.token)
        self._reach *= chance

    def settle(self, tokens: Sequence[int], laws: Sequence[Law]) -> None:
        """Replace the guesses by the round's real tokens, and learn from the target's laws."""
        for tally in (*self._by_match, *self._by_sureness, self._model_tally):
            tally.fade()
        for (token, draft_law, own), law in zip(self.guesses[: len(tokens)], laws, strict=False):
            for tally in (own, self._model_tally) if own else ():
                tally.add(min(1, law[token] / draft_law[token]))
        del self._text[len(self._text) - len(self.guesses) :]
        for token, law in zip(tokens, laws, strict=False):
            # Lookup is judged at every position, whether or not it was asked.
            if self._lookup and (match := self._lookup.find(self._text)):
                self._match_tally(match).add(law[match.token])
            self._text.append(token)
            if self._lookup:
                self._lookup.index(self._text)
        if self.cache:
            self.cache.rewind(len(self._text) - 1)
        self.guesses, self._reach = [], 1.0


class Planner:
    """Drafts for a batch in step. A guess must add tokens faster than the batch now makes them."""

    _MEMORY = 0.9

    def __init__(self, drafts: Drafts) -> None:
        self._drafts = drafts
        self._tokens = self._seconds = 0.0  # of recent rounds, by the stored costs

    def propose(self, drafters: Sequence[Drafter]) -> None:
        model = self._drafts.model
        target_cost, model_cost = self._drafts.target_cost, self._drafts.model_cost
        rows, rate = len(drafters), 0.0
        if target_cost:
            recent = self._tokens / self._seconds if self._seconds else 0
            rate = max(recent, rows / target_cost(rows))
        while drafters:
            call_price = rate * model_cost(len(drafters)) / len(drafters) if model_cost else 0
            going_on, asking = [], {}
            for drafter in drafters:
                row_price = rate * (target_cost(rows + 1) - target_cost(rows)) if target_cost else 0
                if not (source := drafter.choose(row_price, call_price)):
                    continue
                if isinstance(source, Match):
                    drafter.add_match(source)
                else:
                    asking[drafter] = source
                going_on.append(drafter)
                rows += 1
            if model and asking:
                for drafter, logits in zip(asking, model.extend([*asking.values()]), strict=True):
                    drafter.add_drawn(logits[0])
                self._seconds += model_cost(len(asking)) if model_cost else 0
            drafters = going_on
        self._seconds += target_cost(rows) if target_cost else 0

    def record(self, tokens: int) -> None:
        """Close a round that made so many tokens."""
        self._tokens = (self._tokens + tokens) * self._MEMORY
        self._seconds *= self._MEMORY
