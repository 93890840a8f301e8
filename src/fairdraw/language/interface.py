"""What decoding needs of a network: to extend sequences by tokens, and to rewind them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.floating]


@dataclass(eq=False)
class Cache:
    """What a network has read of one sequence: `length` tokens, of at most `capacity`."""

    capacity: int
    state: Any
    length: int = 0

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self.length = min(self.length, length)


@dataclass(frozen=True)
class Extension:
    """Tokens to add to a cache, of which the last `outputs` are to give next-token logits."""

    cache: Cache
    tokens: Sequence[int]
    outputs: int


class LanguageModel(ABC):
    """A causal network.

    Attributes:
        vocabulary: The length of its logits, which may exceed its tokenizer's size.
        context: The most tokens that it reads.
        signature: All that the time of a pass depends on, this machine's name aside.
        rewinds: False if a cache cannot take tokens back, as a recurrent state cannot.
        pass_tokens: Longer extensions are read in several passes, which bounds their memory.
    """

    vocabulary: int
    context: int
    signature: str
    rewinds = True
    pass_tokens = 512

    @abstractmethod
    def open(self, capacity: int) -> Cache:
        """An empty cache. Dropping it frees its memory."""

    def copy(self, cache: Cache, length: int, capacity: int) -> Cache:
        """A new cache that has read the first `length` tokens of another, or all that it has."""
        new = self.open(capacity)
        new.length = min(length, cache.length, capacity)
        self._copy_state(cache, new)
        return new

    def _copy_state(self, old: Cache, new: Cache) -> None:
        new.state = deepcopy(old.state)

    @abstractmethod
    def _run_pass(self, parts: Sequence[Extension]) -> Logits:
        """The wanted logits of all parts, in order. The caller then moves the caches on."""

    def extend(self, extensions: Sequence[Extension]) -> list[Logits]:
        """Read the extensions, each of another cache, and give each one's outputs × vocabulary."""
        for each in extensions:
            # Compiled code checks no bounds.
            if not (
                0 <= each.outputs <= len(each.tokens) <= each.cache.capacity - each.cache.length
                and all(0 <= token < self.vocabulary for token in each.tokens)
            ):
                raise ValueError("An extension is outside the vocabulary, or overruns its cache.")
        found = [np.empty((0, self.vocabulary), np.float32)]
        for parts in _split(extensions, self.pass_tokens):
            found.append(self._run_pass(parts))
            for part in parts:
                part.cache.length += len(part.tokens)
        logits = np.concatenate(found[1:]) if len(found) > 2 else found[-1]
        return np.split(logits, np.cumsum([each.outputs for each in extensions]))[:-1]


def _split(extensions: Sequence[Extension], size: int) -> Iterator[list[Extension]]:
    parts: list[Extension] = []
    room = size
    for each in extensions:
        start, total = 0, len(each.tokens)
        while start < total:
            stop = min(total, start + room)
            outputs = max(0, stop - max(start, total - each.outputs))
            parts.append(Extension(each.cache, each.tokens[start:stop], outputs))
            room, start = room - (stop - start), stop
            if not room:
                yield parts
                parts, room = [], size
    if parts:
        yield parts


def tile_starts(owners: Sequence[int], most: int) -> list[int]:
    """The first row of each run of up to `most` tokens of one part, and the end of the last."""
    starts = [0]
    for row, (before, owner) in enumerate(pairwise(owners), 1):
        if owner != before or row - starts[-1] == most:
            starts.append(row)
    return [*starts, len(owners)]


def flatten(parts: Sequence[Extension]) -> tuple[list[int], list[int], list[int], list[int]]:
    """One row per token: the tokens, their positions, their parts, and which rows give logits."""
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    wanted: list[int] = []
    for index, part in enumerate(parts):
        tokens += part.tokens
        positions += range(part.cache.length, part.cache.length + len(part.tokens))
        owners += [index] * len(part.tokens)
        wanted += range(len(tokens) - part.outputs, len(tokens))
    return tokens, positions, owners, wanted
