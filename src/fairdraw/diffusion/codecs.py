"""Between users' data and the tensors that a network sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fairdraw.errors import UserError
from fairdraw.files.scratch import chunks


@dataclass(frozen=True)
class Pixels:
    """C×H×W images in [−1, 1], with edges repeated until the U-Net can halve them evenly."""

    data_shape: Sequence[int]
    multiple: int = 1
    pixel_range: Sequence[float] = (-1, 1)
    columns: Sequence[str] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        channels, *sides = self.data_shape
        return (channels, *(side + -side % self.multiple for side in sides))

    def encode(self, images: np.ndarray) -> Tensor:
        black, white = self.pixel_range
        scaled = (images.astype(np.float64) - black) * (2 / (white - black)) - 1
        below, right = np.subtract(self.shape, self.data_shape)[1:].tolist()
        return functional.pad(torch.from_numpy(scaled).float(), (0, right, 0, below), "replicate")

    def decode(self, tensors: Tensor) -> np.ndarray:
        _, height, width = self.data_shape
        return tensors[..., :height, :width].clamp(-1, 1).contiguous().numpy(force=True)


@dataclass(frozen=True)
class Standardised:
    """Vectors with each coordinate at mean 0 and variance 1. A constant one stays constant."""

    mean: Sequence[float]
    scale: Sequence[float]
    columns: Sequence[str]

    @classmethod
    def fit(cls, vectors: np.ndarray, columns: Sequence[str] = ()) -> "Standardised":
        # Offsets from the first row keep the digits of large values, such as timestamps.
        origin = vectors[0].astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            offset = sum((block - origin).sum(0) for _, block in chunks(vectors)) / len(vectors)
            mean = origin + offset
            squares = sum(((block - mean) ** 2).sum(0) for _, block in chunks(vectors))
        if not np.isfinite(squares).all():
            raise UserError("The data holds values too large to square. Rescale it.")
        names = list(columns) or [f"x{index}" for index in range(len(mean))]
        return cls(mean.tolist(), np.sqrt(squares / len(vectors)).tolist(), names)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.mean),)

    data_shape = shape

    def encode(self, vectors: np.ndarray) -> Tensor:
        scale = np.asarray(self.scale)
        return torch.from_numpy((vectors - np.asarray(self.mean)) / (scale + (scale == 0))).float()

    def decode(self, tensors: Tensor) -> np.ndarray:
        return tensors.numpy(force=True) * np.asarray(self.scale) + np.asarray(self.mean)


Codec = Pixels | Standardised


def build_codec(description: Mapping[str, Any]) -> Codec:
    return (Pixels if description["kind"] == "pixels" else Standardised)(**description["config"])
