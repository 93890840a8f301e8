"""Labels and predictions as read, and the numbers to average that they give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairdraw.errors import UserError
from fairdraw.files.names import listing
from fairdraw.stats.classes import Classes
from fairdraw.stats.design import Floats
from fairdraw.stats.means import is_binary


class Values(NamedTuple):
    """`counted` is the class that 1 stands for, if labels can only be 0 or 1."""

    labels: Floats
    predictions: Floats
    counted: str | None


@dataclass(frozen=True)
class Outcome:
    """With `classes`, labels are indices into them.

    Predictions are then indices too if `coded`, or a column for each class, or else one score.
    """

    labels: Floats
    predictions: Floats
    classes: Classes | None = None
    coded: bool = False

    @classmethod
    def by_column(
        cls,
        classes: Classes,
        columns: Sequence[object],
        labels: Callable[[Classes], Floats],
        predictions: Floats,
    ) -> "Outcome":
        if not len(classes.names) == len(columns) == predictions.shape[1]:
            raise UserError(
                f"There are {predictions.shape[1]} columns of predictions for the classes "
                f"{listing(classes.names)}. Give one for each, and name them with `classes`."
            )
        order = np.argsort([classes.code(each) for each in columns])
        return cls(labels(classes), predictions[:, order], classes)

    @property
    def is_score(self) -> bool:
        return not self.coded and self.predictions.ndim == 1

    def favoured(self) -> int:
        """Of two classes, the one that a high score stands for."""
        assert self.classes
        if self.classes.is_pair or not self.is_score or len(np.unique(self.labels)) < 2:
            return len(self.classes.names) - 1
        known = self.predictions[: len(self.labels)]
        return int(known[self.labels == 1].mean() >= known[self.labels == 0].mean())

    def of_class(self, code: int) -> Values:
        assert self.classes
        if self.coded:
            predictions = (self.predictions == code).astype(float)
        elif not self.is_score:
            predictions = self.predictions[:, code]
        elif len(self.classes.names) == 2 and code != self.favoured():
            predictions = 1 - self.predictions
        else:
            predictions = self.predictions
        return Values((self.labels == code).astype(float), predictions, self.classes.names[code])

    def every_class(self) -> Iterator[Values]:
        assert self.classes
        if self.is_score and len(self.classes.names) > 2:
            raise self.too_many()
        return map(self.of_class, range(len(self.classes.names)))

    def too_many(self) -> UserError:
        assert self.classes
        counts = np.bincount(self.labels.astype(int), minlength=len(self.classes.names))
        found = (
            f"{name} ({count:,})" for name, count in zip(self.classes.names, counts, strict=True)
        )
        return UserError(
            f"One number is to be estimated, and there are the classes {listing(found)}. Mend any "
            "that is a slip, or name the one to count with --class (`positive` in Python)."
        )


def choose_counted(outcome: Outcome, positive: object = None) -> Values:
    """The numbers themselves, or whether each row is of one class."""
    if not (classes := outcome.classes):
        binary = is_binary(outcome.labels)
        return Values(outcome.labels, outcome.predictions, "1" if binary else None)
    if positive is not None:
        return outcome.of_class(classes.choose(positive))
    if len(classes.names) > 2:
        raise outcome.too_many()
    return outcome.of_class(outcome.favoured())


def difference(first: Values, second: Values) -> Values:
    return Values(first.labels - second.labels, first.predictions - second.predictions, None)
