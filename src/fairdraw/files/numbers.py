"""A table's columns as numbers, however they are spelled. Importing this imports Polars."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fairdraw.errors import UserError
from fairdraw.files.layout import MISSING

log = logging.getLogger(__name__)

HABIT_ROWS = 1000
MIN_PATTERN_ROWS = 10
# The minus sign, and the full-width forms that East Asian keyboards type.
_SIGNS = {"−": "-"} | {chr(ord(each) + 0xFEE0): each for each in "0123456789.+-"}


class _Tally(NamedTuple):
    """How many cells are not missing, and how many of them each reading understands."""

    present: int
    plain: int
    point: int
    comma: int

    @property
    def mostly_numbers(self) -> bool:
        return 2 * max(self.point, self.comma) > self.present


def column(name: str) -> pl.Expr:
    """The column called `name`, which `pl.col` would read as a pattern if it were `*`."""
    is_pattern = name == "*" or name.startswith("^")
    return pl.selectors.by_name(name).as_expr() if is_pattern else pl.col(name)


def as_numbers(table: pl.LazyFrame, name: str) -> pl.Expr:
    """The column `name` as Float64, null where missing. Any other word is a `UserError`."""
    return number_columns(table, [name], required=True)[name]


def number_columns(
    table: pl.LazyFrame, names: Sequence[str], *, required: bool = False
) -> dict[str, pl.Expr]:
    """Like `as_numbers` for each of `names` that is mostly numbers, or for all if `required`."""
    schema = table.collect_schema()
    found = {}
    for name in names:
        if schema[name].is_numeric() or (required and schema[name] in (pl.Boolean, pl.Null)):
            found[name] = column(name).cast(pl.Float64)
        elif required and schema[name] != pl.String:
            raise UserError(f"Column {name!r} holds {schema[name]}, not numbers. Choose another.")
    if texts := [name for name in names if schema[name] == pl.String]:
        found |= _parse_texts(table, texts, required)
    return {name: found[name].fill_nan(None).alias(name) for name in names if name in found}


def without_totals(
    table: pl.LazyFrame, numbers: Iterable[pl.Expr], rows: int
) -> tuple[pl.LazyFrame, int]:
    """The table and its number of rows, less a last row that sums the others' `numbers`."""
    last, others = pl.all().last(), pl.all().sum() - pl.all().last()
    # Totals are often rounded. Few rows, or zeros, can add up by chance.
    ratios = table.select(numbers).select(others / last).collect().to_numpy().ravel()
    ratios = ratios[~np.isnan(ratios)]
    if rows < MIN_PATTERN_ROWS or not len(ratios) or not np.allclose(ratios, 1, rtol=1e-4):
        return table, rows
    log.warning("Dropped the last row, which holds the totals of the others.")
    return table.head(rows - 1), rows - 1


def _parse_texts(table: pl.LazyFrame, names: list[str], required: bool) -> dict[str, pl.Expr]:
    habits = _decimal_marks(table)
    found = {}
    if "," not in habits:
        # Most columns are plain, and a cast costs far less than the patterns do.
        cells = pl.selectors.by_name(names).as_expr()
        failed = cells.cast(pl.Float64, strict=False).null_count() - cells.null_count()
        failures = table.select(failed).collect().row(0, named=True)
        found = {name: column(name).cast(pl.Float64) for name in names if not failures[name]}
    for name, tally in _tally(table, [name for name in names if name not in found]).items():
        if not (required or tally.mostly_numbers):
            continue
        text = _trim(column(name))
        if tally.point != tally.comma:
            mark = "." if tally.point > tally.comma else ","
        elif len(habits) == 1:
            (mark,) = habits
        else:
            mark = "."
            if tally.point > tally.plain:
                unclear = (_read(text, ".") != _read(text, ",")) & text.str.contains(",")
                problem = "where the comma could mark decimals or thousands"
                _refuse_any(table, name, unclear, problem, "Write 1234 or 1.234, without a comma.")
        found[name] = _read(text, mark)
        if max(tally.point, tally.comma) < tally.present:
            stray = found[name].is_null() & _is_present(text)
            remedy = "Correct or empty the cell, or choose other columns."
            _refuse_any(table, name, stray, "which is not a number like the others", remedy)
    return found


def _decimal_marks(table: pl.LazyFrame) -> set[str]:
    """The decimal marks that the first rows prove. They settle a column of values like 1,234."""
    head = table.select(pl.selectors.string()).head(HABIT_ROWS).collect()
    cells = pl.DataFrame({"text": pl.concat(head.get_columns())})
    cells = cells.with_columns(column=pl.int_range(pl.len()) // max(1, head.height))
    counts = cells.group_by("column").agg(*_counts(pl.col("text"))).drop("column")
    tallies = [_Tally(*row) for row in counts.rows()]
    return {
        "." if tally.point > tally.comma else ","
        for tally in tallies
        if tally.mostly_numbers and tally.point != tally.comma
    }


def _tally(table: pl.LazyFrame, names: list[str]) -> dict[str, _Tally]:
    if not names:
        return {}
    counts = table.select(pl.struct(*_counts(column(name))).alias(name) for name in names)
    return {name: _Tally(**row) for name, row in counts.collect().row(0, named=True).items()}


def _counts(cells: pl.Expr) -> list[pl.Expr]:
    text = _trim(cells)
    present = _is_present(text)
    return [
        present.sum().alias("present"),
        (present & text.cast(pl.Float64, strict=False).is_not_null()).sum().alias("plain"),
        (present & _read(text, ".").is_not_null()).sum().alias("point"),
        (present & _read(text, ",").is_not_null()).sum().alias("comma"),
    ]


def _trim(cells: pl.Expr) -> pl.Expr:
    return cells.str.strip_chars().str.replace_many(_SIGNS)


def _is_present(text: pl.Expr) -> pl.Expr:
    return ~text.str.to_lowercase().is_in(MISSING)


def _read(text: pl.Expr, mark: str) -> pl.Expr:
    """Numbers with `mark` before their decimals, and null for any other text."""
    other = "," if mark == "." else "."
    gap = rf"[{other}'\u2019 \u00a0\u202f]"
    grouped = rf"^[-+]?[1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}}([{mark}]\d*)?$"
    digits = (
        pl.when(text.str.contains(grouped))
        .then(text.str.replace_all(gap, ""))
        .when(~text.str.contains(other, literal=True))
        .then(text)
    )
    return digits.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)


def _refuse_any(table: pl.LazyFrame, name: str, bad: pl.Expr, problem: str, remedy: str) -> None:
    cells = table.select(value=column(name), bad=bad).with_row_index("row", offset=1)
    for row, value, _ in cells.filter("bad").head(1).collect().rows():
        raise UserError(f"Data row {row} of column {name!r} is {value[:80]!r}, {problem}. {remedy}")
