"""Gaussian diffusion on embeddings: Diffusion-LM (arXiv 2205.14217) and DiffuSeq (2210.08933)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fairdraw.diffusion.denoiser import Prediction
from fairdraw.diffusion.discrete.masked import Pass, require_finite
from fairdraw.diffusion.randomness import Streams
from fairdraw.diffusion.schedule import Schedule
from fairdraw.diffusion.solvers import Solver, solve
from fairdraw.nets.transformer import MASK

# The level of a token that is given.
CLEAN_LEVEL = 0.05

# (noisy embeddings, a level for each, the last clean estimate) → N×L×V logits
Round = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Embeddings:
    """The codec from tokens to the rows of `table`. The network's logits round them back."""

    table: Tensor

    def encode(self, tokens: Tensor) -> Tensor:
        return torch.nn.functional.embedding(tokens, self.table)

    def expected(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) @ self.table


def schedule_for(vocabulary: int, dimensions: int) -> Schedule:
    """Crowded just above the level at which a lone embedding can no longer be told."""
    return Schedule.logistic(
        1000, 1.5 * math.sqrt(dimensions / (2 * math.log(vocabulary + 1))), 0.25
    )


def denoise(
    rounding: Round,
    codec: Embeddings,
    tokens: Tensor,
    solver: Solver,
    clamp: float,
    temperature: float,
    streams: Streams,
) -> Iterator[Pass]:
    """Fill the masks of N×L `tokens`. The others stay clean at every step.

    In the last share `clamp` of the steps, each clean estimate is moved onto an embedding.
    """
    free, width = tokens == MASK, codec.table.shape[1]
    given, levels = codec.encode(tokens.clamp(min=0)), solver.sigmas.tolist()
    clamped = levels[len(levels) - round(clamp * len(levels)) :]
    estimate, laws = torch.zeros_like(given), torch.empty(0)

    def denoiser(noisy: Tensor, sigma: float, _: Tensor | None) -> Prediction:
        nonlocal estimate, laws
        sigmas = torch.where(free, sigma, CLEAN_LEVEL)[..., None]
        laws = require_finite(rounding(noisy.where(free[..., None], given), sigmas, estimate))
        estimate = codec.expected(laws)
        if sigma in clamped or not temperature:
            return Prediction.from_clean(codec.encode(laws.argmax(2)), noisy, sigma)
        clean = estimate if temperature == 1 else codec.expected(laws / temperature)
        return Prediction.from_clean(clean, noisy, sigma)

    def draw() -> Tensor:
        return streams.normal(free, width)

    for _ in solve(denoiser, solver, draw(), None, draw):
        scores, best = laws.log_softmax(2).max(2)
        yield Pass(guess := best.where(free, tokens), guess, scores.double() * free)


def least_risky(candidates: Sequence[Sequence[int]]) -> int:
    """Minimum Bayes risk: the candidate with the least edit distance to the others."""
    from rapidfuzz.distance.Levenshtein import distance

    risks = [sum(distance(one, other) for other in candidates) for one in candidates]
    return risks.index(min(risks))
