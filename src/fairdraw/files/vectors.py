"""A table's rows as vectors. Importing this imports Polars."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fairdraw.errors import UserError
from fairdraw.files.names import listing
from fairdraw.files.numbers import MIN_PATTERN_ROWS, column, number_columns, without_totals
from fairdraw.files.scratch import CHUNK_VALUES, spool
from fairdraw.files.tables import find_column, scan_table, table_errors

log = logging.getLogger(__name__)

ID_NAME = re.compile(
    r"(?i:id|idx|index|#|row[ _.]?(id|no|num|number|names?)?|unnamed: \d+|__index_level_\d+__"
    r"|.*[ _.-]id)|.*[a-z]I[dD]"
)
# Shorter than the list for numbers: "none" and "-" are often real classes.
MISSING_LABELS = ("", "?", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")


def read_vectors(
    path: Path, columns: Sequence[str], labels: str | None, use_classes: bool
) -> tuple[np.ndarray, np.ndarray | None, tuple[str, ...]]:
    """The complete rows as float64 N×D, their labels, and the names of the D columns."""
    table = scan_table(path)
    with table_errors(path):
        rows = table.select(pl.len()).collect().item()
        if not rows:
            raise UserError(f"{path} has no rows of data. Export the table again.")
        label = None if labels is None else find_column(table, labels)
        numbers = _choose_columns(path, table, columns, label, rows)
        table, rows = without_totals(table, numbers.values(), rows)
        classes = [_class_text(table, label)] if label is not None and use_classes else []
        vectors, found = _complete_rows(
            table.select(*numbers.values(), *classes), rows, len(numbers)
        )
    return vectors, found, tuple(numbers)


def _choose_columns(
    path: Path, table: pl.LazyFrame, columns: Sequence[str], label: str | None, rows: int
) -> dict[str, pl.Expr]:
    names = [name for name in table.collect_schema() if name != label]
    if columns:
        chosen = list(dict.fromkeys(find_column(table, name) for name in columns))
        if label in chosen:
            raise UserError(f"{label!r} is given as both --column and --labels. Drop one of them.")
        return number_columns(table, chosen, required=True)
    ids = [name for name in names if ID_NAME.fullmatch(name)]
    numbers = number_columns(table, [name for name in names if name not in ids])
    if numbers:
        counts = table.select(values.count() for values in numbers.values()).collect()
        numbers = {name: values for name, values in numbers.items() if counts[name][0]}
    if len(numbers) > 1 and names[0] in numbers and rows >= MIN_PATTERN_ROWS:
        offsets = (numbers[names[0]] - pl.int_range(pl.len())).unique().head(2)
        if table.select(offsets).collect().to_series().to_list() in ([0], [1]):
            ids.append(names[0])
            del numbers[names[0]]
    if not numbers:
        raise UserError(
            f"{path} has no column of numbers to use among: {listing(names)}. "
            "Write numbers without units or signs such as % and $, or name columns with --column."
        )
    log.info("Using the columns %s. --column chooses others.", listing(numbers, 30))
    if ids:
        log.warning("Left out, as row numbers or ids: %s.", listing(ids))
    if others := [name for name in names if name not in numbers and name not in ids]:
        log.warning("Left out, as not numbers: %s.", listing(others, 30))
    return numbers


def _class_text(table: pl.LazyFrame, name: str) -> pl.Expr:
    if table.collect_schema()[name].is_nested():
        raise UserError(f"Column {name!r} holds lists or objects. Give another one to --labels.")
    text = column(name).cast(pl.String).str.strip_chars().str.replace(r"^(-?\d+)\.0+$", "${1}")
    return pl.when(~text.is_in(MISSING_LABELS)).then(text).alias(name)


def _complete_rows(
    table: pl.LazyFrame, rows: int, width: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The first `width` columns of the rows that lack nothing, and the labels that follow them."""
    names = table.collect_schema().names()
    gaps = np.zeros(len(names), np.int64)
    labels: list[pl.Series] = []

    def blocks() -> Iterator[np.ndarray]:
        seen = 0
        for batch in table.collect_batches(chunk_size=max(1, CHUNK_VALUES // width)):
            values = batch[:, :width].to_numpy()
            for row, index in np.argwhere(np.isinf(values))[:1]:
                raise UserError(
                    f"Data row {seen + row + 1} of column {names[index]!r} is "
                    f"{values[row, index]}. Correct or empty the cell."
                )
            seen += batch.height
            gaps[:] += batch.null_count().row(0)
            complete = ~np.isnan(values).any(axis=1)
            if batch.width > width:
                complete &= batch[:, width].is_not_null().to_numpy()
                labels.append(batch[:, width].filter(complete))
            yield values[complete]

    vectors = spool(blocks(), np.float64, (rows, width))
    order = np.argsort(-gaps, kind="stable")
    where = listing(f"{names[index]} lacks {gaps[index]:,}" for index in order if gaps[index])
    if not len(vectors):
        raise UserError(f"Every row has a missing value: {where}. Choose columns with --column.")
    if len(vectors) < rows:
        log.warning(
            "Dropped %d of %d rows for missing values: %s.", rows - len(vectors), rows, where
        )
    if not labels:
        return vectors, None
    # NumPy sorts its own strings far faster than Python objects.
    return vectors, pl.concat(labels).to_numpy().astype(np.dtypes.StringDType())
