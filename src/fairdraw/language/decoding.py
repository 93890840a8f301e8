"""The one decoding loop. Plain decoding is speculation with no draft tokens."""

import time
from dataclasses import dataclass

import numpy as np

from fairdraw.language.drafting import Drafter, Drafts, Planner
from fairdraw.language.interface import Extension, LanguageModel, Logits
from fairdraw.language.laws import Sampling
from fairdraw.language.request import Request
from fairdraw.language.text import TextStream
from fairdraw.language.verification import RULES


@dataclass(frozen=True)
class Round:
    """What one pass of the target added to one sequence.

    Attributes:
        text: The text that became final, which may be none.
        draft_ids: The tokens proposed, of which the first `accepted` are in `token_ids`.
        probabilities: If asked for, the model's own probability of each token: before any
            temperature, penalty or truncation.
        finish_reason: In the last round, "stop" for an end token or a stop string, or "length".
    """

    text: str
    token_ids: list[int]
    draft_ids: list[int]
    accepted: int
    probabilities: list[float] | None
    finish_reason: str | None


class Decoding:
    """One sequence under way. `seconds` counts the passes that it took part in."""

    def __init__(
        self,
        target: LanguageModel,
        drafts: Drafts,
        request: Request,
        text: TextStream,
        rng: np.random.Generator,
    ) -> None:
        self.request, self._text, self._rng = request, text, rng
        self._tokens, self._cache = list(request.prompt), target.open(request.capacity)
        self.drafter = Drafter(drafts, request, target.vocabulary, rng)
        self.rounds: list[Round] = []
        self.seconds = self.prompt_seconds = 0.0

    def prompt_to_read(self) -> Extension:
        """All but the last token, which goes with the first drafts."""
        return Extension(self._cache, self._tokens[:-1], 0)

    def to_verify(self) -> Extension:
        tokens = [self._tokens[-1], *(guess.token for guess in self.drafter.guesses)]
        return Extension(self._cache, tokens, len(tokens))

    def advance(self, logits: Logits) -> Round:
        """Verify the drafts, given the target's logits for `to_verify`."""
        request, guesses = self.request, self.drafter.guesses
        drafts = [guess.token for guess in guesses]
        laws = []
        for index, row in enumerate(logits):
            history = self._tokens + drafts[:index]
            laws.append(request.mark(request.sampling.law(row, history), history))
        kept, last = RULES[request.rule](drafts, laws, [guess.law for guess in guesses], self._rng)
        tokens, text, reason = self._append([*drafts[:kept], last])
        self._cache.rewind(len(self._tokens) - 1)
        self.drafter.settle(tokens, laws)
        probabilities = None
        if request.probabilities:
            probabilities = [float(Sampling().law(logits[i])[x]) for i, x in enumerate(tokens)]
        self.rounds.append(
            Round(text, tokens, drafts, min(kept, len(tokens)), probabilities, reason)
        )
        return self.rounds[-1]

    def _append(self, offered: list[int]) -> tuple[list[int], str, str | None]:
        """Take tokens up to the one that ends the sequence, if one does."""
        text = ""
        for count, token in enumerate(offered, 1):
            self._tokens.append(token)
            if not (ended := token in self.request.end_tokens):
                text += self._text.push(token)
            stopped = ended or self._text.stopped
            if stopped or len(self._tokens) > self.request.capacity:
                return offered[:count], text + self._text.close(), "stop" if stopped else "length"
        return offered, text, None


class Batch:
    """Sequences that share passes. They may join and leave between any two steps."""

    def __init__(self, target: LanguageModel, drafts: Drafts) -> None:
        self._target, self._drafts = target, drafts
        self._planner = Planner(drafts)
        self.running: list[Decoding] = []

    def add(self, request: Request, text: TextStream, rng: np.random.Generator) -> Decoding:
        if not self.running:  # so that a request on its own owes nothing to earlier ones
            self._planner = Planner(self._drafts)
        self.running.append(Decoding(self._target, self._drafts, request, text, rng))
        return self.running[-1]

    def step(self) -> list[tuple[Decoding, Round]]:
        """Give every sequence at least one more token. Those that finish leave the batch."""
        started = time.perf_counter()
        if fresh := [each for each in self.running if not each.rounds]:
            self._target.extend([each.prompt_to_read() for each in fresh])
            if model := self._drafts.model:
                model.extend([part for each in fresh for part in each.drafter.prompt_to_read()])
            for each in fresh:
                each.prompt_seconds = time.perf_counter() - started

        self._planner.propose([each.drafter for each in self.running])
        logits = self._target.extend([each.to_verify() for each in self.running])
        done = [(each, each.advance(rows)) for each, rows in zip(self.running, logits, strict=True)]
        self._planner.record(sum(len(added.token_ids) for _, added in done))

        for each in self.running:
            each.seconds += time.perf_counter() - started
        self.running = [each for each, added in done if not added.finish_reason]
        return done
