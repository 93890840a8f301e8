"""The one decoding loop. Plain decoding is speculation with no draft tokens."""

import sys
import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fairdraw.files.names import shared_start
from fairdraw.language.drafting import Drafter, Drafts, Planner
from fairdraw.language.interface import Extension, LanguageModel, Logits
from fairdraw.language.laws import Sampling
from fairdraw.language.memory import Memory, Reading
from fairdraw.language.request import Request
from fairdraw.language.text import TextStream
from fairdraw.language.verification import RULES

# Fewer tokens of a prompt are sooner read than copied from another text.
_FEWEST_COPIED = 12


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
        known: Reading | None = None,
    ) -> None:
        self.request, self._text, self._rng = request, text, rng
        self._target, self._tokens = target, list(request.prompt)
        if known:
            self._cache = target.copy(known.target, len(known.tokens), request.capacity)
        else:
            self._cache = target.open(request.capacity)
        self.cached_tokens = self._cache.length
        self.drafter = Drafter(drafts, request, target.vocabulary, rng, known)
        self.rounds: list[Round] = []
        self.seconds = self.prompt_seconds = 0.0

    @property
    def reading(self) -> Reading:
        return Reading(self._tokens[: self._cache.length], self._cache, self.drafter.cache)

    @property
    def unread(self) -> int:
        """Of the prompt, all but the last token, which goes with the first drafts."""
        return len(self._tokens) - 1 - self._cache.length

    def shared_with(self, other: "Decoding") -> int:
        """How far the prompts agree, if copying that far is better than reading."""
        length = shared_start([self.request.prompt[:-1], other.request.prompt[:-1]])
        return length if length >= self._cache.length + _FEWEST_COPIED else 0

    def copy_start(self, other: "Decoding", length: int, most: int) -> int:
        """Have `other` read up to `most` tokens towards `length`, and take over what it has.

        Returns the tokens that were read.
        """
        part = other.prompt_to_read(max(0, min(most, length - other._cache.length)))
        self._target.extend([part])
        if other._cache.length >= length:
            self._cache = self._target.copy(other._cache, length, self.request.capacity)
            self.drafter.copy_start(other.drafter, length)
        return len(part.tokens)

    def prompt_to_read(self, most: int) -> Extension:
        return Extension(self._cache, self._tokens[self._cache.length : -1][:most], 0)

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
    """Sequences that share passes. They may join and leave between any two steps.

    A step reads at most `reading` tokens of new prompts, so that the others need not wait long.
    """

    def __init__(
        self,
        target: LanguageModel,
        drafts: Drafts,
        memory: Memory | None = None,
        reading: int = sys.maxsize,
    ) -> None:
        self._target, self._drafts, self._memory, self._reading = target, drafts, memory, reading
        self._planner = Planner(drafts)
        self.running: list[Decoding] = []

    def add(self, request: Request, text: TextStream, rng: np.random.Generator) -> Decoding:
        if not self.running:  # so that a request on its own owes nothing to earlier ones
            self._planner = Planner(self._drafts)
        known = self._memory.recall(request.prompt) if self._memory else None
        self.running.append(Decoding(self._target, self._drafts, request, text, rng, known))
        return self.running[-1]

    def remove(self, decoding: Decoding) -> None:
        self.running.remove(decoding)
        tokens, target, draft = decoding.reading
        if self._memory and (size := len(tokens)):
            # The copies leave behind the room that was kept for more tokens.
            model = self._drafts.model
            small = model.copy(draft, size, size) if model and draft else None
            trimmed = Reading(tokens, self._target.copy(target, size, size), small)
            self._memory.keep(trimmed, len(decoding.request.prompt))

    def _read_prompts(self, fresh: list[Decoding]) -> None:
        parts, room = [], self._reading
        # Choices for one prompt, and rows with one system message, come one after another.
        for before, each in pairwise(self.running) if self._target.rewinds else ():
            if not each.rounds and (length := each.shared_with(before)):
                room -= each.copy_start(before, length, room)
        for each in fresh:
            parts.append(each.prompt_to_read(room))
            room -= len(parts[-1].tokens)
        self._target.extend(parts)
        if model := self._drafts.model:
            model.extend(
                [x for each in fresh if not each.unread for x in each.drafter.prompt_to_read()]
            )

    def step(self) -> list[tuple[Decoding, Round]]:
        """Give each sequence whose prompt is read at least one token. Finished ones leave."""
        started = time.perf_counter()
        if fresh := [each for each in self.running if not each.rounds]:
            self._read_prompts(fresh)
            for each in fresh:
                each.prompt_seconds = each.seconds + time.perf_counter() - started

        done = []
        if ready := [each for each in self.running if not each.unread]:
            self._planner.propose([each.drafter for each in ready])
            logits = self._target.extend([each.to_verify() for each in ready])
            done = [(each, each.advance(rows)) for each, rows in zip(ready, logits, strict=True)]
            self._planner.record(sum(len(added.token_ids) for _, added in done))

        for each in self.running:
            each.seconds += time.perf_counter() - started
        for each, added in done:
            if added.finish_reason:
                self.remove(each)
        return done
