"""Writing samples as they come, in the form that the path's ending asks for."""

import csv
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from fairdraw.errors import UserError
from fairdraw.files import pictures
from fairdraw.files.atomic import atomic_path, refuse_overwrite, staging_folder
from fairdraw.files.table_writer import as_text

MAX_PICTURE_VALUES = 50_000_000
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_SAMPLE_FILE = re.compile(r"sample-\d{5,}(-.*)?\.(png|txt)")


@dataclass(frozen=True)
class Samples:
    """Images N×C×H×W in [−1, 1] or vectors N×D, and the class of each if the model has classes."""

    values: np.ndarray
    classes: Sequence[str] = ()


def check_output(path: Path, count: int, shape: Sequence[int], force: bool) -> None:
    """Refuse, before any work, what `write_samples` could not or should not do."""
    suffix, are_images = output_suffix(path), len(shape) == 3
    if suffix not in (("", ".png", ".npy") if are_images else (*_DELIMITERS, ".png", ".npy")):
        forms = "a folder, a .png grid" if are_images else "a .csv, a .txt, a .png plot"
        raise UserError(f"Cannot write these samples to {path}. Give {forms} or a .npy file.")
    if are_images and suffix != ".npy" and shape[0] not in (1, 3):
        raise UserError(f"Samples with {shape[0]} channels are not pictures. Write a .npy file.")
    if suffix == ".png" and count * math.prod(shape) > MAX_PICTURE_VALUES:
        most = MAX_PICTURE_VALUES // math.prod(shape)
        raise UserError(f"One picture holds at most {most:,} of these samples. Write a .npy file.")
    refuse_file_as_folder(path)
    refuse_overwrite(path, force)


def refuse_file_as_folder(path: Path) -> None:
    if not output_suffix(path) and path.is_file():
        raise UserError(f"{path} is a file, and this output is a folder. Choose another name.")


def write_samples(
    path: Path, batches: Iterable[Samples], count: int, columns: Sequence[str] = ()
) -> None:
    """Write `count` samples. Only a .png keeps more than one batch in memory."""
    if not (suffix := output_suffix(path)):
        _write_folder(path, batches, count)
        return
    with atomic_path(path) as staged:
        if suffix == ".npy":
            _write_array(staged, iter(batches), count)
        elif suffix in _DELIMITERS:
            _write_table(staged, batches, columns, _DELIMITERS[suffix])
        elif columns:
            pictures.save_scatter(staged, np.concatenate([b.values for b in batches]), columns)
        else:
            pictures.grid([x for b in batches for x in pictures.to_bytes(b.values)]).save(staged)


def output_suffix(path: Path) -> str:
    """The file type; empty for a folder, whose name may end like `guidance-1.5`."""
    return "" if path.is_dir() or not path.suffix[1:2].isalpha() else path.suffix.lower()


def _write_array(path: Path, batches: Iterator[Samples], count: int) -> None:
    first = next(batches)
    header = {"descr": first.values.dtype.str, "fortran_order": False}
    with path.open("wb") as file:
        shape = (count, *first.values.shape[1:])
        np.lib.format.write_array_header_1_0(file, {**header, "shape": shape})
        for batch in chain([first], batches):
            file.write(batch.values.tobytes())


def _write_table(
    path: Path, batches: Iterable[Samples], columns: Sequence[str], delimiter: str
) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        for index, batch in enumerate(batches):
            if not index:
                label = "sampled_class" if "class" in columns else "class"
                writer.writerow(map(as_text, [*columns, label] if batch.classes else columns))
            rows = batch.values.tolist()
            for row, name in zip(rows, batch.classes, strict=False):
                row.append(as_text(name))
            writer.writerows(rows)


def _write_folder(folder: Path, batches: Iterable[Samples], count: int) -> None:
    written = 0
    with sample_folder(folder) as staging:
        for batch in batches:
            for index, image in enumerate(pictures.to_bytes(batch.values)):
                label = (
                    re.sub(r"\W+", "-", f"-{batch.classes[index][:40]}") if batch.classes else ""
                )
                pictures.to_picture(image).save(
                    staging / f"{sample_name(written, count)}{label}.png"
                )
                written += 1


def sample_name(index: int, count: int) -> str:
    return f"sample-{index:0{max(5, len(str(count - 1)))}}"


@contextmanager
def sample_folder(folder: Path) -> Iterator[Path]:
    """Replace the folder's samples once all the new ones exist. Its other files stay."""
    # The folder itself is never renamed: it may be a mount point, or a shell's current folder.
    with staging_folder(folder) as staging:
        yield staging
        kinds = {path.suffix for path in staging.iterdir()}
        with os.scandir(folder) as entries:
            for old in entries:
                if _SAMPLE_FILE.fullmatch(old.name) and Path(old).suffix in kinds:
                    Path(old).unlink()
        with os.scandir(staging) as entries:
            for new in entries:
                Path(new).replace(folder / new.name)
