"""Guessing the next token from what followed the same tokens earlier in the text."""

from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_KEY = 4
_LONGEST_MATCH = 16


class Match(NamedTuple):
    """`token` came after an earlier copy of the text's last `length` tokens."""

    token: int
    length: int


class Lookup:
    """An index of one growing text."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def index(self, tokens: Sequence[int]) -> None:
        """Take in the text so far, which must never be taken back."""
        for place in range(self._indexed, len(tokens)):
            for size in range(1, min(place, _LONGEST_KEY) + 1):
                self._followers[tuple(tokens[place - size : place])] = place
        self._indexed = max(self._indexed, len(tokens))

    def find(self, tokens: Sequence[int]) -> Match | None:
        """The latest of the best matches. `tokens` may run on past the indexed text."""
        for size in reversed(range(1, min(len(tokens), _LONGEST_KEY) + 1)):
            if place := self._followers.get(tuple(tokens[-size:])):
                most = min(place, _LONGEST_MATCH)
                while size < most and tokens[place - size - 1] == tokens[-size - 1]:
                    size += 1
                return Match(tokens[place], size)
        return None
