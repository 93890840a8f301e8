"""The one writer of whole tables: CSV, TSV, JSON Lines, Parquet and Excel."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path, refuse_overwrite

if TYPE_CHECKING:
    import polars as pl

TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".xlsx")
_FORMULA = re.compile(r"\s*([=@]|[+-](?![\d.,]+([eE][-+]?\d+)?$))")
_EXCEL_ROWS, _EXCEL_CELL = 1_048_575, 32_767


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a CSV file's cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def check_table_name(path: Path) -> None:
    if path.suffix.lower() not in TABLE_SUFFIXES or path.is_dir():
        raise UserError(f"Cannot write a table to {path}. Name a {', '.join(TABLE_SUFFIXES)} file.")


def refuse_input(out: Path, sources: Iterable[object]) -> None:
    for source in (Path(each) for each in sources if isinstance(each, str | os.PathLike)):
        if out.exists() and source.exists() and out.samefile(source):
            raise UserError(f"{out} is the input. Write the results to another file.")


def check_new_table(out: Path, sources: Iterable[object], force: bool) -> None:
    check_table_name(out)
    refuse_input(out, sources)
    refuse_overwrite(out, force)


def beside(inputs: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """Both tables' columns. An input named as a result gets `input_` before its name."""
    taken = {name.casefold() for name in (*results.columns, *inputs.columns)}

    def renamed(name: str) -> str:
        while name.casefold() in taken:
            name = f"input_{name}"
        return name

    clashing = {name.casefold() for name in results.columns}
    inputs = inputs.rename(lambda name: renamed(name) if name.casefold() in clashing else name)
    return inputs.hstack(results) if inputs.width else results


def write_table(path: Path, table: pl.DataFrame) -> None:
    """Atomically. Where the format has no lists or records, they are written as JSON."""
    check_table_name(path)
    suffix = path.suffix.lower()
    with atomic_path(path) as staged:
        if suffix == ".jsonl":
            table.write_ndjson(staged)
        elif suffix == ".parquet":
            table.write_parquet(staged)
        elif suffix == ".xlsx":
            _write_excel(staged, _flat(table))
        else:
            _without_formulas(_flat(table)).write_csv(
                staged, separator="," if suffix == ".csv" else "\t"
            )


def _flat(table: pl.DataFrame) -> pl.DataFrame:
    import polars as pl

    def encode(cell: object) -> str | None:
        return None if cell is None else json.dumps(cell, ensure_ascii=False, default=str)

    nested = [column for column in table if column.dtype.is_nested()]
    return table.with_columns(
        pl.Series(column.name, map(encode, column.to_list()), pl.String) for column in nested
    )


def _without_formulas(table: pl.DataFrame) -> pl.DataFrame:
    import polars as pl

    texts = pl.selectors.string(include_categorical=True).cast(pl.String)
    return table.with_columns(texts.map_elements(as_text, pl.String)).rename(as_text)


def _write_excel(path: Path, table: pl.DataFrame) -> None:
    import polars as pl
    from xlsxwriter import Workbook

    longest = [column.str.len_chars().max() for column in table if column.dtype == pl.String]
    if len(table) > _EXCEL_ROWS or any(isinstance(n, int) and n > _EXCEL_CELL for n in longest):
        raise UserError(
            f"Excel holds {_EXCEL_ROWS:,} rows, and {_EXCEL_CELL:,} characters a cell, which is "
            "too few for this table. Write a .csv or .parquet file."
        )
    options = {"nan_inf_to_errors": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    with Workbook(path, options | {"remove_timezone": True}) as book:
        sheet = book.add_worksheet()
        # By default, text that looks like a formula or a link becomes one.
        sheet.add_write_handler(str, type(sheet).write_string)
        for number, row in enumerate([table.columns, *table.iter_rows()]):
            sheet.write_row(number, 0, row)
