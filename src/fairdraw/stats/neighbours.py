"""What nearest neighbours say of samples: precision, recall and copying."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fairdraw.errors import UserError
from fairdraw.stats.estimate import Estimate

_NEIGHBOURS = 3
_SPLITS = 30


def distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    rows, columns = (each.reshape(len(each), -1).astype(float) for each in (rows, columns))
    rows, columns = rows - (centre := rows.mean(0)), columns - centre
    squares = np.square(rows).sum(1)[:, None] + np.square(columns).sum(1) - 2 * rows @ columns.T
    return np.sqrt(squares.clip(min=0))


def nearest(
    queries: np.ndarray, blocks: Iterable[np.ndarray], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's `count` least distances, rising, and their places among the blocks' rows."""
    least, places, seen = np.empty((len(queries), 0)), np.empty((len(queries), 0), int), 0
    for block in blocks:
        new = np.broadcast_to(
            np.arange(seen, seen := seen + len(block)), (len(queries), len(block))
        )
        least, places = np.hstack([least, distances(queries, block)]), np.hstack([places, new])
        kept = np.argpartition(least, min(count, seen) - 1, axis=1)[:, :count]
        least, places = (np.take_along_axis(each, kept, 1) for each in (least, places))
    order = least.argsort(1)
    return np.take_along_axis(least, order, 1), np.take_along_axis(places, order, 1)


def precision_and_recall(samples: ArrayLike, real: ArrayLike) -> tuple[Estimate, Estimate]:
    """The share of each set within the other's 3-neighbour balls (Kynkäänniemi et al., 1904.06991).

    Takes N×d and M×d features. Both depend on N and M, so compare only at equal sizes. Standard
    errors come from the gaps between random halves, as the balls are random too.
    """
    x, y = np.asarray(samples), np.asarray(real)
    if min(len(x), len(y)) < 2 * _NEIGHBOURS + 2:
        raise UserError(f"Need {2 * _NEIGHBOURS + 2} rows of each, not {len(x)} and {len(y)}.")
    across, own = distances(x, y), (distances(x, x), distances(y, y))

    def shares(*rows: np.ndarray) -> np.ndarray:
        ours, theirs = (
            np.partition(table[np.ix_(kept, kept)], _NEIGHBOURS)[:, _NEIGHBOURS]
            for table, kept in zip(own, rows, strict=True)
        )
        gaps = across[np.ix_(*rows)]
        return np.array([(gaps <= theirs).any(1).mean(), (ours >= gaps.T).any(1).mean()])

    rng, halved = np.random.default_rng(0), []
    for _ in range(_SPLITS):
        first, second = (np.array_split(rng.permutation(len(each)), 2) for each in (x, y))
        halved.append(shares(first[0], second[0]) - shares(first[1], second[1]))
    errors = np.sqrt(np.square(halved).mean(0)) / 2
    found = map(
        Estimate.normal, shares(np.arange(len(x)), np.arange(len(y))).tolist(), errors.tolist()
    )
    precision, recall = (
        Estimate(e.estimate, e.se, max(0, e.lower), min(1, e.upper)) for e in found
    )
    return precision, recall
