"""A table of texts, answers or preferences, in any of the layouts that trl's data sets have."""

import ast
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fairdraw.errors import UserError
from fairdraw.files.names import listing, shared_start
from fairdraw.files.tables import fold_name, scan_table, table_errors
from fairdraw.files.tokenizer import Messages

log = logging.getLogger(__name__)

Table = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Cell = str | Messages

MAX_CHARACTERS = 5_000_000
# The first layout whose columns are all there is the table's.
_LAYOUTS: tuple[tuple[str, ...], ...] = (
    ("prompt", "chosen", "rejected"),
    ("chosen", "rejected"),
    ("prompt", "completion"),
    ("messages",),
    ("text",),
)
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class Row(NamedTuple):
    """`answers` are strings that follow the prompt's text, or lists of further messages."""

    number: int
    prompt: Cell
    answers: tuple[Cell, ...]


@dataclass(frozen=True)
class Rows:
    name: str
    layout: tuple[str, ...]
    rows: list[Row]
    incomplete: list[int]

    @property
    def are_preferences(self) -> bool:
        return "chosen" in self.layout

    def at(self, number: int, problem: object) -> UserError:
        return UserError(f"Data row {number} of {self.name}: {problem}")


def read_rows(table: Table) -> Rows:
    """From a file, or from mappings such as the rows of a `datasets.Dataset`."""
    if isinstance(table, str | os.PathLike):
        name, records = os.fspath(table), _records(Path(table).expanduser())
    else:
        name, records = "the data", list(table)
    if not records:
        raise UserError(f"There are no rows in {name}. Add some.")
    if not all(isinstance(record, Mapping) for record in records):
        raise UserError("Give a table's path, or a dictionary for each row.")
    columns = _find_columns(name, dict.fromkeys(key for record in records for key in record))
    found = Rows(name, tuple(key for key in columns if key != "label"), [], [])
    for number, record in enumerate(records, 1):
        try:
            _require_wanted(record.get(columns.get("label", "")))
            cells = {key: _read_cell(key, record.get(columns[key])) for key in found.layout}
            if row := _arrange(number, cells):
                found.rows.append(row)
            else:
                found.incomplete.append(number)
        except UserError as error:
            raise found.at(number, error) from error
    return found


def _records(path: Path) -> list[Mapping[str, Any]]:
    table = scan_table(path)
    with table_errors(path):
        return [*table.collect().iter_rows(named=True)]


def _find_columns(name: str, present: Iterable[str]) -> dict[str, str]:
    """The table's own spelling of each column of its layout."""
    spellings: dict[str, list[str]] = {}
    for column in present:
        spellings.setdefault(fold_name(str(column)), []).append(column)
    preferring = {"chosen", "rejected"} & spellings.keys()
    fitting = (x for x in _LAYOUTS if spellings.keys() >= set(x) >= preferring)
    if not (layout := next(fitting, None)):
        raise UserError(
            f"The columns of {name} are {listing(present)}. Tuning needs prompt and completion, "
            "messages or text; or, for preferences, prompt, chosen and rejected. Rename them."
        )
    if "completion" in layout and "label" in spellings:
        layout = (*layout, "label")
    for key in layout:
        if len(spellings[key]) > 1:
            raise UserError(f"{name} has the columns {listing(spellings[key])}. Keep one.")
    if unused := [x for key, names in spellings.items() if key not in layout for x in names]:
        log.info("Not using these columns of %s: %s.", name, listing(unused))
    return {key: spellings[key][0] for key in layout}


def _require_wanted(label: object) -> None:
    if str(label).strip().lower() == "false":
        raise UserError(
            "Its label is false, and supervised tuning would teach this completion. Keep only "
            "the good ones, or pair them as chosen and rejected."
        )


def _read_cell(column: str, cell: Any) -> Cell:
    if isinstance(cell, str) and len(cell) > MAX_CHARACTERS:
        raise UserError(f"{column} is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    if isinstance(cell, str) and column != "text" and _WRITTEN_MESSAGES.match(cell):
        # A CSV file holds a conversation as JSON or, if pandas wrote it, as Python does.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, TypeError):
                return _read_cell(column, list(parse(cell.strip())))
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, list) and column != "text":
        return [*_read_messages(column, cell)]
    if isinstance(cell, Mapping | list) or (column == "messages" and str(cell).strip()):
        kind = "a text" if column == "text" else "a list of messages with a role and a content"
        raise UserError(f"{column} is not {kind}.")
    # A workbook keeps every number as a float.
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return text.replace("\r\n", "\n")


def _read_messages(column: str, cell: list[Any]) -> Iterator[Mapping[str, Any]]:
    for message in cell:
        given = message if isinstance(message, Mapping) else {}
        # In a table, every message has the keys of all the others, as nulls.
        filled = {key: value for key, value in given.items() if value is not None}
        role, content = filled.get("role"), filled.get("content", "")
        if not (isinstance(role, str) and isinstance(content, str)):
            raise UserError(f"Each message of {column} needs a role, and a text as its content.")
        yield filled | {"role": role.strip().lower(), "content": content.replace("\r\n", "\n")}


def _is_empty(cell: Cell) -> bool:
    return not (cell.strip() if isinstance(cell, str) else cell)


def _arrange(number: int, cells: dict[str, Cell]) -> Row | None:
    """None if a needed cell is empty."""
    prompt = cells.pop("prompt", None)
    answers = tuple(cells.values())
    if any(map(_is_empty, answers)) or (prompt is not None and _is_empty(prompt)):
        return None
    conversations = [each for each in answers if not isinstance(each, str)]
    if not conversations:
        return Row(number, prompt or "", answers)
    if len(conversations) < len(answers):
        raise UserError("One answer is a conversation and the other a text. Make them alike.")
    if prompt is None or conversations[0][0]["role"] != "assistant":
        # The prompt stands at the start of the conversations, whether or not it also has a column.
        roles = [message["role"] for message in conversations[0]]
        if "assistant" not in roles:
            raise UserError(f"No message has the role assistant. The roles are {listing(roles)}.")
        split = roles.index("assistant")
        if len(conversations) > 1:
            alike = shared_start(map(repr, each) for each in conversations)
            split = min(alike, *(len(each) - 1 for each in conversations))
        prompt, answers = conversations[0][:split], tuple(each[split:] for each in conversations)
    if any(each[0]["role"] != "assistant" for each in answers if not isinstance(each, str)):
        raise UserError("The two conversations differ before the assistant's answer.")
    return Row(number, prompt, answers)
