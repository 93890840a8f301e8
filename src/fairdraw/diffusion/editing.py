"""Sampling that starts from given images or vectors: varying them, or filling in a part."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from fairdraw.diffusion.codecs import Codec
from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.diffusion.denoiser import Denoiser, Prediction
from fairdraw.diffusion.loading import Source
from fairdraw.diffusion.model import Model
from fairdraw.errors import UserError, require_between
from fairdraw.files import tables
from fairdraw.files.arrays import read_array
from fairdraw.files.datasets import Dataset, read_dataset

Given = Source | np.ndarray

_DEFAULT_STRENGTH = 0.5


def read_like(model: Conditioned, source: Given, what: str) -> Dataset:
    """Images or vectors in the model's shape."""
    return model.conformed(_read(model, source), what)


def _read(model: Conditioned, source: Given) -> Dataset:
    shape = tuple(model.codec.data_shape)
    path = None if isinstance(source, np.ndarray) else Path(source).expanduser()
    if path and path.is_file() and path.suffix.lower() == ".npy":
        source = read_array(path)
    if isinstance(source, np.ndarray) and source.shape in (shape, shape[-2:]):
        source = source[None]
    size = (shape[1], shape[2]) if model.makes_images else None
    columns = model.origin.get("reading", {}).get("columns") or ()
    is_table = path and tables.is_table(path)
    return read_dataset(
        source, size=size, columns=columns if is_table else (), use_classes=False, one_image=True
    )


@dataclass(frozen=True)
class Edit:
    """Sample i starts from original i, in turn. `masks` is true where it is drawn anew.

    `strength` runs from 0, which keeps an original, to 1, which keeps none of what is drawn anew.
    """

    originals: Dataset
    masks: np.ndarray | None
    strength: float

    @classmethod
    def read(
        cls, model: Conditioned, image: Given | None, mask: Given | None, strength: float | None
    ) -> "Edit | None":
        require_between("--strength", strength, 0, 1)
        if image is None:
            if mask is not None or strength is not None:
                raise UserError("--mask and --strength change a given image. Add --image.")
            return None
        originals = read_like(model, image, "--image")
        masks = None if mask is None else _read_masks(model, mask)
        if masks is not None and len(masks) not in (1, len(originals.examples)):
            raise UserError(
                f"There are {len(masks):,} masks for {len(originals.examples):,} images. Give one "
                "mask, or one for each."
            )
        usual = 1 if masks is not None else 0 if model.method == "vae" else _DEFAULT_STRENGTH
        return cls(originals, masks, usual if strength is None else strength)

    def highest_level(self, model: Model) -> float:
        """Half strength is half of the level at which samples take shape."""
        odds = self.strength / (1 - self.strength) if self.strength < 1 else np.inf
        return odds * model.schedule.busiest_level(model.dimensions) / 2

    def part(self, indices: range) -> "Edit":
        rows = np.array(indices) % len(self.originals.examples)
        masks = None if self.masks is None else self.masks[rows % len(self.masks)]
        return replace(self, originals=self.originals.part(rows), masks=masks)

    def start(self, codec: Codec, noise: Tensor, sigma: float) -> Tensor:
        """The originals at this level, scaled as the noise is that a solver starts from."""
        if self.strength == 1:
            return noise
        return (codec.encode(self.originals.values()).to(noise) + sigma * noise) / math.hypot(
            1, sigma
        )

    def restore(self, values: np.ndarray) -> np.ndarray:
        if self.masks is None:
            return values
        return np.where(self.masks, values, self.originals.values()).astype(values.dtype)

    def steering(self, denoiser: Denoiser, codec: Codec) -> Denoiser:
        """Each clean estimate gets the known part back, as in DDNM (Wang et al., 2212.00490)."""

        def denoise(noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
            seen = denoiser(noisy, sigma, condition)
            clean = codec.encode(self.restore(codec.decode(seen.clean))).to(noisy)
            return Prediction.from_clean(clean, noisy, sigma, seen.spread)

        return denoiser if self.masks is None else denoise


def _read_masks(model: Conditioned, source: Given) -> np.ndarray:
    """White, or 1, is drawn anew."""
    data = _read(model, source)
    if model.makes_images:
        masks = data.values().mean(1, keepdims=True) > 0
    else:
        masks = model.conformed(data, "--mask").values() > 0.5
    if not masks.any():
        raise UserError("The mask is all black, so nothing would change. Paint that part white.")
    return masks
