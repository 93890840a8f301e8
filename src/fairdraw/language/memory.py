"""What the networks have read of recent sequences, so that a conversation is not read twice."""

from collections.abc import Sequence
from typing import NamedTuple

from fairdraw.files.names import shared_start
from fairdraw.language.interface import Cache


class Reading(NamedTuple):
    """The target's cache and the draft's, each with no more than the first of `tokens` in it."""

    tokens: Sequence[int]
    target: Cache
    draft: Cache | None


class Memory:
    """Holds up to `room` tokens, and always the latest sequence. The least recently used go."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: list[tuple[Reading, int]] = []

    def recall(self, prompt: Sequence[int]) -> Reading | None:
        """The longest known start of `prompt`, short of its last token. Its caches are lent."""
        lengths = [shared_start([each.tokens, prompt[:-1]]) for each, _ in self._kept]
        if not any(lengths):
            return None
        self._kept.append(self._kept.pop(lengths.index(longest := max(lengths))))
        return self._kept[-1][0]._replace(tokens=prompt[:longest])

    def keep(self, reading: Reading, prompt_length: int) -> None:
        """It replaces the earlier turns of its conversation, and other answers to its prompt."""
        self._kept = [
            (other, asked)
            for other, asked in self._kept
            if shared_start([other.tokens, reading.tokens]) < min(asked, len(other.tokens))
        ] + [(reading, prompt_length)]
        while len(self._kept) > 1 and sum(x.target.capacity for x, _ in self._kept) > self._room:
            del self._kept[0]
