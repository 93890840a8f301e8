"""From users' lists, arrays and series to a checked `Sample`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairdraw.errors import UserError, require_choice
from fairdraw.stats.classes import Classes, fold, is_null
from fairdraw.stats.design import Codes, Floats, Rows
from fairdraw.stats.fits import Method
from fairdraw.stats.outcomes import Outcome, Values, choose_counted
from fairdraw.stats.sample import Sample

Array = NDArray[Any]

LARGEST = 1e100


class Options(TypedDict, total=False):
    """The options of every estimating function.

    Attributes:
        lam: A fixed weight λ for the predictions: 1 is the original method, and 0 ignores them. By
            default it is tuned.
        interval: "default", which is built for few labels, or "normal", the textbook's.
        target: "population", from which the rows were drawn, or "rows", the given rows themselves.
        weights, unlabelled_weights: Sampling weights. If only the labelled rows have them, they are
            1 over each one's chance of being labelled.
        strata, unlabelled_strata: Parts of the data that were labelled at different rates.
        clusters, unlabelled_clusters: Rows of one cluster need not be independent.
        ids, unlabelled_ids: Unlabelled rows with a labelled row's id are left out.
    """

    lam: float | None
    interval: str
    target: str
    weights: ArrayLike | None
    unlabelled_weights: ArrayLike | None
    strata: ArrayLike | None
    unlabelled_strata: ArrayLike | None
    clusters: ArrayLike | None
    unlabelled_clusters: ArrayLike | None
    ids: ArrayLike | None
    unlabelled_ids: ArrayLike | None


def as_method(lam: float | None = None, interval: str = "default") -> Method:
    require_choice("--interval", interval, ("default", "normal"))
    if lam is not None and not abs(lam) < LARGEST:
        raise UserError(f"--lambda must be a finite number, not {lam}.")
    return Method(lam, normal=interval == "normal")


def is_finite_target(target: str) -> bool:
    require_choice("--target", target, ("population", "rows"))
    return target == "rows"


def as_array(values: ArrayLike | None, name: str, size: int | None = None, axes: int = 1) -> Array:
    try:
        array = np.asarray([] if values is None else values)
    except ValueError as error:
        raise UserError(f"The rows of `{name}` differ in length.") from error
    if array.ndim == 2 and axes == 1 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 1 and axes == 2:
        array = array[:, None]
    if array.ndim != axes:
        wanted = "a value for each row" if axes == 1 else "rows × columns"
        raise UserError(f"`{name}` must hold {wanted}, and has the shape {array.shape}.")
    if size is not None and len(array) != size:
        raise UserError(f"`{name}` has {len(array):,} rows where {size:,} are needed.")
    return array


def to_numbers(array: Array) -> Floats | None:
    """None if some value is a word."""
    try:
        return array.astype(float, copy=False)
    except (ValueError, TypeError):
        pass
    try:
        values = [float(each) if fold(each) else math.nan for each in array.ravel().tolist()]
    except (ValueError, TypeError):
        return None
    return np.reshape(values, array.shape)


def require_finite(values: Floats | None, name: str) -> Floats:
    if values is None:
        raise UserError(f"`{name}` must hold numbers.")
    if values.size and not -LARGEST < values.min() <= values.max() < LARGEST:
        row = np.argwhere(~(np.abs(values) < LARGEST))[0, 0]
        raise UserError(
            f"`{name}[{row}]` is missing or infinite. Fill it in, or leave its row out."
        )
    return values


def as_numbers(
    values: ArrayLike | None, name: str, size: int | None = None, axes: int = 1
) -> Floats:
    return require_finite(to_numbers(as_array(values, name, size, axes)), name)


def as_codes(array: Array, classes: Classes, name: str) -> Floats:
    spellings, places = np.unique(array.astype(str), return_inverse=True)
    return require_finite(np.array([classes.code(each) for each in spellings], float)[places], name)


def distinct(array: Array) -> list[Any]:
    return [*dict.fromkeys(array.tolist() if array.dtype == object else np.unique(array).tolist())]


def stack(first: Floats, second: Floats, name: str) -> Floats:
    if len(second) and first.shape[1:] != second.shape[1:]:
        raise UserError(f"`{name}` has other columns for labelled than for unlabelled rows.")
    return np.concatenate([first, second]) if len(second) else first


def numbered(values: Array, name: str) -> tuple[Array, Codes]:
    """The distinct values, and each row's index among them."""
    for row in np.flatnonzero([*map(is_null, values)] if values.dtype.kind in "Of" else []):
        raise UserError(f"`{name}` has no value for row {row}. Fill it in.")
    return np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)


class Data:
    """The three arrays of an estimate and its options, checked."""

    def __init__(
        self,
        labels: ArrayLike,
        predictions: ArrayLike,
        unlabelled_predictions: ArrayLike | None,
        options: Options,
        axes: int = 1,
    ) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"Unknown options: {', '.join(sorted(unknown))}")
        self.method = as_method(options.get("lam"), options.get("interval", "default"))
        self._options = options
        self._labels = as_array(labels, "labels")
        self._sides = {
            "predictions": as_array(predictions, "predictions", len(self._labels), axes),
            "unlabelled_predictions": as_array(
                unlabelled_predictions, "unlabelled_predictions", axes=axes
            ),
        }
        self.labelled, self.unlabelled = map(len, self._sides.values())

    def _numbers(self) -> Floats | None:
        sides = {name: to_numbers(side) for name, side in self._sides.items()}
        if any(side is None for side in sides.values()):
            return None
        first, second = (require_finite(side, name) for name, side in sides.items())
        return stack(first, second, "predictions")

    def outcome(self, as_classes: bool, columns: Sequence[object] | None = None) -> Outcome:
        """`columns` names the classes, if there is a prediction for each."""
        labels, predictions = to_numbers(self._labels), self._numbers()
        if labels is not None and predictions is not None and not as_classes:
            return Outcome(require_finite(labels, "labels"), predictions)
        spellings = distinct(self._labels)
        if predictions is not None and predictions.ndim == 2:
            columns = range(predictions.shape[1]) if columns is None else columns
            return Outcome.by_column(
                Classes([*columns, *spellings]), columns, self._labels_as, predictions
            )
        if predictions is not None and not (labels is not None and np.all(predictions % 1 == 0)):
            classes = Classes(spellings)
            return Outcome(self._labels_as(classes), predictions, classes)
        guesses = [each for side in self._sides.values() for each in distinct(side)]
        (classes := Classes([*spellings, *guesses])).require_shared(spellings, guesses)
        codes = [as_codes(side, classes, name) for name, side in self._sides.items()]
        return Outcome(self._labels_as(classes), np.concatenate(codes), classes, coded=True)

    def _labels_as(self, classes: Classes) -> Floats:
        return as_codes(self._labels, classes, "labels")

    def single(self, positive: object = None, x: Floats | None = None) -> Sample:
        outcome = self.outcome(as_classes=positive is not None)
        return next(self.samples([choose_counted(outcome, positive)], x))

    def samples(self, columns: Iterable[Values], x: Floats | None = None) -> Iterator[Sample]:
        rows, names = self._rows()
        ids, kept = self._both("ids"), None
        if ids is not None:
            kept = self._first_appearances(numbered(ids, "ids")[1])
        for labels, predictions, counted in columns:
            sample = Sample(rows, labels, predictions, counted, x, names)
            yield sample if kept is None else sample.take(kept)

    def _first_appearances(self, ids: Codes) -> Codes:
        if len(np.unique(known := ids[: self.labelled])) < self.labelled:
            raise UserError("Two labelled rows have one id. Keep one, or give the ids as clusters.")
        again = np.isin(ids, known)
        again[: self.labelled] = False
        return np.flatnonzero(~again)

    def _both(self, name: str) -> Array | None:
        first, second = self._options.get(name), self._options.get(f"unlabelled_{name}")
        if first is None and second is None:
            return None
        known = as_array(first, name, self.labelled)  # type: ignore[arg-type]
        if second is None and (name == "weights" or not self.unlabelled):
            return known
        others = as_array(second, f"unlabelled_{name}", self.unlabelled)  # type: ignore[arg-type]
        return np.concatenate([known, others])

    def _rows(self) -> tuple[Rows, Array | None]:
        finite = is_finite_target(self._options.get("target", "population"))
        rows, names = Rows(self.labelled, self.labelled + self.unlabelled, finite=finite), None
        if (given := self._both("weights")) is not None:
            if len(weights := as_numbers(given, "weights")) and weights.min() <= 0:
                raise UserError("Weights must be above 0. Leave out the rows that are not.")
            rows = replace(rows, weights=weights)
        if (strata := self._both("strata")) is not None:
            rows = replace(rows, strata=numbered(strata, "strata")[1])
        if (clusters := self._both("clusters")) is not None:
            names, codes = numbered(clusters, "clusters")
            rows = replace(rows, clusters=codes)
        return rows, names
