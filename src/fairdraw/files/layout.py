"""Where the table is in a sheet or a text file: its separator, its header and its first row."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

# Decimal commas make commas look regular too, so they win only when they do better.
SEPARATORS = ("\t", ";", "|", ",")
NO_SEPARATOR = "\x1f"
MISSING = ("", "-", "--", "–", "—", ".", "?", "#n/a", "<na>", "n/a", "na", "nan", "none", "null")
NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?")

Rows = Sequence[Sequence[str]]


class Layout(NamedTuple):
    titles: int  # The rows above the table.
    header: Sequence[str] | None


def find_separator(lines: Sequence[str]) -> str:
    """The separator that splits most of `lines` alike. A space stands for any run of blanks."""
    best, most = NO_SEPARATOR, 0.0
    for separator in (*SEPARATORS, " "):
        rows = split_lines(lines, separator)
        widths = Counter(len(row) for row in rows if any(row))
        if not widths:
            continue
        width, count = max(widths.items(), key=lambda item: (item[1], item[0]))
        last = next(row for row in reversed(rows) if len(row) == width)
        if separator == " " and (most or not all(map(is_number, last))):
            continue
        if width > 1 and count / widths.total() > most and not _is_one_column(rows):
            best, most = separator, count / widths.total()
    return best


def split_lines(lines: Sequence[str], separator: str) -> list[list[str]]:
    """One row of trimmed cells for each line, good enough to find the layout by."""
    if separator == " ":
        return [line.lstrip("#").split() for line in lines]
    rows: list[list[str]] = []
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        for row in reader:
            rows.append([cell.strip() for cell in row])
            rows.extend([] for _ in range(reader.line_num - len(rows)))
    return rows


def find_layout(rows: Rows) -> Layout:
    """Find the header among the first rows of a table, of which at least one is not empty."""
    filled = {
        i: {j for j, cell in enumerate(row) if cell} for i, row in enumerate(rows) if any(row)
    }
    body = list(filled)[len(filled) // 2 :]
    used = set().union(*(filled[i] for i in body))
    # Pandas and R leave their first column, the index, without a name.
    named = used - {0} or used
    top = next((i for i in filled if named <= filled[i]), None)
    numeric = {j for j in used if 2 * sum(_has_number(rows[i], j) for i in body) > len(body)}
    wide = next((i for i in filled if 2 * len(filled[i]) > len(used)), min(filled))
    if top is None or any(map(is_number, rows[top])):
        top = wide if top is None else min(top, wide)
    elif not numeric and all(rows[i] and any(rows[i]) for i in range(wide, top)):
        top = min(top, wide)
    first = rows[top]
    words = [j for j in numeric & filled[top] if not _has_number(first, j)]
    is_data = (
        any(_has_number(first, j) for j in numeric)
        and all(first[j].lower() in MISSING for j in words)
        and not _are_numbered_names(first, rows[body[-1]])
    )
    return Layout(top, None if is_data else first)


def column_names(header: Sequence[str] | None, width: int) -> list[str]:
    """A distinct name for each of `width` columns."""
    names: dict[str, None] = {}
    for index in range(width):
        name = header[index].removeprefix("# ") if header and index < len(header) else ""
        name = name or ("index" if header and index == 0 else f"column_{index + 1}")
        while name in names:
            name += f"_{index + 1}"
        names[name] = None
    return list(names)


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def _has_number(row: Sequence[str], column: int) -> bool:
    return column < len(row) and is_number(row[column])


def _is_one_column(rows: Rows) -> bool:
    """Whether a lone first cell names a column of sentences or decimals, and is not a title."""
    filled = [row for row in rows if any(row)]
    if len(rows[0]) != 1 or not all(map(any, rows[: min(10, len(filled))])):
        return False
    if rows[0][0].startswith(("#", "sep=", "```")):
        return False
    return find_layout(rows).header is None or not any(map(is_number, filled[-1]))


def _are_numbered_names(first: Sequence[str], last: Sequence[str]) -> bool:
    """Whether `first` is a header such as pandas' 0, 1, 2, or a run of years."""
    cells = [cell for cell in first if is_number(cell)]
    start = int(cells[0]) if re.fullmatch(r"0|(19|20)\d\d", cells[0]) else None
    if start is None or cells != [str(start + step) for step in range(len(cells))]:
        return False
    decimals_below = all(is_number(cell) and not cell.isdigit() for cell in last[-len(cells) :])
    return len(cells) > (1 if start else 2) or decimals_below
