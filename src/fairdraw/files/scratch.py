"""Arrays larger than memory: walked in chunks, and kept in files that vanish with the process."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from fairdraw.errors import UserError
from fairdraw.files.atomic import DISK_FULL
from fairdraw.files.cache import cache_folder

CHUNK_VALUES = 1 << 22


def chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index of the first row, rows), a few million values at a time."""
    step = max(1, CHUNK_VALUES // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), step):
        yield start, np.asarray(array[start : start + step])


@contextmanager
def scratch_file(expected_bytes: int = 0) -> Iterator[IO[bytes]]:
    """An unnamed file. Its space is freed once it is closed and nothing maps it."""
    folder = cache_folder("scratch")
    remedy = "Free some space, set FAIRDRAW_CACHE to a folder on a larger disk, or use less data."
    if expected_bytes > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The data needs {expected_bytes / 1e9:,.1f} GB in {folder}, "
            f"which has {free / 1e9:,.1f} GB free. {remedy}"
        )
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise UserError(f"The disk of {folder} is full. {remedy}") from error


def spool(blocks: Iterable[np.ndarray], dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
    """Join `blocks` into a read-only memory map of `shape`, or of fewer rows if they run out."""
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    with scratch_file(shape[0] * row_bytes) as file:
        # Plain writes report a full disk, where writes to a map would kill the process.
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)
        file.flush()
        if not file.tell():
            return np.empty((0, *shape[1:]), dtype)
        return np.memmap(file, dtype, "r", shape=(file.tell() // row_bytes, *shape[1:]))
