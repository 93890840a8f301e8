"""Texts as a tree of tokens, in which every start that they share is computed once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Item = TypeVar("Item")


class Answer(NamedTuple):
    """A prompt and a continuation. The tokens from `start` on, which is at least 1, are scored.

    `packed` holds big-endian 32-bit ids: small, hashable, and in the order of the token lists.
    """

    packed: bytes
    start: int

    @classmethod
    def of(cls, tokens: Sequence[int], start: int) -> "Answer":
        return cls(np.array(tokens, ">u4").tobytes(), start)

    @property
    def tokens(self) -> Indices:
        return np.frombuffer(self.packed, ">u4").astype(np.int64)

    @property
    def length(self) -> int:
        return len(self.packed) // 4

    @property
    def scored(self) -> int:
        return self.length - self.start


def common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


@dataclass(frozen=True)
class Tree:
    """One row for each distinct start of the answers, in depth-first order.

    Attributes:
        tokens, positions: Each row's last token, and its place in the text.
        ends: The rows that continue a row are those from itself up to its end, which is not one.
        sources, targets: Each distinct prediction to score: after which row, and of which token.
        terms, owners: Each answer's log-probability sums the predictions `terms` that it owns.
    """

    tokens: Indices
    positions: Indices
    ends: Indices
    sources: Indices
    targets: Indices
    terms: Indices
    owners: Indices

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Tree":
        most = sum(answer.length for answer in answers)
        tokens, positions, ends = np.empty((3, most), np.int64)
        path = before = tokens[:0]
        size, predictions = 0, []
        for owner in sorted(range(len(answers)), key=lambda index: answers[index].packed[:-4]):
            text, start = answers[owner].tokens, answers[owner].start
            shared = common_length(before, inputs := text[:-1])
            new = np.arange(size, size := size + len(inputs) - shared)
            tokens[new], positions[new] = inputs[shared:], np.arange(shared, len(inputs))
            path, before = np.concatenate([path[:shared], new]), inputs
            ends[path] = size
            predictions.append([path[start - 1 :], text[start:], np.full(len(text) - start, owner)])
        sources, targets, owners = np.concatenate(predictions, axis=1)
        distinct, terms = np.unique(sources << 32 | targets, return_inverse=True)
        rows = tokens[:size], positions[:size], ends[:size]
        return cls(*rows, distinct >> 32, distinct & 0xFFFFFFFF, terms, owners)

    def visible(self) -> NDArray[np.bool_]:
        """Rows × rows: whether the first attends to the second."""
        rows = np.arange(len(self.tokens))
        return (rows <= rows[:, None]) & (rows[:, None] < self.ends)


def passes(
    items: Sequence[Item],
    answers_of: Callable[[Item], tuple[Answer, ...]],
    most_rows: int,
    fewest: int = 1,
) -> Iterator[list[Item]]:
    """Groups of alike items whose trees have about equal sizes, near `most_rows` at most.

    There are about `fewest` or more, if there are so many items.
    """
    ordered, sizes = sorted(items, key=answers_of), []
    last = np.empty(0, np.int64)
    for item in ordered:
        sizes.append(0)
        for answer in sorted(answers_of(item)):
            sizes[-1] += answer.length - common_length(last, last := answer.tokens)
    group: list[Item] = []
    rows, left = 0, sum(sizes)
    most_rows = max(1, min(most_rows, -(-left // fewest)))
    for item, size in zip(ordered, sizes, strict=True):
        fair = (rows + left) / -(-(rows + left) // most_rows) if size else np.inf
        if group and (rows + size / 2 > fair or rows + size > 1.25 * most_rows):
            yield group
            group, rows = [], 0
        group.append(item)
        rows, left = rows + size, left - size
    if group:
        yield group
