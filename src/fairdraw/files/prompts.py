"""A table of prompts."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fairdraw.errors import UserError
from fairdraw.files.tables import find_column, scan_table, table_errors
from fairdraw.files.tokenizer import Messages

if TYPE_CHECKING:
    import polars as pl


class PromptTable:
    """A table's column of prompts, and its other columns."""

    def __init__(self, path: str | os.PathLike[str], column: str = "prompt") -> None:
        import polars as pl

        self.path = Path(path)
        table = scan_table(self.path)
        column = find_column(table, column)
        with table_errors(self.path):
            whole = table.collect()
        cells = whole[column] if whole[column].dtype.is_nested() else whole[column].cast(pl.String)
        self.prompts: list[str | Messages] = cells.to_list()
        self.others = whole.drop(column)
        if not self.prompts:
            raise UserError(f"{path} has a header and no prompts. Add some rows.")
        for row, prompt in enumerate(self.prompts):
            if not (prompt.strip() if isinstance(prompt, str) else prompt):
                raise self.at(row, f"The column {column!r} is empty. Fill it, or delete the row.")

    def at(self, row: int, problem: object) -> UserError:
        return UserError(f"Data row {row + 1} of {self.path}: {problem}")


class Prompts(NamedTuple):
    """Plain texts, with the other columns of their table if they came from one."""

    texts: list[str]
    others: "pl.DataFrame | None" = None

    @classmethod
    def given(cls, one: str | None, several: object, column: str = "prompt") -> "Prompts | None":
        """From one text, or from a list or a table's path."""
        if several is None:
            return None if one is None else cls([one])
        if one is not None:
            raise UserError(f"Give either --{column} or --prompts, not both.")
        if isinstance(several, list | tuple):
            texts, others = list(several), None
        else:
            table = PromptTable(Path(str(several)).expanduser(), column)
            texts, others = table.prompts, table.others
        if not texts or not all(isinstance(text, str) for text in texts):
            raise UserError("The prompts must be one or more texts.")
        return cls(texts, others)
