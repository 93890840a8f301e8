"""Texts to examine: a file, a folder of files, or a table's column."""

import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from gzip import BadGzipFile
from pathlib import Path
from typing import NamedTuple

from fairdraw.errors import UserError
from fairdraw.files.names import listing, natural_key
from fairdraw.files.tables import (
    find_column,
    is_table,
    open_text,
    scan_table,
    table_errors,
    text_column,
)
from fairdraw.files.tokenizer import Messages

log = logging.getLogger(__name__)

MAX_CHARACTERS = 20_000_000
PLAIN_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown", ".rst", ".tex")
_DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".pages", ".epub", ".zip")
_ROWS_AT_ONCE = 256


class Text(NamedTuple):
    name: str
    text: str
    prompt: str | Messages | None = None


def require_short(name: str, characters: int, longest: int = MAX_CHARACTERS) -> None:
    if characters > longest:
        raise UserError(f"{name} is over the limit of {longest:,} characters. Split it.")


def read_texts(
    path: str | os.PathLike[str], column: str = "text", longest: int = MAX_CHARACTERS
) -> Iterator[Text]:
    """One at a time. A `.txt` file is one text, and a table may also have a column `prompt`."""
    path = Path(path)
    if path.is_dir():
        return _read_folder(path, longest)
    if not path.exists():
        raise UserError(f"There is no file or folder {path}. Check the path.")
    if is_table(path) and ".txt" not in map(str.lower, path.suffixes[-2:]):
        return _read_table(path, column)
    return iter([_read_file(path, longest)])


def _read_file(path: Path, longest: int) -> Text:
    if path.suffix.lower() in _DOCUMENTS:
        raise UserError(f"{path} is not plain text. Save its text as a .txt file.")
    require_short(str(path), path.stat().st_size // 4, longest)  # no character takes more bytes
    try:
        with open_text(path) as file:
            text = file.read(longest + 1)
    except UnicodeError as error:
        raise UserError(f"{path} mixes text encodings. Save it again as UTF-8.") from error
    except (EOFError, BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged. Fetch it again.") from error
    if "\0" in text:
        raise UserError(f"{path} is not plain text. Save its text as UTF-8.")
    require_short(str(path), len(text), longest)
    return Text(str(path), text)


def _read_folder(folder: Path, longest: int) -> Iterator[Text]:
    names = sorted((str(path.relative_to(folder)) for path in folder.rglob("*")), key=natural_key)
    visible = [name for name in names if not any(part[0] == "." for part in Path(name).parts)]
    files = [folder / name for name in visible if (folder / name).is_file()]
    if others := [path.name for path in files if path.suffix.lower() not in PLAIN_SUFFIXES]:
        log.warning("Passing over files that are not named as plain text: %s.", listing(others, 5))
    if len(others) == len(files):
        raise UserError(f"{folder} holds no .txt or .md files. Check the path.")
    return (_read_file(path, longest) for path in files if path.suffix.lower() in PLAIN_SUFFIXES)


def _read_table(path: Path, column: str) -> Iterator[Text]:
    import polars as pl

    table = scan_table(path)
    texts, prompts = text_column(table, column), pl.lit(None)
    with suppress(UserError):
        prompts = pl.col(find_column(table, "prompt"))
    chosen = table.select(text=texts, prompt=prompts)

    def rows() -> Iterator[Text]:
        number = 0
        with table_errors(path):
            for batch in chosen.collect_batches(chunk_size=_ROWS_AT_ONCE):
                for text, prompt in batch.iter_rows():
                    number += 1
                    known = prompt if prompt is None or isinstance(prompt, list) else str(prompt)
                    yield Text(f"row {number}", text, known or None)
        if not number:
            raise UserError(f"{path} has a header and no texts. Add some rows.")

    return rows()
