"""Masked decoding: its one loop, its rules for what to reveal, and the bound on its cost."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fairdraw.diffusion.randomness import Streams
from fairdraw.errors import UserError
from fairdraw.nets.transformer import MASK, within

# N×L tokens → the logits of those that are masked, in order
Predict = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Pass:
    """One network call: the tokens after it, its guess at all, and their log-probabilities."""

    tokens: Tensor
    guess: Tensor
    scores: Tensor


class Rule(Protocol):
    """After a pass, with a share `done` of the passes made, the lowest priorities are masked."""

    def masked_share(self, done: Tensor) -> Tensor: ...

    def priority(self, scores: Tensor, new: Tensor, uniform: Tensor, done: Tensor) -> Tensor: ...


class AtRandom:
    """Absorbing diffusion (Austin et al., arXiv 2107.03006). Exact at one token for each pass.

    Every pass reveals equally many, so none is spent on a step that would change nothing.
    """

    def masked_share(self, done: Tensor) -> Tensor:
        return 1 - done

    def priority(self, scores: Tensor, new: Tensor, uniform: Tensor, done: Tensor) -> Tensor:
        return uniform.where(new, math.inf)


class Remasking:
    """Mask-Predict (Ghazvininejad et al., arXiv 1904.09324): the least sure go, new or not.

    Most tokens are sure at once, so the masks fall faster than the paper's line, which leaves the
    last passes to the doubtful ones.
    """

    def masked_share(self, done: Tensor) -> Tensor:
        return (1 - done) ** 2

    def priority(self, scores: Tensor, new: Tensor, uniform: Tensor, done: Tensor) -> Tensor:
        return scores


@dataclass(frozen=True)
class ByConfidence:
    """MaskGIT (Chang et al., arXiv 2202.04200): the surest stay for good, under fading noise."""

    noise: float = 6.0

    def masked_share(self, done: Tensor) -> Tensor:
        return torch.cos(done * math.pi / 2)

    def priority(self, scores: Tensor, new: Tensor, uniform: Tensor, done: Tensor) -> Tensor:
        gumbel = -(-uniform.clamp(min=1e-300).log()).log()
        return (scores + self.noise * (1 - done) * gumbel).where(new, math.inf)


RULES: dict[str, Rule] = {"random": AtRandom(), "confident": ByConfidence(), "remask": Remasking()}


def require_finite(logits: Tensor) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise UserError(
            "The model gave values that are not finite. Its weights may be damaged; otherwise "
            "try --precision float32."
        )
    return logits


def draw_tokens(log_laws: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """In float64: in less, rare tokens come too seldom, which passes for a better model."""
    if not temperature:
        return log_laws.argmax(1)
    edges = ((log_laws.double() - log_laws.amax(1, keepdim=True)) / temperature).exp().cumsum(1)
    return torch.searchsorted(edges, uniform[:, None] * edges[:, -1:], right=True)[:, 0]


def _lowest(priority: Tensor, counts: Tensor) -> Tensor:
    return priority.argsort(dim=1, stable=True).argsort(1) < counts.view(-1, 1)


def unmask(
    predict: Predict, tokens: Tensor, rule: Rule, steps: int, temperature: float, streams: Streams
) -> Iterator[Pass]:
    """Fill the masks of N×L `tokens` in `steps` passes, or in one for each if they are fewer."""
    free = tokens == MASK
    counts, scores = free.sum(1, keepdim=True), torch.zeros(free.shape, dtype=torch.float64)
    passes = counts.clamp(max=steps)
    for made in range(1, int(passes.max()) + 1):
        new, uniform = tokens == MASK, streams.uniform(free, 2)
        log_laws = require_finite(predict(tokens)).log_softmax(1)
        drawn = draw_tokens(log_laws, temperature, uniform[..., 0][new])
        guess = tokens.masked_scatter(new, drawn)
        scores = scores.masked_scatter(new, log_laws.gather(1, drawn[:, None]).double())
        done = (made / passes.double()).clamp(max=1)
        left = (counts * rule.masked_share(done) + 1e-9).long()
        # Each pass must reveal something, and leave something for each later one.
        left = left.clamp(passes - made, new.sum(1, keepdim=True) - 1)
        priority = rule.priority(scores, new, uniform[..., 1], done).where(free, math.inf)
        tokens = guess.masked_fill(_lowest(priority, left), MASK)
        yield Pass(tokens, guess, scores)


def choose_masks(lengths: Tensor, size: int, shares: Tensor, generator: torch.Generator) -> Tensor:
    """N × `size`. For uniform `shares`, any number from one to a row's length is as likely."""
    order = torch.rand(len(lengths), size, generator=generator).where(within(lengths, size), 2)
    return _lowest(order, (shares * lengths).long() + 1)


def masked_cost(predict: Predict, tokens: Tensor, masked: Tensor, lengths: Tensor) -> Tensor:
    """Each row's cross-entropy at its masks, divided by their share t of the row, in nats.

    Over `choose_masks` its mean is the continuous-time bound on −log p. Drawing the number of
    masks instead of a time gives the same mean with less variance (Ou et al., arXiv 2406.03736).
    """
    logits = predict(tokens.masked_fill(masked, MASK))
    costs = functional.cross_entropy(logits, tokens[masked], reduction="none")
    return (
        costs.new_zeros(masked.shape).masked_scatter(masked, costs).sum(1) * lengths / masked.sum(1)
    )
