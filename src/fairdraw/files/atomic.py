"""Outputs that appear whole or not at all."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fairdraw.errors import UserError

_STAGING_PREFIX = ".fairdraw-partial-"


def refuse_overwrite(path: Path, force: bool) -> None:
    """Stop before any work is done if `path` holds something. An empty folder is free."""
    taken = any(path.glob("[!.]*")) if path.is_dir() else path.exists()
    if taken and not force:
        raise UserError(f"{path} already exists. Choose another name, or pass --force.")


def free_name(stem: str, suffix: str = "") -> Path:
    """In the current folder: the name itself, or else the first that is free with a number."""
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(path for name in names if not (path := Path(name + suffix)).exists())


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A hidden temporary folder, from which files move into `parent` by a rename."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as staging:
        yield Path(staging)


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file at; it becomes `destination` if all goes well."""
    target = destination.resolve()
    with staging_folder(target.parent) as staging:
        yield (staged := staging / destination.name)
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        staged.replace(target)


def remove_leftovers(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for staging in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(staging)
