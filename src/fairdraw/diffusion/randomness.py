"""Random draws keyed by seed and sample index, so that batching changes no sample."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MAX_SEED = 2**63 - 1
# Small samples share a generator, which is slow to set up, in blocks of about this many values.
_BLOCK_VALUES = 1024
_CLASS_DRAW = _TOKEN_PURPOSE = 2**31


@dataclass(frozen=True)
class Draws:
    """The randomness of the samples `indices`. Different purposes never share any."""

    seed: int
    indices: range
    purpose: int = 0

    def normal(self, shape: Sequence[int], draw: int = 0) -> Tensor:
        """Each sample's `draw`-th standard normal tensor. Draw 0 is its starting noise."""
        rows = max(1, _BLOCK_VALUES // math.prod(shape))
        start, stop = self.indices.start, self.indices.stop
        blocks = [
            np.random.default_rng(
                np.random.SeedSequence(self.seed, spawn_key=(self.purpose, draw, block))
            ).standard_normal((rows, *shape), np.float32)
            for block in range(start // rows, math.ceil(stop / rows))
        ]
        return torch.from_numpy(np.concatenate(blocks)[start % rows :][: stop - start])

    def classes(self, counts: Sequence[int]) -> Tensor:
        """A class for each sample, in proportion to `counts`."""
        edges = torch.tensor(counts, dtype=torch.float64).cumsum(0)[:-1] / sum(counts)
        return torch.bucketize(torch.special.ndtr(self.normal((), _CLASS_DRAW).double()), edges)


class Streams:
    """A generator for each row of a batch of tokens. Padding takes no draws, so it changes none."""

    def __init__(self, seed: int, keys: Iterable[tuple[int, ...]]) -> None:
        seeds = (np.random.SeedSequence(seed, spawn_key=(_TOKEN_PURPOSE, *key)) for key in keys)
        self._generators = [np.random.default_rng(each) for each in seeds]

    def _fill(self, places: Tensor, width: int, draw: Callable[..., np.ndarray]) -> Tensor:
        rows = zip(self._generators, places.sum(1).tolist(), strict=True)
        values = torch.from_numpy(np.concatenate([draw(own, (n, width)) for own, n in rows]))
        return values.new_zeros(*places.shape, width).index_put_((places,), values)

    def uniform(self, places: Tensor, width: int) -> Tensor:
        """N×L×`width`, which is 0 outside the N×L `places`."""
        return self._fill(places, width, np.random.Generator.random)

    def normal(self, places: Tensor, width: int) -> Tensor:
        return self._fill(places, width, np.random.Generator.standard_normal).float()
