"""Finding the files of a data set in a folder."""

import logging
import os
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path

from fairdraw.errors import UserError
from fairdraw.files.names import listing, natural_key

log = logging.getLogger(__name__)

TRAINING_NAMES = frozenset({"train", "training", "train_set", "training_set"})
HELD_OUT_NAMES = frozenset(
    {"dev", "eval", "test", "test_set", "testing", "val", "valid", "validation"}
)
MAX_FILES = 20_000_000

# A file's path below the data folder, in parts.
Parts = tuple[str, ...]


def walk(folder: Path, parts: Parts = (), above: tuple[Path, ...] = ()) -> Iterator[Parts]:
    real = folder.resolve()
    if real in above:  # A link that leads back up.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name))
    except PermissionError:
        if not parts:
            raise
        log.warning("Skipped %s: no permission to open it.", folder)
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from walk(Path(entry), (*parts, entry.name), (*above, real))
        else:
            yield (*parts, entry.name)


def first_suffixes(folder: Path) -> list[str]:
    """Of enough files to tell what a folder holds."""
    return [Path(parts[-1]).suffix.lower() for parts in islice(walk(folder), 10_000)]


def find_files(
    folder: Path, suffixes: Container[str], unreadable: Container[str], kind: str, formats: str
) -> tuple[Path, list[Parts]]:
    """The folder that really holds the data, and its files of a `kind`, such as "images"."""
    files, foreign = [], []
    for count, parts in enumerate(walk(folder)):
        if count == MAX_FILES:
            raise UserError(f"{folder} holds over {MAX_FILES:,} files. Give a part of it.")
        suffix = Path(parts[-1]).suffix.lower()
        if suffix in suffixes:
            files.append(parts)
        elif suffix in unreadable:
            foreign.append(Path(*parts))
    unread = f"a format that cannot be read: {listing(foreign, 5)}. Convert them to {formats}."
    if foreign and not files:
        raise UserError(f"The {kind} in {folder} have {unread}")
    if not files:
        raise UserError(
            f"{folder} holds no {kind}. Give a folder of {formats} files, "
            "or the path of a table or an array file."
        )
    if foreign:
        log.warning("Skipped %d of the %s, in %s", len(foreign), kind, unread)
    return _unwrap(folder, files)


def _unwrap(folder: Path, files: list[Parts]) -> tuple[Path, list[Parts]]:
    """Step into a lone subfolder, as unpacking leaves, and into the training part of a split."""
    tops = {parts[0] for parts in files if len(parts) > 1}
    kept = [top for top in tops if top.lower() not in HELD_OUT_NAMES]
    if len(tops) == 1 and all(len(parts) > 1 for parts in files):
        (inner,) = tops
    elif len(tops) > 1 and len(kept) == 1 and kept[0].lower() in TRAINING_NAMES:
        (inner,) = kept
        log.info("Using only %s. To use another part, give its folder.", folder / inner)
    else:
        return folder, files
    return _unwrap(folder / inner, [parts[1:] for parts in files if parts[0] == inner])
