"""Training data that is text: a corpus, or a table of sources and targets."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fairdraw.errors import UserError
from fairdraw.files import layout, tables
from fairdraw.files.audio import AUDIO_SUFFIXES
from fairdraw.files.folders import first_suffixes
from fairdraw.files.images import IMAGE_SUFFIXES
from fairdraw.files.scratch import CHUNK_VALUES
from fairdraw.files.texts import PLAIN_SUFFIXES, read_texts

log = logging.getLogger(__name__)

MAX_CHARACTERS = 1_000_000_000
_SIDES = ("source", "target")


def _fingerprint(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        for start in range(0, len(text), CHUNK_VALUES):
            digest.update(text[start : start + CHUNK_VALUES].encode(errors="surrogatepass"))
        digest.update(b"\xff")
    return digest.hexdigest()


@dataclass(frozen=True)
class Corpus:
    """One long text."""

    text: str

    def __post_init__(self) -> None:
        if not self.text or self.text.isspace():
            raise UserError("The text is empty. Check the file, or its column.")

    def fingerprint(self) -> str:
        return _fingerprint([self.text])


@dataclass(frozen=True)
class Pairs:
    """Each source with its target. A source may come again with another target."""

    sources: Sequence[str]
    targets: Sequence[str]

    def __post_init__(self) -> None:
        if not len(self.sources) or len(self.sources) != len(self.targets):
            raise UserError("Give one or more sources, each with a target.")
        if not all(isinstance(x, str) and x.strip() for x in (*self.sources, *self.targets)):
            raise UserError("Each source and each target must be a text that is not empty.")

    def fingerprint(self) -> str:
        return _fingerprint([*self.sources, *self.targets])


def kind_of(path: Path) -> str | None:
    """Whether a file or folder holds "text" or "pairs"; None for images, sound or numbers."""
    if path.is_dir():
        suffixes = first_suffixes(path)
        texts = sum(suffix in PLAIN_SUFFIXES for suffix in suffixes if suffix)
        others = sum(suffix in IMAGE_SUFFIXES or suffix in AUDIO_SUFFIXES for suffix in suffixes)
        return "text" if texts > 4 * others and 2 * texts > len(suffixes) else None
    suffix = tables.suffix_of(path)
    if not path.is_file() or not (tables.is_table(path) or suffix in PLAIN_SUFFIXES[1:]):
        return None
    if suffix in tables.DELIMITED or suffix in PLAIN_SUFFIXES:
        header, has_numbers = _first_lines(path)
        if suffix in PLAIN_SUFFIXES and not set(_SIDES) <= header:
            return None if has_numbers and suffix == ".txt" else "text"
    else:
        header = set(map(tables.fold_name, tables.scan_table(path).collect_schema()))
    return "pairs" if set(_SIDES) <= header else "text" if "text" in header else None


def _first_lines(path: Path) -> tuple[set[str], bool]:
    """If they are a table: its columns' names, and whether it has a column of numbers."""
    with tables.table_errors(path), tables.open_text(path) as file:
        lines = file.read(tables.SAMPLE_BYTES).splitlines(True)[: tables.SAMPLE_ROWS]
    rows = layout.split_lines(lines, layout.find_separator(lines))
    if not (filled := [row for row in rows if any(row)]):
        return set(), False
    body = [row for row in filled if len(row) == len(filled[len(filled) // 2])]
    numeric = (sum(map(layout.is_number, column)) for column in zip(*body, strict=True))
    names = set(map(tables.fold_name, layout.find_layout(rows).header or ()))
    return names, 2 * max(numeric) >= len(filled)


def read_corpus(path: Path, columns: Sequence[str] = ()) -> Corpus:
    """A file, the files of a folder, or a table's column, with a blank line between texts."""
    if len(columns) > 1:
        raise UserError("A corpus is one column of text. Give --column once.")
    texts, size = [], 0
    for each in read_texts(path, columns[0] if columns else "text", MAX_CHARACTERS):
        if (size := size + len(each.text)) > MAX_CHARACTERS:
            raise UserError(f"{path} holds over {MAX_CHARACTERS:,} characters. Give a part of it.")
        texts += [each.text] if each.text.strip() else []
    return Corpus(texts[0] if len(texts) == 1 else "\n\n".join(x.strip("\n") for x in texts))


def read_pairs(path: Path, columns: Sequence[str] = ()) -> Pairs:
    """Cells lose the spaces at their ends. A row with an empty side is passed over."""
    import polars as pl

    if len(columns) not in (0, 2):
        raise UserError("Give --column twice: first the source, then the target.")
    table = tables.scan_table(path)
    cells = {
        side: tables.text_column(table, name).str.strip_chars()
        for side, name in zip(_SIDES, columns or _SIDES, strict=True)
    }
    with tables.table_errors(path):
        whole = table.select(**cells).collect()
    kept = whole.filter(pl.all_horizontal(pl.all() != ""))
    if not len(kept):
        raise UserError(f"{path} has no row with both a source and a target. Add some.")
    if empty := len(whole) - len(kept):
        log.warning("Passed over %d row(s) of %s with an empty source or target.", empty, path)
    return Pairs(kept["source"].to_list(), kept["target"].to_list())
