"""A table's columns of labels and predictions, as expressions that give numbers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from fairdraw.errors import UserError
from fairdraw.stats.arrays import LARGEST
from fairdraw.stats.classes import MAX_CLASSES, Classes, classes_of_columns, fold
from fairdraw.stats.tabular.sheets import Sheet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutcomeColumns:
    """`labels` is for the first sheet, and `predictions` has a list for each. See `Outcome`."""

    labels: pl.Expr
    predictions: list[list[pl.Expr]]
    classes: Classes | None
    coded: bool


def _spellings(sheet: Sheet, name: str) -> list[str]:
    found = sheet.rows.select(sheet.text(name).alias("text")).drop_nulls().unique().sort("text")
    return sheet.collect(found.head(10 * MAX_CLASSES)).to_series().to_list()


def _as_codes(sheet: Sheet, name: str, classes: Classes) -> pl.Expr:
    codes = {spelling: float(classes.code(spelling)) for spelling in _spellings(sheet, name)}
    return (
        sheet.text(name).replace_strict(codes, default=None, return_dtype=pl.Float64).fill_nan(None)
    )


def _numbers(sheets: Sequence[Sheet], name: str) -> list[pl.Expr] | None:
    found = [sheet.numbers(name, required=False) for sheet in sheets]
    numbers = [each for each in found if each is not None]
    return numbers if len(numbers) == len(sheets) else None


def _required(sheet: Sheet, name: str) -> pl.Expr:
    numbers = sheet.numbers(name)
    assert numbers is not None
    return numbers


def _are_whole(sheets: Sequence[Sheet], numbers: Sequence[pl.Expr]) -> bool:
    pairs = zip(sheets, numbers, strict=True)
    return all(s.collect(s.rows.select((each % 1 == 0).all())).item() for s, each in pairs)


def outcome_columns(
    sheets: Sequence[Sheet], label: str, names: Sequence[str], as_classes: bool, fill: bool
) -> OutcomeColumns:
    """With no `names`, every prediction is 0."""
    first = sheets[0]
    labels = None if as_classes or len(names) > 1 else first.numbers(label, required=False)
    scores = _numbers(sheets, names[0]) if names else [pl.lit(0.0)] * len(sheets)
    classes, coded = None, False
    if len(names) > 1:
        spellings = _spellings(first, label)
        classes = Classes([*(columns := classes_of_columns(names, spellings)), *spellings])
        names = [name for _, name in sorted(zip(map(classes.code, columns), names, strict=True))]
        predictions = [[_required(sheet, name) for name in names] for sheet in sheets]
    elif labels is not None and scores:
        predictions = [[each] for each in scores]
    elif scores and not (names and _numbers([first], label) and _are_whole(sheets, scores)):
        classes, predictions = Classes(_spellings(first, label)), [[each] for each in scores]
    else:
        spellings = _spellings(first, label)
        guesses = [each for sheet in sheets for each in _spellings(sheet, names[0])]
        (classes := Classes([*spellings, *guesses])).require_shared(spellings, guesses)
        predictions, coded = [[_as_codes(sheet, names[0], classes)] for sheet in sheets], True
    if classes and not any(map(fold, _spellings(first, label))):
        raise UserError(f"The column {label!r} of {first.path} has no labels. Label some rows.")
    labels = _as_codes(first, label, classes) if classes or labels is None else labels  # type: ignore[arg-type]
    first.refuse(label, labels.abs() >= LARGEST, "is infinite. Correct or empty the cell.")
    for index, name in enumerate(names):
        own = _checked(sheets, name, [each[index] for each in predictions], fill, coded)
        for each, checked in zip(predictions, own, strict=True):
            each[index] = checked
    return OutcomeColumns(labels, predictions, classes, coded)


def _checked(
    sheets: Sequence[Sheet], name: str, values: list[pl.Expr], fill: bool, coded: bool
) -> list[pl.Expr]:
    pairs = list(zip(sheets, values, strict=True))
    if fill:
        every = pl.concat([sheet.rows.select(value=each) for sheet, each in pairs])
        counts = every.select(mean=pl.col("value").mean(), gaps=pl.col("value").null_count())
        mean, gaps = sheets[-1].collect(counts).row(0)
        if gaps:
            log.info("%d rows have no prediction in %r, and get a neutral one.", gaps, name)
        pairs = [(sheet, each.fill_null(-1.0 if coded else mean or 0.0)) for sheet, each in pairs]
    for sheet, each in pairs:
        problem = (
            "has no finite prediction. Fill it in, or for `estimate` pass --fill-missing, which "
            "keeps the interval valid."
        )
        sheet.refuse(name, ~(each.abs() < LARGEST).fill_null(False), problem)
    return [each for _, each in pairs]
