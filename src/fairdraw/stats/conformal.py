"""Split conformal prediction: an interval or a set for each new row."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairdraw.errors import UserError
from fairdraw.files.names import listing
from fairdraw.stats.arrays import Data, as_array, as_numbers, numbered
from fairdraw.stats.design import Codes, Floats
from fairdraw.stats.outcomes import Outcome
from fairdraw.stats.results import as_level

log = logging.getLogger(__name__)


class Cutoff(NamedTuple):
    """The score that a new row's stays within, from so many calibration `rows`; or infinity."""

    group: str | None
    label: str | None
    rows: int
    threshold: float


@dataclass(frozen=True)
class Intervals:
    lower: Floats
    upper: Floats
    cutoffs: list[Cutoff]


@dataclass(frozen=True)
class Sets:
    """`included` is rows × classes."""

    classes: list[str]
    included: NDArray[np.bool_]
    cutoffs: list[Cutoff]

    @property
    def sets(self) -> list[list[str]]:
        names = np.array(self.classes, object)
        return [names[row].tolist() for row in self.included]


class Groups(NamedTuple):
    """Each row's index into `names`, calibration rows first."""

    names: Sequence[str | None]
    codes: Codes


def _exact(level: float) -> Fraction:
    """As typed: in floating point, 20 × 0.9 could round up to the next rank."""
    return Fraction(f"{as_level(level):.12f}")


def conformal_threshold(scores: ArrayLike, level: float = 0.95) -> float:
    """The value that another such score stays at or below with chance `level` or more."""
    values = as_numbers(scores, "scores")
    rank = math.ceil((len(values) + 1) * _exact(level))
    return float(np.partition(values, rank - 1)[rank - 1]) if rank <= len(values) else math.inf


def _cutoffs(
    scores: Floats, cells: Codes, names: Sequence[tuple[str | None, str | None]], level: float
) -> list[Cutoff]:
    ends = np.bincount(cells, minlength=len(names)).cumsum()
    parts = np.split(scores[np.argsort(cells, kind="stable")], ends[:-1])
    found = [
        Cutoff(*name, len(part), conformal_threshold(part, level))
        for name, part in zip(names, parts, strict=True)
    ]
    if short := [each for each in found if math.isinf(each.threshold)]:
        counts = (
            " ".join(filter(None, (each.group, each.label, f"has {each.rows}"))) for each in short
        )
        log.warning(
            "A level of %g needs %d calibration rows, and %s%s. Nothing can be ruled out there, so "
            "the result is unbounded.",
            as_level(level),
            math.ceil(_exact(level) / (1 - _exact(level))),
            "the table " if names == [(None, None)] else "",
            listing(counts),
        )
    return found


def intervals_for(outcome: Outcome, groups: Groups, level: float) -> Intervals:
    known, new = np.split(outcome.predictions, [count := len(outcome.labels)])
    names = [(name, None) for name in groups.names]
    cutoffs = _cutoffs(np.abs(outcome.labels - known), groups.codes[:count], names, level)
    margins = np.array([each.threshold for each in cutoffs])[groups.codes[count:]]
    return Intervals(new - margins, new + margins, cutoffs)


def sets_for(outcome: Outcome, groups: Groups, level: float, per_class: bool) -> Sets:
    assert outcome.classes
    names, count = outcome.classes.names, len(outcome.labels)
    if outcome.is_score and len(names) != 2:
        raise UserError(
            f"One column of probabilities serves two classes, and there are {listing(names)}. "
            "Give a column for each class."
        )
    chances = np.stack([each.predictions for each in outcome.every_class()], 1)
    truth = outcome.labels.astype(np.intp)
    scores, cells = 1 - chances[np.arange(count), truth], groups.codes[:count]
    labels: Sequence[str | None] = names if per_class else [None]
    cells = cells * len(labels) + truth * per_class
    cutoffs = _cutoffs(scores, cells, [(g, each) for g in groups.names for each in labels], level)
    thresholds = np.reshape([each.threshold for each in cutoffs], (-1, len(labels)))
    included = 1 - chances[count:] <= thresholds[groups.codes[count:]]
    # An empty set is of no use, and the likeliest class only adds to the coverage.
    empty = np.flatnonzero(~included.any(1))
    included[empty, chances[count:][empty].argmax(1)] = True
    return Sets(names, included, cutoffs)


def _groups(data: Data, groups: ArrayLike | None, new_groups: ArrayLike | None) -> Groups:
    if groups is None and new_groups is None:
        return Groups([None], np.zeros(data.labelled + data.unlabelled, np.intp))
    sides = (
        as_array(groups, "groups", data.labelled),
        as_array(new_groups, "new_groups", data.unlabelled),
    )
    names, codes = numbered(np.concatenate([side for side in sides if len(side)]), "groups")
    return Groups([str(name) for name in names], codes)


def conformal_intervals(
    labels: ArrayLike,
    predictions: ArrayLike,
    new_predictions: ArrayLike,
    *,
    level: float = 0.95,
    groups: ArrayLike | None = None,
    new_groups: ArrayLike | None = None,
) -> Intervals:
    """Intervals that hold a new row's label with chance `level` or more, within each group."""
    data = Data(
        as_numbers(labels, "labels"),
        as_numbers(predictions, "predictions"),
        as_numbers(new_predictions, "new_predictions"),
        {},
    )
    return intervals_for(data.outcome(as_classes=False), _groups(data, groups, new_groups), level)


def conformal_sets(
    labels: ArrayLike,
    probabilities: ArrayLike,
    new_probabilities: ArrayLike,
    *,
    level: float = 0.95,
    classes: Sequence[object] | None = None,
    per_class: bool = False,
    groups: ArrayLike | None = None,
    new_groups: ArrayLike | None = None,
) -> Sets:
    """Sets that hold a new row's class with chance `level` or more.

    Args:
        probabilities: Rows × classes, or for two classes the probability of the yes.
        classes: The class of each column; by default 0, 1, 2 and so on.
        per_class: Keep that chance for the rows of each true class, and not only on average.
    """
    data = Data(
        labels, probabilities, new_probabilities, {}, 2 if np.ndim(probabilities) == 2 else 1
    )
    outcome = data.outcome(as_classes=True, columns=classes)
    return sets_for(outcome, _groups(data, groups, new_groups), level, per_class)
