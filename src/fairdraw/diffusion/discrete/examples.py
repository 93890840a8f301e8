"""Data as rows of tokens, each with its length and its condition."""

import logging
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.objective import encode_all, without_some_conditions
from fairdraw.errors import UserError
from fairdraw.files.datasets import Dataset
from fairdraw.files.sequences import Corpus, Pairs
from fairdraw.files.symbols import Rows
from fairdraw.nets.transformer import MASK

log = logging.getLogger(__name__)

TokenData = Corpus | Pairs | Dataset


class Batch(NamedTuple):
    """`condition` holds classes, or sources padded with masks; for plain text it is unused."""

    tokens: Tensor
    lengths: Tensor
    condition: Tensor

    @classmethod
    def even(cls, tokens: Tensor, classes: Tensor | None = None) -> "Batch":
        lengths = torch.full([len(tokens)], tokens.shape[1])
        return cls(tokens, lengths, torch.zeros_like(lengths) if classes is None else classes)


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> Batch: ...


@dataclass(frozen=True)
class _Windows:
    tokens: np.ndarray
    length: int

    def __len__(self) -> int:
        return len(self.tokens) // self.length

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> Batch:
        shifts = torch.randint(self.length, [len(indices)], generator=generator).numpy()
        starts = (indices * self.length + shifts) % (len(self.tokens) - self.length + 1)
        places = starts[:, None] + np.arange(self.length)
        return Batch.even(torch.from_numpy(self.tokens[places].astype(np.int64)))


@dataclass(frozen=True)
class _Paired:
    sources: Rows
    targets: Rows
    kept: np.ndarray

    def __len__(self) -> int:
        return len(self.kept)

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> Batch:
        """Sorted by length, so that each micro-batch needs little padding."""
        rows = self.kept[indices]
        rows = rows[(self.sources.lengths[rows] + self.targets.lengths[rows]).argsort(stable=True)]
        parts = (
            self.targets.padded(rows, 0),
            self.targets.lengths[rows],
            self.sources.padded(rows, MASK),
        )
        return Batch(*map(torch.from_numpy, parts))


@dataclass(frozen=True)
class _Grids:
    model: TokenModel
    tokens: np.ndarray
    classes: np.ndarray | None

    def __len__(self) -> int:
        return len(self.tokens)

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> Batch:
        tokens = torch.from_numpy(self.tokens[indices]).long()
        if self.classes is None:
            return Batch.even(tokens)
        classes = torch.from_numpy(self.classes[indices])
        return Batch.even(tokens, without_some_conditions(self.model, classes, generator))


def examples_of(model: TokenModel, data: TokenData) -> Examples:
    if isinstance(data, Dataset):
        data, codec = model.conformed(data, "The data"), model.images
        tokens = encode_all(data, codec.encode, np.int16, [codec.length])
        return _Grids(model, tokens, model.conditions_of(data))
    text = model.text
    if isinstance(data, Corpus):
        tokens = text.symbols.encode([data.text]).tokens
        if len(tokens) < 2:
            raise UserError("The text is too short to train on. Give a longer one.")
        return _Windows(tokens, min(text.length, len(tokens)))
    sources, targets = text.encode_sources(data.sources), text.symbols.encode(data.targets)
    fits = (sources.lengths <= model.network.config.source_length) & (
        targets.lengths <= text.length
    )
    if not fits.any():
        raise UserError("Every pair is longer than the model takes. Raise --length in a new run.")
    if not fits.all():
        log.warning("Passed over %d pair(s) that are longer than the model takes.", (~fits).sum())
    return _Paired(sources, targets, np.flatnonzero(fits))
