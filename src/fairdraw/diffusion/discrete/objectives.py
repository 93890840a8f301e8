"""The losses: of masked tokens, of noisy embeddings, and of an image tokenizer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fairdraw.diffusion.codecs import Pixels
from fairdraw.diffusion.discrete.embedded import CLEAN_LEVEL, Embeddings, schedule_for
from fairdraw.diffusion.discrete.examples import Batch, Examples, TokenData, examples_of
from fairdraw.diffusion.discrete.masked import choose_masks, masked_cost
from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.objective import random_crops, uniform_shares
from fairdraw.files.datasets import Dataset
from fairdraw.nets.transformer import MASK, Context, within
from fairdraw.training.devices import mixed_precision
from fairdraw.training.loop import Objective

# The share of texts in which some tokens are given, as they are in a prompt.
_PROMPTED_SHARE = 0.15
# A length counts as so many tokens.
_LENGTH_WEIGHT = 0.5


@dataclass
class OnTokens:
    model: TokenModel
    examples: Examples
    replays = False

    def __len__(self) -> int:
        return len(self.examples)

    def cost(self, network: Any, tokens: Tensor, context: Context, *drawn: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, network: Any, *batch: Any) -> tuple[Tensor, float]:
        """In nats for each token. Columns that only pad these rows are dropped."""
        tokens, lengths, condition, *drawn = batch
        tokens, *drawn = (each[:, : lengths.max()] for each in (tokens, *drawn))
        if network.reader:
            condition = condition[:, : (condition != MASK).sum(1).max()]
        with mixed_precision(tokens.device):
            context = network.read(lengths, condition)
            cost = self.cost(network, tokens, context, *drawn)
            if network.reader:
                law = network.reader.length_law(condition, context.memory)
                cost = cost - _LENGTH_WEIGHT * law.gather(1, lengths[:, None] - 1).sum()
        return cost, int(lengths.sum())


class Unmasking(OnTokens):
    """The bound of absorbing diffusion, which Mask-Predict and MaskGIT train on too."""

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> list[Tensor]:
        rows, shares = (
            self.examples.batch(indices, generator),
            uniform_shares(len(indices), generator),
        )
        return [*rows, choose_masks(rows.lengths, rows.tokens.shape[1], shares, generator)]

    def cost(self, network: Any, tokens: Tensor, context: Context, *drawn: Tensor) -> Tensor:
        return masked_cost(lambda x: network(x, context), tokens, drawn[0], context.lengths).sum()


class Rounding(OnTokens):
    """The squared error of the predicted embedding, and the cross-entropy of rounding it.

    Half of the rows also see an estimate from a first pass (Chen et al., arXiv 2208.04202).
    """

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> list[Tensor]:
        rows, network = self.examples.batch(indices, generator), self.model.network
        (count, size), width = rows.tokens.shape, network.dimensions
        schedule = schedule_for(network.config.vocabulary, width)
        noise = torch.randn(count, size, width, generator=generator)
        times = uniform_shares(count, generator) * (len(schedule) - 1)
        sigmas = schedule.levels(times, noise).expand(-1, size, -1)
        if not network.reader:
            sigmas = sigmas.masked_fill(self._given(rows, generator)[..., None], CLEAN_LEVEL)
        twice = torch.rand(count, 1, generator=generator) < 0.5
        return [*rows, noise * (sigmas > CLEAN_LEVEL), sigmas, twice]

    @staticmethod
    def _given(rows: Batch, generator: torch.Generator) -> Tensor:
        """All but one stretch, of any length and at any place."""
        count, size = rows.tokens.shape
        chance, first, second = torch.rand(3, count, 1, generator=generator)
        places = torch.arange(size) / size
        return (chance < _PROMPTED_SHARE) & ((places - first).abs() > second)

    def cost(self, network: Any, tokens: Tensor, context: Context, *drawn: Tensor) -> Tensor:
        (noise, sigmas, twice), table = drawn, network.embeddings()
        noisy, fixed = Embeddings(table).encode(tokens) + sigmas * noise, Embeddings(table.detach())
        earlier, again = torch.zeros_like(noisy), twice[:, 0]
        if again.any():
            # A cast that is cached without gradients would be used for the second pass too.
            with torch.no_grad(), mixed_precision(tokens.device, cache=False):
                own = Context(*(each if each is None else each[again] for each in context))  # type: ignore[arg-type]
                logits = network(noisy[again], sigmas[again], earlier[again], own)
                earlier[again] = fixed.expected(logits).float()
        present = within(context.lengths, tokens.shape[1])
        logits, tokens = network(noisy, sigmas, earlier, context)[present], tokens[present]
        error = (fixed.expected(logits) - fixed.encode(tokens)).square().mean(1).sum()
        return error + functional.cross_entropy(logits, tokens, reduction="sum")


@dataclass
class Tokenizing:
    """The error of images after a round trip through their tokens."""

    codec: Pixels
    data: Dataset
    replays = True

    def __len__(self) -> int:
        return len(self.data.examples)

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> list[Tensor]:
        return [random_crops(self.codec.encode(self.data.values(indices)), generator)]

    def loss(self, network: Any, *batch: Any) -> tuple[Tensor, float]:
        # Less blurred than by squares, which give the mean of all that a code stands for.
        error = functional.smooth_l1_loss(network(batch[0]), batch[0], reduction="sum", beta=0.1)
        return error, batch[0].numel()


def objective_for(model: TokenModel, data: TokenData) -> Objective:
    return (Rounding if model.method == "embedding" else Unmasking)(model, examples_of(model, data))
