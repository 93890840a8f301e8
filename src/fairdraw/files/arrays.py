"""Array files (.npy, .npz and IDX) as memory maps. Nothing is ever unpickled."""

import gzip
import logging
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal, NamedTuple

import numpy as np

from fairdraw.errors import UserError
from fairdraw.files.names import listing
from fairdraw.files.scratch import CHUNK_VALUES, spool

log = logging.getLogger(__name__)

IDX_NAME = re.compile(r"(idx\d-\w+|-ubyte|\.idx\d?)(\.gz)?$", re.IGNORECASE)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
EXAMPLE_KEYS = ("x_train", "train_x", "train_images", "train_data", "images", "x", "data")
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")
MAX_DEFLATE_RATIO = 1032

Stream = IO[bytes] | BufferedIOBase


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"


def read_array(path: Path) -> np.ndarray:
    """A .npy or IDX file, plain or gzipped."""
    with _naming_damage(path), path.open("rb") as file:
        size = path.stat().st_size
        if file.peek(2).startswith(b"\x1f\x8b"):
            with gzip.open(file) as stream:
                return _unpack(stream, size * MAX_DEFLATE_RATIO)
        header = _read_header(file)
        if not _count_bytes(header, size - file.tell()):
            return np.empty(header.shape, header.dtype)
        return np.memmap(file, header.dtype, "r", file.tell(), header.shape, header.order)


def read_npz(
    path: Path, labels_key: str | None, find_labels: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The examples in a .npz file, and its labels: those named, or else the evident ones."""
    with _naming_damage(path), zipfile.ZipFile(path) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        shapes = {}
        for key, member in members.items():
            with archive.open(member) as stream:
                shapes[key] = _read_header(stream).shape

        def unpack(key: str) -> np.ndarray:
            with archive.open(members[key]) as stream:
                return _unpack(stream, members[key].file_size)

        if labels_key is not None and labels_key not in shapes:
            raise UserError(
                f"--labels {labels_key} is neither a file nor an array in {path}. "
                f"Choose from: {listing(shapes)}."
            )
        key = _examples_key(path, {k: shape for k, shape in shapes.items() if k != labels_key})
        if labels_key is None and find_labels:
            labels_key = _labels_key(key, shapes)
        if len(shapes) > 1:
            with_labels = f", with labels from {labels_key!r}" if labels_key else ""
            log.info("Of the arrays %s, using %r%s.", listing(shapes), key, with_labels)
        return unpack(key), unpack(labels_key) if labels_key else None


def find_idx_images(folder: Path) -> Path | None:
    """The training images of a folder laid out as MNIST ships."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    found = [path for path in files if re.match(r"[^.]*images.idx3", path.name)]
    # A file and its gzipped copy are one choice.
    choices = [path for path in found if "train" in path.name] or found
    if len({path.name.removesuffix(".gz") for path in choices}) > 1:
        names = listing(path.name for path in choices)
        raise UserError(f"{folder} holds several sets of images: {names}. Give the path of one.")
    return choices[0] if choices else None


def find_idx_labels(images: Path) -> Path | None:
    """The labels file that ships beside an IDX file of images."""
    name, renamed = re.subn(r"images(.)idx3", r"labels\1idx1", images.name.removesuffix(".gz"))
    siblings = (images.with_name(name), images.with_name(f"{name}.gz"))
    return next((path for path in siblings if renamed and path.is_file()), None)


def _examples_key(path: Path, shapes: dict[str, tuple[int, ...]]) -> str:
    keys = [key for key in shapes if len(shapes[key]) > 1] or [key for key in shapes if shapes[key]]
    by_name = {key.lower(): key for key in keys}
    choices = [by_name[name] for name in EXAMPLE_KEYS if name in by_name][:1] or keys
    if len(choices) != 1:
        held = listing(f"{key} {shape}" for key, shape in shapes.items()) or "no arrays"
        raise UserError(
            f"Cannot tell which array holds the examples: {path} has {held}. "
            "Save them under the key 'data', or alone as .npy."
        )
    return choices[0]


def _labels_key(examples: str, shapes: dict[str, tuple[int, ...]]) -> str | None:
    fitting = {
        key.lower(): key
        for key, shape in shapes.items()
        if key != examples and len(shape) <= 2 and shape[:1] == shapes[examples][:1]
    }
    partners = [re.sub("images|data|x", word, examples.lower()) for word in ("y", "labels")]
    return next((fitting[name] for name in (*partners, *LABEL_KEYS) if name in fitting), None)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError, EOFError, TokenError, struct.error, zlib.error, gzip.BadGzipFile,
        zipfile.BadZipFile,
    ) as error:  # fmt: skip
        raise UserError(
            f"Cannot read {path}: {str(error).rstrip('.')}. "
            "Download it again, or save it as an array of numbers with numpy.save."
        ) from error


def _read_header(stream: Stream) -> _Header:
    magic = stream.read(4)
    if magic == b"\x93NUM":
        npy = np.lib.format
        first_version = stream.read(4) == b"PY\x01\x00"
        read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream)
        return _Header(shape, dtype, "F" if fortran else "C")
    if len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in IDX_TYPES:
        shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
        return _Header(shape, np.dtype(IDX_TYPES[magic[2]]))
    raise ValueError("it does not start as a .npy or IDX file does")


def _count_bytes(header: _Header, available: int) -> int:
    if header.dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are unsafe to load")
    needed = math.prod(header.shape) * header.dtype.itemsize
    if not 0 <= needed <= available:
        raise ValueError(f"it is too short for the shape {header.shape} in its header")
    return needed


def _unpack(stream: Stream, most_bytes: int) -> np.ndarray:
    header = _read_header(stream)
    needed = _count_bytes(header, most_bytes)
    blocks = (
        np.frombuffer(stream.read(min(CHUNK_VALUES, needed - start)), np.uint8)
        for start in range(0, needed, CHUNK_VALUES)
    )
    raw = spool(blocks, np.uint8, (needed,))
    stream.read(1)  # Reaching the end verifies the checksum.
    _count_bytes(header, len(raw))
    return raw.view(header.dtype).reshape(header.shape, order=header.order)
