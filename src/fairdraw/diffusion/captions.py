"""Captions as the vectors that a network is conditioned on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairdraw.nets.features import text_features

_FITTED, _KEPT = 2000, 64


def _some(captions: Sequence[str], count: int) -> list[str]:
    given = [text for text in captions if text]
    return [given[at] for at in np.random.default_rng(0).permutation(len(given))[:count]]


@dataclass(frozen=True)
class Captions:
    """A frozen encoder's features, less `mean` and over `scale`, and then a 1. No caption is all 0.

    `texts` are some of the training captions, with their `vectors`, for samples without a prompt.
    """

    encoder: str
    mean: Sequence[float]
    scale: float
    texts: Sequence[str] = ()
    vectors: Sequence[Sequence[float]] = ()

    @classmethod
    def fit(cls, encoder: str, captions: Sequence[str]) -> "Captions":
        features = text_features(encoder, _some(captions, _FITTED))
        # Captions of one data set are alike, and their differences are what matters.
        scale = max(float((features - features.mean(0)).std()), 0.1 * float(features.std()))
        return cls(encoder, features.mean(0).tolist(), scale).with_examples(captions)

    def with_examples(self, captions: Sequence[str]) -> "Captions":
        kept = _some(captions, _KEPT)
        return replace(self, texts=kept, vectors=self.embed(kept).astype(float).round(4).tolist())

    @property
    def width(self) -> int:
        return len(self.mean) + 1

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        features = (text_features(self.encoder, texts) - np.array(self.mean)) / self.scale
        given = np.array([bool(text.strip()) for text in texts])[:, None]
        return (given * np.pad(features, ((0, 0), (0, 1)), constant_values=1)).astype(np.float32)
