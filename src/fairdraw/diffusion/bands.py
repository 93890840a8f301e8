"""Frequency bands, within which the calibrated solver shares its weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _cosine_basis(size: int) -> Tensor:
    """The orthonormal DCT-II matrix."""
    places = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * places[:, None] * (places + 0.5) / size)
    return (basis / basis.norm(dim=1, keepdim=True)).float()


def default_bands(shape: Sequence[int]) -> Tensor:
    """Each coefficient's band: a ring of the 2-D DCT, in brightness or colour. Vectors have one."""
    if len(shape) != 3:
        return torch.zeros(math.prod(shape), dtype=torch.int64)
    channels, height, width = shape
    side = max(height, width)
    radius = torch.hypot(torch.arange(height)[:, None] / height, torch.arange(width) / width) * side
    edges = torch.tensor([0.5, 2.5, 6, *(13 * 1.7**ring for ring in range(12))])
    is_colour = torch.arange(channels)[:, None, None] > 0
    return (2 * torch.bucketize(radius, edges) + is_colour).flatten().unique(return_inverse=True)[1]


class Spectrum:
    """The DCT over channels, rows and columns of images; for vectors, no change."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.shape = tuple(shape)
        self._bases = [_cosine_basis(size).to(device) for size in shape if len(shape) == 3]

    def analyse(self, batch: Tensor) -> Tensor:
        """N samples → N × dimensions coefficients."""
        if not self._bases:
            return batch
        colours, rows, columns = self._bases
        return (colours @ (rows @ batch @ columns.T).flatten(2)).flatten(1)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        if not self._bases:
            return coefficients
        colours, rows, columns = self._bases
        planes = colours.T @ coefficients.unflatten(1, (len(colours), -1))
        return rows.T @ planes.reshape(-1, *self.shape) @ columns
