"""The one reader of tables: CSV, TSV, JSON Lines, Parquet and Excel."""

from __future__ import annotations

import csv
import gzip
import io
import json
import logging
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING

from fairdraw.errors import UserError
from fairdraw.files.layout import (
    NO_SEPARATOR,
    Layout,
    column_names,
    find_layout,
    find_separator,
    split_lines,
)
from fairdraw.files.names import listing
from fairdraw.files.scratch import scratch_file

if TYPE_CHECKING:
    import polars as pl

log = logging.getLogger(__name__)

DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")
JSON_LINES = (".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ENCODINGS = ("utf_8", "utf_16", "utf_32", "cp1252")
MAX_COLUMNS = 50_000
MAX_LINE = 100_000_000
MAX_EXCEL_BYTES = 1 << 30
SAMPLE_BYTES = 1 << 23
SAMPLE_ROWS = 100


def is_table(path: Path) -> bool:
    """Whether the name of `path` is that of a table."""
    return suffix_of(path) in (*DELIMITED, *JSON_LINES) or path.suffix.lower() in (*PARQUET, *EXCEL)


def scan_table(path: str | os.PathLike[str]) -> pl.LazyFrame:
    """The table at `path`, without its titles, empty rows and empty unnamed columns.

    Cells of CSV and TSV files stay text, exactly as written, and only empty ones are null.
    `fairdraw.files.numbers` reads them as numbers. Other formats keep their own types.
    """
    import polars as pl

    path = Path(path)
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path of the table.")
    if not is_table(path):
        raise UserError(
            f"{path} is not named as a table. Give a .csv, .tsv, .jsonl, .parquet or .xlsx file."
        )
    with table_errors(path):
        if not path.stat().st_size:
            raise _empty(path)
        if suffix_of(path) in PARQUET:
            table = pl.scan_parquet(path, glob=False)
        elif suffix_of(path) in JSON_LINES:
            table = _scan_json_lines(path)
        else:
            table = _read_excel(path) if suffix_of(path) in EXCEL else _scan_delimited(path)
        _check_width(path, len(table.collect_schema()))
    return table


def find_column(table: pl.LazyFrame, name: str) -> str:
    """The table's spelling of `name`. Letter case, spaces, `_` and `-` may differ."""
    names = table.collect_schema().names()
    matches = [name] if name in names else [n for n in names if fold_name(n) == fold_name(name)]
    if not matches:
        raise UserError(f"The table has no column {name!r}. Choose from: {listing(names, 30)}.")
    if len(matches) > 1:
        raise UserError(f"{name!r} could mean the columns {listing(matches)}. Spell it exactly.")
    return matches[0]


def text_column(table: pl.LazyFrame, name: str) -> pl.Expr:
    """A column as text, with no nulls. Lists are joined by spaces."""
    import polars as pl

    cells = pl.col(name := find_column(table, name))
    if table.collect_schema()[name] == pl.List:
        cells = cells.cast(pl.List(pl.String)).list.join(" ")
    # Line ends as in text files: a model writes \n, and Windows adds the \r.
    return cells.cast(pl.String).fill_null("").str.replace_all("\r\n", "\n", literal=True)


@contextmanager
def table_errors(path: Path) -> Iterator[None]:
    """Report a damaged file as a `UserError`. Scans are lazy, so wrap their collection in it."""
    import fastexcel
    import polars as pl

    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} mixes text encodings. Save it again as UTF-8.") from error
    except (
        pl.exceptions.PolarsError, fastexcel.FastExcelError, OSError, EOFError, zlib.error,
    ) as error:  # fmt: skip
        cause = str(error).partition("\n")[0][:300].rstrip(".")
        raise UserError(
            f"Cannot read {path} as a {suffix_of(path)} table: {cause}. "
            "Check that it is whole and in that format, or export it again."
        ) from error


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def fold_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def _empty(path: Path) -> UserError:
    return UserError(f"{path} is empty. Export the table again.")


def _check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Save it as .npy."
        )


def open_text(path: Path) -> IO[str]:
    from charset_normalizer import from_bytes

    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        sample = file.read(SAMPLE_BYTES)
    if len(sample) == SAMPLE_BYTES:
        # An even offset beside a line end splits no character, even in UTF-16.
        sample = sample[: (sample.rfind(b"\n") + 1) // 2 * 2]
    # A table is too unlike prose to be scored as language: that takes even UTF-8 for something
    # else. With one byte to score, the first of the encodings that decodes the sample wins.
    match = from_bytes(
        sample, steps=1, chunk_size=1, threshold=10, cp_isolation=list(ENCODINGS)
    ).best()
    if match is None:
        raise UserError(f"{path} is not text in a known encoding. Save it again as UTF-8.")
    if match.encoding != "utf_8":
        log.warning(
            "Reading %s as %s. If text looks wrong, save it as UTF-8.", path, match.encoding
        )
    return opener(path, "rt", encoding="utf_8_sig" if match.encoding == "utf_8" else match.encoding)


def _lines(path: Path, text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise UserError(f"{path} has a line of over {MAX_LINE:,} characters. Is it a table?")
        yield line


@contextmanager
def _utf8_copy(path: Path) -> Iterator[tuple[Iterator[str], IO[str], IO[bytes]]]:
    """The lines of `path`, and a scratch file, as text and as bytes, for Polars to read."""
    with (
        open_text(path) as text,
        scratch_file(path.stat().st_size) as file,
        io.TextIOWrapper(file, "utf-8", newline="") as copy,
    ):
        yield _lines(path, text), copy, file


def _scan_json_lines(path: Path) -> pl.LazyFrame:
    import polars as pl

    with _utf8_copy(path) as (text, copy, file):
        for number, line in enumerate(text, 1):
            # Python writes missing floats as NaN, which is not JSON.
            copy.write(_strict_json(path, number, line) if "NaN" in line else line)
        copy.seek(0)
        # Polars keeps its own handle, so the copy lives as long as the scan.
        table = pl.scan_ndjson(file, infer_schema_length=None)
        try:
            table.collect_schema()
        except pl.exceptions.PolarsError:
            copy.seek(0)  # Polars does not say which line is at fault.
            for number, line in enumerate(copy, 1):
                if line.strip():
                    _strict_json(path, number, line)
            raise
        return table


def _strict_json(path: Path, number: int, line: str) -> str:
    try:
        record = json.loads(
            line, parse_constant=lambda word: None if word == "NaN" else float(word)
        )
        if isinstance(record, dict):
            return json.dumps(record, allow_nan=False) + "\n"
    except ValueError:
        pass
    raise UserError(
        f"Line {number} of {path} is not a valid JSON object: {line.strip()[:200]!r}. "
        "Write one whole object on each line, with finite numbers."
    )


def _scan_delimited(path: Path) -> pl.LazyFrame:
    import polars as pl

    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    with _utf8_copy(path) as (text, copy, file):
        head = list(islice(text, SAMPLE_ROWS))
        separator = find_separator(head)
        rows = split_lines(head, separator)
        if not any(map(any, rows)):
            raise _empty(path)
        layout = find_layout(rows)
        width = len(rows[layout.titles])
        _check_width(path, width)
        lines = chain(head[layout.titles :], text)
        if separator == " ":
            lines = chain("\t".join(line.lstrip("#").split()) + "\n" for line in lines)
            separator = "\t"
        padded = head[layout.titles].count(f"{separator} ") == width - 1 > 0
        _copy_rows(path, enumerate(lines, layout.titles + 1), copy, separator, width, padded)
        copy.seek(0)
        table = pl.scan_csv(
            file,
            has_header=False,
            separator=separator,
            schema=dict.fromkeys(column_names(layout.header, width), pl.String),
            skip_rows=int(layout.header is not None),
        )
        return _tidy(path, table, layout)


def _copy_rows(
    path: Path,
    lines: Iterator[tuple[int, str]],
    copy: IO[str],
    separator: str,
    width: int,
    padded: bool,
) -> None:
    """Write strict CSV with `width` cells a row, which hand-edited files often are not."""
    writer = csv.writer(copy, delimiter=separator, lineterminator="\n")
    blank = f"{separator} \t\n"
    for number, line in lines:
        if not line.strip(blank):
            continue
        if not padded and '"' not in line and line.count(separator) == width - 1:
            copy.write(line)
            continue
        record = chain([line], (following for _, following in lines))
        reader = csv.reader(record, delimiter=separator, skipinitialspace=padded, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            if reader.line_num > 1:
                raise UserError(
                    f"Line {number} of {path} opens a quote that is not closed. "
                    'Close it, and write quotes inside a cell as "".'
                ) from error
            # The quotes do not enclose whole cells, so they are part of the text.
            cells = line.rstrip("\n").split(separator)
        if "".join(cells[width:]).strip():
            raise UserError(
                f"Line {number} of {path} has {len(cells)} cells where the table has {width} "
                f"columns. Put quotes round cells that hold {separator!r}, or mend the header."
            )
        is_fence = line.startswith("```") and separator != NO_SEPARATOR
        if not is_fence and any(cell.strip() for cell in cells):
            writer.writerow(cells[:width] + [""] * (width - len(cells)))


def _read_excel(path: Path) -> pl.LazyFrame:
    import fastexcel
    import polars as pl

    if path.stat().st_size > MAX_EXCEL_BYTES:
        raise UserError(f"{path} is over the 1 GB limit for workbooks. Save it as CSV or Parquet.")
    book = fastexcel.read_excel(path)
    for name in book.sheet_names:
        top = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        cells = top.to_polars().head(SAMPLE_ROWS).rows() if top.visible == "visible" else []
        rows = [[(cell or "").strip() for cell in row] for row in cells]
        if any(map(any, rows)):
            break
    else:
        raise _empty(path)
    if len(book.sheet_names) > 1:
        sheets = listing(book.sheet_names)
        log.warning("Of the sheets %s, using %r. To use another, move it first.", sheets, name)
    layout = find_layout(rows)
    # Read again below the header, so that numbers keep their type and all their digits.
    skipped = layout.titles + (layout.header is not None)
    sheet = book.load_sheet(name, header_row=None, skip_rows=skipped, schema_sample_rows=None)
    frame = sheet.to_polars()
    frame.columns = column_names(layout.header, frame.width)
    return _tidy(path, frame.filter(pl.any_horizontal(_filled())).lazy(), layout)


def _tidy(path: Path, table: pl.LazyFrame, layout: Layout) -> pl.LazyFrame:
    import polars as pl

    if layout.titles:
        log.info("Passed over %d line(s) above the table in %s.", layout.titles, path)
    if layout.header is None:
        log.info("%s starts with numbers, so it has no header: using column_1 and so on.", path)
    # A column with a name may be empty on purpose, as labels are before labelling.
    named = {index for index, name in enumerate(layout.header or ()) if name}
    unnamed = [name for i, name in enumerate(table.collect_schema()) if i not in named]
    if unnamed:
        used = table.select(pl.selectors.by_name(unnamed)).select(_filled().any()).collect()
        table = table.drop(pl.selectors.by_name([name for name in unnamed if not used[name][0]]))
    return table


def _filled() -> pl.Expr:
    import polars as pl

    return pl.all().cast(pl.String).str.strip_chars().ne("").fill_null(False)
