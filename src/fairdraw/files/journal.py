"""Results for the rows of a table, kept as they finish so that a stopped job can resume."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from fairdraw.errors import UserError
from fairdraw.files.atomic import claimed, refuse_overwrite
from fairdraw.files.table_writer import beside, check_table_name, refuse_input, write_table

if TYPE_CHECKING:
    import polars as pl

Record = dict[str, Any]


def journal_path(out: Path) -> Path:
    """A JSON Lines output is its own journal."""
    return out if out.suffix.lower() == ".jsonl" else out.with_name(f"{out.name}.partial.jsonl")


def check_journal(out: Path, source: Path, resume: bool, force: bool) -> None:
    """Refuse, before any work, an output that would cost the user something."""
    check_table_name(out)
    refuse_input(out, [source])
    if resume and force:
        raise UserError("--resume keeps finished rows and --force discards them. Choose one.")
    path = journal_path(out)
    if path.exists() and not (resume or force):
        raise UserError(
            f"{path} already exists. Pass --resume to go on, or --force to start again."
        )
    if not path.exists():
        refuse_overwrite(out, force)


class Journal:
    """`records` maps each finished row's number, counted from 0, to its result."""

    def __init__(self, out: Path, file: IO[bytes]) -> None:
        self._out, self._file = out, file
        self.records: dict[int, Record] = {}
        self._end = 0
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and line.startswith(b'{"row":'[: len(line)]):
                break  # cut short by a kill
            try:
                record = json.loads(line)
                self.records[int(record["row"])] = record
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"Line {number} of {file.name} is not a result, so this cannot be resumed. "
                    "Mend or delete the line, or choose another output."
                ) from error
            self._end += len(line)

    def add(self, results: Mapping[int, Record]) -> None:
        records = {row: {"row": row} | result for row, result in results.items()}
        lines = "".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in records.values())
        self.records |= records
        self._file.truncate(self._end)
        self._end += self._file.write(lines.encode())
        self._file.flush()
        os.fsync(self._file.fileno())

    def finish(self, inputs: pl.DataFrame, columns: list[str]) -> None:
        """Write the table: `inputs`, and beside them these columns of the results."""
        import polars as pl

        columns = ["row", *columns]
        ordered = (self.records[row] for row in range(len(inputs)))
        rows = [{name: record.get(name) for name in columns} for record in ordered]
        table = beside(inputs, pl.DataFrame(rows, infer_schema_length=None))
        self._file.close()
        write_table(self._out, table.select("row", pl.exclude("row")))
        if journal_path(self._out) != self._out:
            journal_path(self._out).unlink()


@contextmanager
def open_journal(out: Path, resume: bool) -> Iterator[Journal]:
    """The journal of `out`, for this process alone. Unless `resume`, it starts empty."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with claimed(out), journal_path(out).open("a+b") as file:
        if not resume:
            file.truncate(0)
        file.seek(0)
        yield Journal(out, file)
