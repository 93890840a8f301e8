"""Training data from a folder of images or of recordings, an array or a table."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fairdraw.errors import UserError, require_between
from fairdraw.files import arrays, audio
from fairdraw.files.captions import captions_of, read_captions
from fairdraw.files.classes import index_classes
from fairdraw.files.folders import first_suffixes
from fairdraw.files.images import IMAGE_SUFFIXES, read_image_folder
from fairdraw.files.pixels import BYTE_RANGE, Size, prepare_images
from fairdraw.files.scratch import chunks, spool
from fairdraw.files.tables import is_table

log = logging.getLogger(__name__)

MAX_SIDE = 4096
MAX_VECTOR_LENGTH = 1_000_000


@dataclass(frozen=True)
class Dataset:
    """Examples to train on or to compare with.

    Attributes:
        examples: Images N×C×H×W with 1 or 3 channels, or vectors N×D. It may be a read-only
            view of a memory map, with any strides and any real type.
        pixel_range: The stored values that mean black and white; None for vectors.
        labels: N int64 indices into `class_names`; None without classes.
        class_names: Empty without classes.
        columns: The names of the table's columns that were used; empty for other data.
        captions: One for each image, or none at all.
        rate: The samples a second, if `examples` are those of one long sound.
    """

    examples: np.ndarray
    pixel_range: tuple[float, float] | None = None
    labels: np.ndarray | None = None
    class_names: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    captions: tuple[str, ...] = ()
    rate: int | None = None

    def values(self, rows: slice | np.ndarray = np.s_[:]) -> np.ndarray:
        """Images as floats in [−1, 1], or vectors as they are."""
        if self.pixel_range is None:
            return np.asarray(self.examples[rows])
        black, white = self.pixel_range
        return ((self.examples[rows].astype(float) - black) * (2 / (white - black)) - 1).astype(
            "f4"
        )

    def part(self, rows: np.ndarray) -> "Dataset":
        labels = None if self.labels is None else self.labels[rows]
        captions = tuple(self.captions[row] for row in rows) if self.captions else ()
        return replace(self, examples=self.examples[rows], labels=labels, captions=captions)

    def fingerprint(self, conditions: bool = True) -> str:
        """A hash of the content, whatever its path and its order in memory."""
        if not conditions:
            return replace(self, labels=None, class_names=(), captions=()).fingerprint()
        form = (self.examples.shape, self.examples.dtype.str, self.pixel_range, self.class_names)
        digest = hashlib.sha256(ascii((*form, *filter(None, (self.captions, self.rate)))).encode())
        for array in (self.examples, self.labels):
            for _, block in () if array is None else chunks(array):
                digest.update(np.ascontiguousarray(block).data)
        return digest.hexdigest()


def read_dataset(
    source: str | os.PathLike[str] | np.ndarray,
    *,
    size: tuple[int, int] | None = None,
    longest_side: int = 64,
    columns: Sequence[str] = (),
    labels: str | None = None,
    use_classes: bool = True,
    use_captions: bool = False,
    rate: int | None = None,
    one_image: bool = False,
) -> Dataset:
    """Read images or vectors by the rules in docs/data.md.

    Args:
        source: A folder of images, a .npy, .npz or IDX file, a table, or an array.
        size: The (height, width) to scale and crop images to. By default, their own.
        longest_side: Without `size`, larger images are scaled down to this.
        columns: The columns of a table to use. By default, those that hold numbers.
        labels: A table's class column, a key of the .npz, or a .npy or IDX file of labels.
        use_classes: False ignores class folders and labels.
        use_captions: Whether a metadata file beside images gives captions, in place of classes.
        rate: The sampling rate to read a folder of audio files at.
        one_image: Whether `source` may be a single image's file.
    """
    require_between("--rate", rate, audio.LOWEST_RATE, audio.HIGHEST_RATE)
    if not all(1 <= side <= MAX_SIDE for side in size or (longest_side,)):
        raise UserError(f"Image sides must be from 1 to {MAX_SIDE} pixels. Try --size 64.")
    size = (size[0], size[1]) if size else None  # a run stores it as a list
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    try:
        if path and path.is_file() and is_table(path):
            return _from_table(path, size, columns, labels, use_classes)
        if columns:
            raise UserError("--column applies to tables only. Check the path, or leave it out.")
        labels = labels if use_classes else None
        if path and _holds_audio(path):
            _refuse_size(size)
            sound, rate = audio.join_recordings(path, rate)
            return Dataset(sound, rate=rate)
        if rate:
            raise UserError("--rate is for a folder of audio files, and this data is not one.")
        if path and one_image and path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
            return _from_folder(path, size, longest_side, None, False, False)
        if path and path.is_dir():
            if not (idx_images := arrays.find_idx_images(path)):
                return _from_folder(path, size, longest_side, labels, use_classes, use_captions)
            log.info("Using %s.", path := idx_images)
        array, found = (
            _read_arrays(path, labels, use_classes) if path else (np.asarray(source), None)
        )
        if labels is not None and found is None:
            found = _read_labels(labels)
        return _from_array(array, found, size, longest_side)
    except OSError as error:
        raise UserError(
            f"Cannot open {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error


def _holds_audio(path: Path) -> bool:
    """And no images, but for a few such as album covers."""
    if not path.is_dir():
        return path.is_file() and path.suffix.lower() in audio.AUDIO_SUFFIXES
    suffixes = first_suffixes(path)
    sounds = sum(x in audio.AUDIO_SUFFIXES | audio.FOREIGN_SUFFIXES for x in suffixes)
    return sounds > 2 * sum(x in IMAGE_SUFFIXES for x in suffixes)


def _classes(labels: np.ndarray | None) -> tuple[np.ndarray | None, tuple[str, ...]]:
    return (None, ()) if labels is None else index_classes(labels)


def _refuse_size(size: Size | None) -> None:
    if size:
        raise UserError(
            "--size applies to images, and this data is not. "
            "Leave it out, or save the data as an array N×H×W."
        )


def _from_table(
    path: Path, size: Size | None, columns: Sequence[str], labels: str | None, use_classes: bool
) -> Dataset:
    from fairdraw.files.vectors import read_vectors  # Polars is slow to import.

    _refuse_size(size)
    vectors, found, names = read_vectors(path, columns, labels, use_classes)
    return Dataset(vectors, None, *_classes(found), names)


def _from_folder(
    folder: Path,
    size: Size | None,
    longest_side: int,
    labels: str | None,
    use_classes: bool,
    use_captions: bool,
) -> Dataset:
    if labels is not None:
        raise UserError("Images take their classes from subfolders. Leave out --labels.")
    known = read_captions(folder) if use_captions else {}
    images, found, paths = read_image_folder(folder, size, longest_side, use_classes and not known)
    if known:
        return Dataset(images, BYTE_RANGE, captions=captions_of(paths, known))
    return Dataset(images, BYTE_RANGE, *_classes(found))


def _read_arrays(
    path: Path, labels: str | None, use_classes: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The examples at `path`, and the labels that come with them unless a file replaces those."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}. Check the path.")
    suffix = path.suffix.lower()
    find_labels = use_classes and labels is None
    if suffix == ".npz":
        key = None if labels is None or Path(labels).is_file() else labels
        return arrays.read_npz(path, key, find_labels)
    if suffix in IMAGE_SUFFIXES:
        raise UserError(f"{path} is one image. Give the folder that holds all of them.")
    if not (path.name.lower().endswith((".npy", ".npy.gz")) or arrays.IDX_NAME.search(path.name)):
        raise UserError(
            f"{path} is not a known kind of data. Give a folder of images (unpack archives first), "
            "a .npy, .npz or IDX file, or a .csv, .tsv, .jsonl, .parquet or .xlsx table."
        )
    sibling = arrays.find_idx_labels(path) if find_labels else None
    if sibling:
        log.info("Using the labels in %s. --no-classes ignores them.", sibling.name)
    return arrays.read_array(path), arrays.read_array(sibling) if sibling else None


def _read_labels(name: str) -> np.ndarray:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--labels {name} is not a file. Give a .npy or IDX file of labels.")
    return arrays.read_array(path)


def _from_array(
    array: np.ndarray, labels: np.ndarray | None, size: Size | None, longest_side: int
) -> Dataset:
    if array.dtype.kind not in "biuf":
        raise UserError(f"The array holds {array.dtype}. Convert it to plain real numbers.")
    if not 1 <= array.ndim <= 4 or not array.size:
        raise UserError(
            f"An array of shape {array.shape} holds neither vectors nor images. "
            "Give N, N×D, N×H×W, N×H×W×C or N×C×H×W, with no empty axis."
        )
    if array.ndim == 2 and array.shape[1] > MAX_VECTOR_LENGTH:
        raise UserError(
            f"The vectors have {array.shape[1]:,} values each, and the limit is "
            f"{MAX_VECTOR_LENGTH:,}. Put one example in each row."
        )
    if array.ndim <= 2:
        _refuse_size(size)
    classes = _classes(None if labels is None else _flat_labels(labels, len(array)))
    _refuse_non_finite(array, "data")
    if not array.dtype.isnative:
        array = spool((b for _, b in chunks(array)), array.dtype.newbyteorder("="), array.shape)
    if array.ndim <= 2:
        return Dataset(array.reshape(len(array), -1), None, *classes)
    return Dataset(*prepare_images(array, size, longest_side), *classes)


def _flat_labels(labels: np.ndarray, count: int) -> np.ndarray:
    _refuse_non_finite(np.atleast_1d(labels), "labels")
    if labels.shape[:1] == (count,) and labels.dtype.kind in "biufSU":
        if labels.size == count:
            return labels.reshape(count)
        is_grid = labels.ndim == 2 and labels.dtype.kind in "biuf"
        if is_grid and (np.count_nonzero(labels, axis=1) == 1).all():
            return labels.argmax(axis=1)
    raise UserError(
        f"There are {count:,} examples, but the labels have the shape {labels.shape}. "
        "Give one label (or one-hot row) for each with --labels, or pass --no-classes."
    )


def _refuse_non_finite(array: np.ndarray, what: str) -> None:
    for start, block in chunks(array) if array.dtype.kind == "f" else ():
        if not (finite := np.isfinite(block)).all():
            place = np.unravel_index(finite.argmin(), block.shape)
            raise UserError(
                f"Row {start + place[0]} of the {what} (counting from 0) holds {block[place]}. "
                "Remove or replace the values that are not finite."
            )
