"""Rules that turn tokens drawn from a draft's laws q into tokens with the target's laws p."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fairdraw.errors import UserError, require_choice
from fairdraw.language.laws import Law, draw


class Verdict(NamedTuple):
    """Keep the first `kept` draft tokens, and follow them with `token`."""

    kept: int
    token: int


Rule = Callable[[Sequence[int], Sequence[Law], Sequence[Law], np.random.Generator], Verdict]


def _leftover(p: Law, q: Law, weight: float = 1) -> Law:
    return np.maximum(weight * p - q, 0)


def _redraw(p: Law, q: Law, rng: np.random.Generator) -> int:
    # Nothing is left over only if p = q, when a rejection is an error of rounding.
    return draw(leftover if (leftover := _leftover(p, q)).any() else p, rng)


def _by_token(
    drafts: Sequence[int], p: Sequence[Law], q: Sequence[Law], rng: np.random.Generator
) -> Verdict:
    """Stop at the first rejection (Leviathan et al., arXiv 2211.17192)."""
    for index, token in enumerate(drafts):
        if not rng.binomial(1, min(1, p[index][token] / q[index][token])):
            return Verdict(index, _redraw(p[index], q[index], rng))
    return Verdict(len(drafts), draw(p[-1], rng))


def _by_block(
    drafts: Sequence[int], p: Sequence[Law], q: Sequence[Law], rng: np.random.Generator
) -> Verdict:
    """Keep the longest prefix that passes a test of its own (Sun et al., arXiv 2403.10444)."""
    weights = [1.0]
    for index, token in enumerate(drafts):
        weights.append(min(1, weights[-1] * p[index][token] / q[index][token]))
    if not drafts or rng.binomial(1, weights[-1]):
        return Verdict(len(drafts), draw(p[-1], rng))
    for kept in reversed(range(1, len(drafts))):
        if (weight := weights[kept]) == 1:
            return Verdict(kept, _redraw(p[kept], q[kept], rng))
        if weight:
            mass = (leftover := _leftover(p[kept], q[kept], weight)).sum()
            if rng.binomial(1, mass / (mass + (1 - weight))):
                return Verdict(kept, draw(leftover, rng))
    return Verdict(0, _redraw(p[0], q[0], rng))


RULES: dict[str, Rule] = {"block": _by_block, "token": _by_token}


def _as_laws(*vectors: ArrayLike) -> list[Law]:
    laws = [np.asarray(vector, np.float64) for vector in vectors]
    for law in laws:
        if law.ndim != 1 or law.shape != laws[0].shape:
            raise UserError("The laws must be vectors of one length.")
        if not ((law >= 0).all() and abs(law.sum() - 1) < 1e-3):
            raise UserError("Each law must hold probabilities that sum to 1.")
    return [law / law.sum() for law in laws]


def acceptance(p: ArrayLike, q: ArrayLike) -> float:
    """The chance that a token drawn from q is kept: Σ min(p, q)."""
    return float(np.minimum(*_as_laws(p, q)).sum())


def residual(p: ArrayLike, q: ArrayLike) -> Law:
    """The law of the token that replaces a rejected one: max(p − q, 0), normalised; p if p = q."""
    target, draft = _as_laws(p, q)
    return leftover / leftover.sum() if (leftover := _leftover(target, draft)).any() else target


def verify(
    drafts: Sequence[int],
    p: Sequence[ArrayLike],
    q: Sequence[ArrayLike],
    rng: np.random.Generator,
    rule: str = "block",
) -> Verdict:
    """Judge n draft tokens, so that the kept ones and the next follow the target's law.

    Args:
        p: The target's n + 1 laws, after 0 to n of the drafts.
        q: The n laws that the drafts were really drawn from.
        rule: "block", or "token" for the classic rule, which keeps no more on average.
    """
    require_choice("rule", rule, RULES)
    if not len(drafts) == len(q) == len(p) - 1:
        raise UserError(f"{len(drafts)} drafts need as many laws in q, and one more in p.")
    laws = _as_laws(*p, *q)
    for token, law in zip(drafts, laws[len(p) :], strict=True):
        if not (0 <= token < len(law) and law[token] > 0):
            raise UserError(f"The draft {token} cannot have been drawn from its law in q.")
    return RULES[rule](list(drafts), laws[: len(p)], laws[len(p) :], rng)
