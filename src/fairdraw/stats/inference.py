"""Prediction-powered inference on arrays.

Each function takes true `labels`, the `predictions` for those same rows, and the
`unlabelled_predictions` for the other rows. The labelled rows must be a random sample, and the
predictor must not have been trained on their labels: see `cross_fit` if it has to be.
"""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from fairdraw.errors import UserError, require_choice
from fairdraw.stats.arrays import Data, Options, as_numbers, stack
from fairdraw.stats.equations import FAMILIES, Equation
from fairdraw.stats.outcomes import choose_counted, difference
from fairdraw.stats.results import Corrected, as_level
from fairdraw.stats.sample import Mean, Quantile, Root, correct

System = tuple[ArrayLike, ArrayLike, ArrayLike | None]


def mean(
    labels: ArrayLike,
    predictions: ArrayLike,
    unlabelled_predictions: ArrayLike | None,
    *,
    level: float = 0.95,
    positive: object = None,
    **options: Unpack[Options],
) -> Corrected:
    """The mean of numbers, or the share of a class, which the result's `name` gives.

    Args:
        positive: The class to count. Of two it is by default the yes, or the one that high
            predictions go with.
    """
    data = Data(labels, predictions, unlabelled_predictions, options)
    return correct(data.single(positive), Mean(), data.method, as_level(level))[0]


def shares(
    labels: ArrayLike,
    predictions: ArrayLike,
    unlabelled_predictions: ArrayLike | None,
    *,
    level: float = 0.95,
    classes: Sequence[object] | None = None,
    **options: Unpack[Options],
) -> dict[str, Corrected]:
    """Each class's share. Each is tuned on its own, so they need not sum to exactly 1.

    Args:
        predictions: Classes, or rows × classes of probabilities.
        classes: The class of each column of probabilities; by default 0, 1, 2 and so on.
    """
    axes = 2 if np.ndim(predictions) == 2 else 1
    data = Data(labels, predictions, unlabelled_predictions, options, axes)
    samples = data.samples(data.outcome(as_classes=True, columns=classes).every_class())
    return {
        str(sample.counted): correct(sample, Mean(), data.method, as_level(level))[0]
        for sample in samples
    }


def quantile(
    labels: ArrayLike,
    predictions: ArrayLike,
    unlabelled_predictions: ArrayLike | None,
    q: float = 0.5,
    *,
    level: float = 0.95,
    **options: Unpack[Options],
) -> Corrected:
    """The least value with a share `q` at or below it. `se` is from the 95% interval's width."""
    data = Data(labels, predictions, unlabelled_predictions, options)
    return correct(data.single(), Quantile(q), data.method, as_level(level))[0]


def regression(
    x: ArrayLike,
    labels: ArrayLike,
    predictions: ArrayLike,
    unlabelled_x: ArrayLike | None,
    unlabelled_predictions: ArrayLike | None,
    *,
    family: str | Equation = "linear",
    names: Sequence[str] | None = None,
    level: float = 0.95,
    positive: object = None,
    **options: Unpack[Options],
) -> list[Corrected]:
    """The coefficients that the regression would have if every row had its true label.

    Args:
        x: Rows × terms. No intercept is added.
        family: "linear", "logistic", "poisson", or an `Equation` of your own.
    """
    if isinstance(family, str):
        require_choice("--family", family, FAMILIES)
        family = FAMILIES[family]
    data = Data(labels, predictions, unlabelled_predictions, options)
    known = as_numbers(x, "x", data.labelled, axes=2)
    terms = stack(known, as_numbers(unlabelled_x, "unlabelled_x", data.unlabelled, axes=2), "x")
    return correct(data.single(positive, terms), Root(family, names), data.method, as_level(level))


def paired(
    first: System,
    second: System,
    *,
    level: float = 0.95,
    positive: object = None,
    **options: Unpack[Options],
) -> Corrected:
    """How far one system's mean is above another's on the same rows.

    Each is a tuple of labels, predictions and unlabelled predictions.
    """
    one, other = (Data(*system, options) for system in (first, second))
    if (one.labelled, one.unlabelled) != (other.labelled, other.unlabelled):
        raise UserError("The two systems must have the same labelled and unlabelled rows.")
    values = difference(
        *(choose_counted(data.outcome(positive is not None), positive) for data in (one, other))
    )
    return correct(next(one.samples([values])), Mean("difference"), one.method, as_level(level))[0]
