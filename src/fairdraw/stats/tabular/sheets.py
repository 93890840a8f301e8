"""A table of labelled rows and perhaps another of the rest, with no row in both."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import polars as pl

from fairdraw.errors import UserError
from fairdraw.files.numbers import column, number_columns, without_totals
from fairdraw.files.tables import find_column, scan_table, table_errors
from fairdraw.stats.classes import is_null

log = logging.getLogger(__name__)

Table = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | Any

ROW = "__fairdraw_row"
# `plan` writes this column: a row's number, from 1, in the table that it was drawn from.
TABLE_ROW = "table_row"
# Larger tables do not come from spreadsheets.
_MOST_ROWS_WITH_TOTALS = 1_100_000


@dataclass(frozen=True)
class Sheet:
    """A table with its rows' numbers in the column `ROW`."""

    path: Path
    rows: pl.LazyFrame

    @classmethod
    def open(cls, table: Table, name: str) -> "Sheet":
        if isinstance(table, str | os.PathLike):
            name, rows = os.fspath(table), scan_table(table)
        elif isinstance(table, pl.DataFrame | pl.LazyFrame):
            rows = table.lazy()
        else:  # a pandas frame or a dictionary, with no need for Arrow
            lists = {str(key): [None if is_null(x) else x for x in table[key]] for key in table}
            rows = pl.LazyFrame(lists, strict=False)
        return cls(Path(name), rows.with_row_index(ROW, offset=1))

    @property
    def plain(self) -> pl.LazyFrame:
        return self.rows.drop(ROW)

    def collect(self, query: pl.LazyFrame) -> pl.DataFrame:
        with table_errors(self.path):
            return query.collect(engine="streaming")

    def find(self, name: str) -> str:
        try:
            return find_column(self.plain, name)
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from error

    def has(self, name: str) -> bool:
        with suppress(UserError):
            return bool(self.find(name))
        return False

    def expand(self, patterns: str | Sequence[str]) -> list[str]:
        """Column names, of which several may be given with commas or a `*`."""
        names, found = self.plain.collect_schema().names(), []
        for given in [patterns] if isinstance(patterns, str) else patterns:
            for each in [given] if self.has(given) else given.split(","):
                matches = [n for n in names if fnmatchcase(n.casefold(), each.strip().casefold())]
                found += matches if matches and not self.has(each) else [self.find(each)]
        return [*dict.fromkeys(found)]

    def numbers(self, name: str, required: bool = True) -> pl.Expr | None:
        """Unless `required`, None for a column that is not mostly numbers."""
        try:
            with table_errors(self.path):
                found = number_columns(self.plain, [name := self.find(name)], required=required)
        except UserError as error:
            known = str(self.path) in str(error)
            raise UserError(str(error) if known else f"{self.path}: {error}") from error
        return found.get(name)

    def text(self, name: str) -> pl.Expr:
        """Null where empty. A whole number reads alike whatever its type was."""
        if (kind := self.rows.collect_schema()[name := self.find(name)]).is_nested():
            raise UserError(f"The column {name!r} of {self.path} holds lists. Choose another.")
        cells = column(name).fill_nan(None) if kind.is_float() else column(name)
        text = cells.cast(pl.String).str.strip_chars().str.replace(r"^(-?\d+)\.0+$", "${1}")
        return pl.when(text != "").then(text)

    def refuse(self, name: str, bad: pl.Expr, problem: str) -> None:
        first = self.collect(self.rows.filter(bad).select(pl.col(ROW).min(), pl.len())).row(0)
        if first[1]:
            more = f" (and {first[1] - 1:,} more)" if first[1] > 1 else ""
            raise UserError(
                f"In data row {first[0]}{more} of {self.path}, the column {name!r} {problem}"
            )

    def without_totals(self, names: Sequence[str]) -> "Sheet":
        count = self.collect(self.rows.select(pl.len())).item()
        if not count:
            raise UserError(f"{self.path} has a header and no rows. Export the table again.")
        if count > _MOST_ROWS_WITH_TOTALS:
            return self
        found = (self.numbers(name, required=False) for name in {*names} if self.has(name))
        numbers = [each for each in found if each is not None]
        return replace(self, rows=without_totals(self.rows, numbers, count)[0])


def _keys(first: Sheet, second: Sheet, name: str | None) -> tuple[str, pl.Expr, pl.Expr] | None:
    if name is None and first.has(TABLE_ROW) and not second.has(TABLE_ROW):
        return TABLE_ROW, first.text(TABLE_ROW), pl.col(ROW).cast(pl.String)
    if name is None and not (first.has("id") and second.has("id")):
        return None
    return name or "id", first.text(name or "id"), second.text(name or "id")


def _same_predictions(
    first: Sheet, second: Sheet, keys: tuple[pl.Expr, pl.Expr], prediction: str
) -> bool:
    if not first.has(prediction):
        return True
    pairs = []
    for sheet, key in zip((first, second), keys, strict=True):
        value = sheet.numbers(prediction, required=False)
        value = sheet.text(prediction).str.to_lowercase() if value is None else value
        pairs.append(sheet.rows.select(key=key, value=value))
    both = second.collect(pairs[1].join(pairs[0], on="key"))
    ours, theirs = both["value"], both["value_right"]
    if ours.dtype == theirs.dtype == pl.Float64:  # a spreadsheet may have rounded them
        return not ((ours - theirs).abs() > 0.006 * (1 + ours.abs())).any()
    return not (ours.cast(pl.String) != theirs.cast(pl.String)).any()


def without_repeats(first: Sheet, second: Sheet, id: str | None, prediction: str) -> list[Sheet]:
    """The rows of `first` leave `second`, and take from it any columns that they lack."""
    if not (found := _keys(first, second, id)):
        return [first, second]
    name, ours, theirs = found
    if not _same_predictions(first, second, (ours, theirs), prediction):
        if id is None and name != TABLE_ROW:  # two tables that are each numbered from 1
            return [first, second]
        raise UserError(
            f"Rows of {first.path} and {second.path} with the same {name} have different "
            "predictions. Give the table that the rows were taken from, unchanged."
        )
    first.refuse(name, ours.is_duplicated() & ours.is_not_null(), "repeats. Keep each row once.")
    known = theirs.is_in(first.collect(first.rows.select(ours)).to_series().implode())
    again = second.collect(second.rows.filter(known).with_columns(theirs.alias(ROW)))
    if len(again):
        log.info("%d rows are in both tables, by their %s. They count once.", len(again), name)
    lacking = [each for each in again.columns if each != ROW and not first.has(each)]
    extra = again.unique(ROW, keep="first").select(
        *map(column, lacking), pl.col(ROW).alias("__key")
    )
    joined = first.rows.with_columns(ours.alias("__key")).join(
        extra.lazy(), on="__key", how="left", maintain_order="left"
    )
    rest = second.rows.filter(~known.fill_null(False))
    return [replace(first, rows=joined.drop("__key")), replace(second, rows=rest)]
