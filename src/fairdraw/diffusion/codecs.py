"""Between users' values and the tensors that a network sees.

Values are images N×C×H×W in [−1, 1], or vectors N×D in their own units.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fairdraw.diffusion.spectrograms import Waveform
from fairdraw.errors import UserError
from fairdraw.files.scratch import chunks
from fairdraw.nets.autoencoder import Autoencoder


def _rounded_up(shape: Sequence[int], multiple: int) -> tuple[int, ...]:
    return (shape[0], *(side + -side % multiple for side in shape[1:]))


def _padded(images: Tensor, shape: Sequence[int]) -> Tensor:
    """With their last row and column repeated."""
    if images.shape[1:] == tuple(shape):
        return images
    below, right = np.subtract(shape, images.shape[1:])[1:].tolist()
    return functional.pad(images, (0, right, 0, below), "replicate")


def in_parts(tensors: Tensor, shape: Sequence[int]) -> Sequence[Tensor]:
    """Few enough at a time for an autoencoder's activations on data of this shape."""
    return tensors.split(max(1, 2**17 // int(np.prod(shape))))


@dataclass(frozen=True)
class Pixels:
    """Images, with edges repeated until a network can halve them evenly."""

    data_shape: Sequence[int]
    multiple: int = 1
    columns: ClassVar[Sequence[str]] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return _rounded_up(self.data_shape, self.multiple)

    def encode(self, images: np.ndarray) -> Tensor:
        return _padded(torch.tensor(images, dtype=torch.float32), self.shape)

    def decode(self, tensors: Tensor) -> np.ndarray:
        _, height, width = self.data_shape
        return tensors[..., :height, :width].clamp(-1, 1).contiguous().numpy(force=True)


@dataclass(frozen=True)
class Standardised:
    """Vectors with each coordinate at mean 0 and variance 1. A constant one stays constant."""

    mean: Sequence[float]
    scale: Sequence[float]
    columns: Sequence[str]
    multiple: ClassVar[int] = 1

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


@dataclass(frozen=True)
class Latent:
    """An autoencoder's mean codes, less `mean` in each channel and over `scale`."""

    autoencoder: Autoencoder
    outer: Pixels | Standardised
    mean: Sequence[float] = (0,)
    scale: float = 1
    multiple: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return _rounded_up(self.autoencoder.config.code_shape, self.multiple)

    @property
    def data_shape(self) -> Sequence[int]:
        return self.outer.data_shape

    @property
    def columns(self) -> Sequence[str]:
        return self.outer.columns

    def _centre(self) -> Tensor:
        return self.autoencoder.log_scale.new_tensor(self.mean).view(-1, *[1] * len(self.shape[1:]))

    def _parts(self, tensors: Tensor) -> Sequence[Tensor]:
        return in_parts(tensors.to(self.autoencoder.log_scale.device), self.outer.shape)

    @torch.no_grad()
    def encode(self, values: np.ndarray) -> Tensor:
        parts = [self.autoencoder.encode(x)[0] for x in self._parts(self.outer.encode(values))]
        return _padded((torch.cat(parts) - self._centre()) / self.scale, self.shape).cpu()

    @torch.no_grad()
    def decode(self, tensors: Tensor) -> np.ndarray:
        crop = (slice(None), *map(slice, self.autoencoder.config.code_shape))
        codes = (part * self.scale + self._centre() for part in self._parts(tensors[crop]))
        return self.outer.decode(torch.cat([self.autoencoder.decode(x)[0] for x in codes]))


Codec = Pixels | Standardised | Latent


def describe_codec(codec: Codec | Waveform) -> dict[str, Any]:
    """An autoencoder is stored with the network."""
    config = {each.name: getattr(codec, each.name) for each in fields(codec)}
    if config.pop("autoencoder", None):
        config["outer"] = describe_codec(config["outer"])
    return {"kind": type(codec).__name__.lower(), "config": config}


def build_codec(description: Mapping[str, Any], network: Any) -> Any:
    kind, config = description["kind"], dict(description["config"])
    if kind == "latent":
        return Latent(network.autoencoder, build_codec(config.pop("outer"), None), **config)
    if kind == "pixels":
        return Pixels(config["data_shape"], config["multiple"])
    return (Standardised if kind == "standardised" else Waveform)(**config)
