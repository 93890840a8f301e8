"""Captions beside images, as the image folders of Hugging Face data sets have them."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fairdraw.errors import UserError
from fairdraw.files.folders import walk
from fairdraw.files.names import listing
from fairdraw.files.tables import fold_name, scan_table, table_errors

log = logging.getLogger(__name__)

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_COLUMNS = ("text", "caption", "prompt", "description")


def _key(path: Path) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path))


def _read(path: Path) -> Iterator[tuple[str, str]]:
    import polars as pl

    table = scan_table(path)
    columns = {fold_name(name): name for name in table.collect_schema()}
    text = next((columns[name] for name in _COLUMNS if name in columns), None)
    if text is None or "filename" not in columns:
        log.warning("%s gives no captions: that takes the columns file_name and text.", path)
        return
    with table_errors(path):
        rows = table.select(pl.col(columns["filename"]).cast(pl.String), text).collect().rows()
    for name, caption in rows:
        # Of several captions, the first.
        first = next(iter(caption), None) if isinstance(caption, list) else caption
        if name and first is not None:
            yield _key(path.parent / name.strip().replace("\\", "/")), " ".join(str(first).split())


def read_captions(folder: Path) -> dict[str, str]:
    """By their images' paths, from all metadata files in and under the folder."""
    tables = [folder.joinpath(*parts) for parts in walk(folder) if parts[-1].lower() in _NAMES]
    if known := dict(pair for path in tables for pair in _read(path)):
        log.info("Using the captions in %s. --no-captions ignores them.", listing(tables, 2))
    return known


def captions_of(images: Sequence[Path], known: Mapping[str, str]) -> tuple[str, ...]:
    """Empty for an image that has none."""
    folded = {name.casefold(): caption for name, caption in known.items()}
    captions = [known.get(_key(x)) or folded.get(_key(x).casefold(), "") for x in images]
    if not any(captions):
        raise UserError(
            f"No file_name in the metadata is one of the images, such as {images[0]}. Give paths "
            "from the table's folder, or pass --no-captions."
        )
    if bare := [image.name for image, caption in zip(images, captions, strict=True) if not caption]:
        log.warning("%d image(s) have no caption: %s.", len(bare), listing(bare, 5))
    return tuple(captions)
