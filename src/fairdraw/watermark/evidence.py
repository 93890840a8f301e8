"""The scores of texts' tokens, with each context counted once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairdraw.watermark.scores import Ids, Scores, Words

_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Scored:
    """One text's evidence. For a text that owes nothing to the key, its bits are fair coins.

    Attributes:
        places: The indices of the tokens whose context is whole and new.
        words: Their scores, with any bit that is not in `counted` cleared.
        counted: The bits that count.
    """

    tokens: Ids
    places: NDArray[np.intp]
    words: Words
    counted: Words
    layers: int

    def bits(self) -> NDArray[np.uint8]:
        """The scores as places × layers."""
        return unpack(self.words, self.layers)

    @property
    def ones(self) -> int:
        return int(np.bitwise_count(self.words).sum())

    @property
    def coins(self) -> int:
        return int(np.bitwise_count(self.counted).sum())


def unpack(words: Words, layers: int) -> NDArray[np.uint8]:
    octets = words.astype(words.dtype.newbyteorder("<"))[:, None].view(np.uint8)
    return np.unpackbits(octets, axis=1, count=layers, bitorder="little")


def contexts_before(tokens: Ids, places: NDArray[np.intp], width: int) -> Ids:
    if not len(places):
        return np.empty((0, width), np.uint32)
    # As records, whole contexts are copied at once.
    records = np.ndarray(len(tokens) - width + 1, f"V{4 * width}", tokens.data, strides=(4,))
    return records[places - width].view(np.uint32).reshape(-1, width)


def new_places(tokens: Ids, ends: NDArray[np.intp], width: int) -> NDArray[np.intp]:
    """Where a context is whole and new to its own text. `ends` splits `tokens` into texts.

    Contexts are compared by a hash. Should two collide, a token goes unscored, and no more.
    """
    if (count := len(tokens) - width) <= 0:
        return np.empty(0, np.intp)
    lengths = np.diff(ends, prepend=0)
    hashes = np.repeat(np.arange(len(ends), dtype=np.uint64) * _MIXER, lengths)[width:]
    for offset in range(width):
        hashes ^= tokens[offset : offset + count]
        hashes *= _MIXER
    early = ((ends - lengths)[:, None] + np.arange(-width, 0)).ravel()
    hashes[early := early[(early >= 0) & (early < count)]] = 0
    # With its index in the low bits, one plain sort puts each context's first place first.
    low = np.uint64(2 ** count.bit_length() - 1)
    hashes &= ~low
    hashes |= np.arange(count, dtype=np.uint64)
    hashes.sort()
    new = np.ones(count, bool)
    new[hashes[1:][(hashes[1:] ^ hashes[:-1]) <= low] & low] = False
    new[early] = False
    return np.flatnonzero(new) + width


def score_tokens(scores: Scores, texts: Sequence[ArrayLike]) -> list[Scored]:
    """Score many texts' token ids in one go."""
    parts = [np.asarray(text, np.uint32) for text in texts]
    tokens, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
    places = new_places(tokens, ends, scores.width)
    contexts, chosen = contexts_before(tokens, places, scores.width), tokens[places]
    words, every = scores.at(contexts, chosen), np.full(len(places), scores.all_layers)
    found, first = [], 0
    for part, end, last in zip(
        parts, ends.tolist(), places.searchsorted(ends).tolist(), strict=True
    ):
        own, first = slice(first, last), last
        if (counted := scores.independent(contexts[own], chosen[own])) is None:
            counted = every[own]
        else:
            words[own] &= counted
        found.append(
            Scored(part, places[own] - (end - len(part)), words[own], counted, scores.layers)
        )
    return found
