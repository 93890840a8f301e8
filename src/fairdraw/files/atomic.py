"""Outputs that appear whole or not at all."""

import errno
import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fairdraw.errors import UserError
from fairdraw.files.cache import cache_folder

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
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


def _digest(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:24]


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Be the only process that writes `path`, and clear up after any that was killed at it."""
    from filelock import FileLock, Timeout

    target = path.expanduser().resolve()
    try:
        held = FileLock(cache_folder("locks") / _digest(target), is_singleton=True).acquire(0)
    except Timeout as error:
        raise UserError(
            f"Another process is writing {path}. Wait, or choose another name."
        ) from error
    with held:
        remove_leftovers(target.parent, f"{_digest(target.name)}-")
        remove_leftovers(target, f"{_digest('')}-")
        yield


@contextmanager
def staging_folder(parent: Path, name: str = "") -> Iterator[Path]:
    """A hidden temporary folder, from which `name`, or any files, are renamed into `parent`."""
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{_STAGING_PREFIX}{_digest(name)}-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as staging:
        try:
            yield Path(staging)
        except Exception as error:
            # Libraries report a full disk in errors of their own, and without the output's name.
            found = re.search(r"(?:os error|Errno) (\d+)", str(error))
            if found and (code := int(found[1])) in DISK_FULL:
                raise OSError(code, os.strerror(code), str(parent / name)) from error
            raise


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file at; it becomes `destination` if all goes well."""
    target = destination.resolve()
    with staging_folder(target.parent, target.name) as staging:
        yield (staged := staging / destination.name)
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        staged.replace(target)


def move_model(staging: Path, out: Path, index: str, stale: Iterable[Path] = ()) -> None:
    """A folder is a model only once it has its `index` file, so that goes first and comes last."""
    files = [path for path in staging.rglob("*") if path.is_file()]
    usual = next(path for path in files if path.suffix == ".json").stat().st_mode
    for path in (out / index, *stale):
        path.unlink(missing_ok=True)
    for path in sorted(files, key=lambda path: path == staging / index):
        (target := out / path.relative_to(staging)).parent.mkdir(exist_ok=True)
        path.chmod(usual)  # safetensors leaves its files private
        path.replace(target)


def remove_leftovers(folder: Path, start: str = "") -> None:
    """Delete what killed writers left in `folder`. The caller must be their only successor."""
    for staging in folder.glob(f"{_STAGING_PREFIX}{start}*"):
        shutil.rmtree(staging)
