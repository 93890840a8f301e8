"""Outputs that appear whole or not at all."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fairdraw.errors import UserError

STAGING_MARK = ".partial-"


def refuse_overwrite(path: Path, force: bool) -> None:
    """Stop before any work is done if `path` holds something. An empty folder is free."""
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not force:
        raise UserError(f"{path} already exists. Choose another name, or pass --force.")


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at; it becomes `destination` if all goes well."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{destination.name}{STAGING_MARK}", dir=destination.parent
    ) as staging:
        staged = Path(staging, destination.name)
        yield staged
        if staged.is_file():
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
        elif destination.is_dir():
            # A rename cannot replace a full folder, so the old one leaves with the staging area.
            destination.replace(Path(staging, f"{destination.name}.old"))
        staged.replace(destination)


def remove_leftovers(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for staging in folder.glob(f".*{glob.escape(STAGING_MARK)}*"):
        shutil.rmtree(staging)
