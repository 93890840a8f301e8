"""A hub model's safetensors weights, read a piece at a time and without torch.

The safetensors package maps whole files, which doubles the resident memory while weights are
copied out, and gives NumPy no bfloat16.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fairdraw.errors import UserError
from fairdraw.files.hub import weight_files

# How the bits of each type of float are held.
HOLDERS: dict[str, type[np.generic]] = {"BF16": np.uint16, "F16": np.int16, "F32": np.float32}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Some of the rows, as `HOLDERS` says."""
        holder, row = np.dtype(HOLDERS[self.dtype]), self.size // self.shape[0]
        count = len(range(self.shape[0])[start:stop]) * row
        offset = self.offset + start * row * holder.itemsize
        return np.fromfile(self.path, holder, count, offset=offset).reshape(-1, *self.shape[1:])


def as_float32(held: NDArray[Any]) -> NDArray[np.float32]:
    if held.dtype == np.uint16:
        return np.left_shift(held, 16, dtype=np.uint32).view(np.float32)
    return (held.view(np.float16) if held.dtype == np.int16 else held).astype(np.float32)


def list_weights(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint by name; none if its weights are not safetensors files."""
    files = [path for path in weight_files(folder) if path.suffix == ".safetensors"]
    return {name: tensor for path in files for name, tensor in list_file(path)}


def list_file(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    try:
        with safe_open(path, "numpy"):  # checks the header against the file
            pass
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Fetch the model again."
        ) from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = file.tell() + entry["data_offsets"][0]
            yield name, StoredTensor(path, offset, entry["dtype"], tuple(entry["shape"]))
