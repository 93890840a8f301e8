"""The decoding loop and the bound, on a tiny law whose posterior is known exactly."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import chisquare

from fairdraw.diffusion.discrete.embedded import Embeddings, denoise, least_risky, schedule_for
from fairdraw.diffusion.discrete.masked import RULES, choose_masks, draw_tokens, masked_cost, unmask
from fairdraw.diffusion.randomness import Streams
from fairdraw.diffusion.solvers import FirstOrder
from fairdraw.nets.transformer import MASK

SIZE, LENGTH = 3, 3
EVERY = torch.tensor(list(itertools.product(range(SIZE), repeat=LENGTH)))
LAW = torch.tensor(np.random.default_rng(0).dirichlet(np.full(len(EVERY), 0.7)))
TWO_ANSWERS = ((EVERY == 0).all(1) | (EVERY == 1).all(1)).double() / 2
ONE_HOT = torch.nn.functional.one_hot(EVERY).double()


def posterior(law):
    def predict(tokens):
        fits = ((tokens[:, None] == EVERY) | (tokens[:, None] == MASK)).all(2)
        marginals = torch.einsum("ns,slv->nlv", fits * law + 1e-300, ONE_HOT)
        return marginals.log()[tokens == MASK]

    return predict


def streams(count, seed=0):
    return Streams(seed, [(row,) for row in range(count)])


def decode(law, rule, steps, count=6000, temperature=1):
    blank = torch.full((count, LENGTH), MASK)
    *_, last = unmask(posterior(law), blank, RULES[rule], steps, temperature, streams(count))
    return last.tokens


def fit(tokens, law):
    counts = Counter(map(tuple, tokens.tolist()))
    return chisquare([counts[tuple(row)] for row in EVERY.tolist()], len(tokens) * law).pvalue


class Scripted:
    """Stands in for `Streams`, with one row for each of some given runs of uniform numbers."""

    def __init__(self, uniforms):
        self._passes = iter(uniforms)

    def uniform(self, places, width):
        return next(self._passes)


def test_one_token_a_pass_in_random_order_gives_the_law_by_enumeration():
    """Each order and each text is steered to by the middles of its inverse-CDF intervals."""
    predict, orders = posterior(LAW), list(itertools.permutations(range(LENGTH)))
    for text, chance in zip(EVERY, LAW, strict=True):
        total = 0
        for order in orders:
            state, uniforms, mass = torch.full((1, LENGTH), MASK), [], 1 / len(orders)
            for place in order:
                law = predict(state).softmax(1)[int((state[0, :place] == MASK).sum())]
                uniform = torch.zeros(1, LENGTH, 2, dtype=torch.float64)
                uniform[0, place] = torch.tensor(
                    [law[: text[place]].sum() + law[text[place]] / 2, 1]
                )
                uniforms.append(uniform)
                state[0, place], mass = text[place], mass * law[text[place]]
            blank = torch.full((1, LENGTH), MASK)
            *_, last = unmask(predict, blank, RULES["random"], LENGTH, 1, Scripted(uniforms))
            assert last.tokens[0].tolist() == text.tolist()
            assert last.scores.sum().exp() / len(orders) == pytest.approx(mass)
            total += mass
        assert total == pytest.approx(chance)


def test_only_the_random_order_at_one_token_a_pass_is_exact():
    assert fit(decode(LAW, "random", LENGTH), LAW) > 0.01
    for rule, steps in (("random", 1), ("random", 2), ("confident", LENGTH), ("remask", LENGTH)):
        assert fit(decode(LAW, rule, steps), LAW) < 1e-4


@pytest.mark.parametrize("rule", RULES)
def test_one_parallel_pass_mixes_two_answers_and_iterating_does_not(rule):
    once, often = (decode(TWO_ANSWERS, rule, steps, 2000) for steps in (1, LENGTH))
    mixed = (once != once[:, :1]).any(1).double().mean()
    assert abs(mixed - 0.75) < 4 * math.sqrt(0.75 * 0.25 / 2000)
    assert (often == often[:, :1]).all()
    assert abs(often.double().mean() - 0.5) < 4 * math.sqrt(0.25 / 2000)


def continuous_time_bound(predict, text):
    """∫ (1/t) E[cross-entropy at the masks] dt, where each token is masked with chance t."""
    total = 0
    for masked in map(torch.tensor, itertools.product((False, True), repeat=LENGTH)):
        if count := int(masked.sum()):
            laws = predict(text.masked_fill(masked, MASK)[None]).log_softmax(1)
            weight = quad(lambda t, k=count: t ** (k - 1) * (1 - t) ** (LENGTH - k), 0, 1)[0]
            total -= weight * laws.gather(1, text[masked, None]).sum()
    return total


def our_bound(predict, text):
    masks = torch.tensor(list(itertools.product((False, True), repeat=LENGTH))[1:])
    chances = torch.tensor([1 / LENGTH / math.comb(LENGTH, k) for k in masks.sum(1).tolist()])
    costs = masked_cost(predict, text.expand(len(masks), -1), masks, torch.tensor(LENGTH))
    return costs @ chances.double()


def test_the_bound_is_tight_for_the_exact_posterior_and_a_bound_for_any_other():
    table = torch.randn(SIZE + 1, SIZE + 1, SIZE + 1, LENGTH, SIZE, generator=torch.manual_seed(0))

    def careless(tokens):
        return table[tuple(tokens.T)][tokens == MASK].double()

    for text, chance in zip(EVERY, LAW, strict=True):
        assert our_bound(posterior(LAW), text) == pytest.approx(-chance.log())
        assert our_bound(careless, text) == pytest.approx(continuous_time_bound(careless, text))
    assert sum((-our_bound(careless, text)).exp() for text in EVERY) < 1


def test_masks_have_the_law_that_the_bound_assumes():
    generator, count = torch.manual_seed(0), 6000
    shares = torch.rand(count, generator=generator)
    masks = choose_masks(torch.full([count], LENGTH), LENGTH + 2, shares, generator)
    counts = Counter(map(tuple, masks.tolist()))
    assert len(counts) == 2**LENGTH - 1
    expected = [count / LENGTH / math.comb(LENGTH, sum(mask)) for mask in counts]
    assert chisquare(list(counts.values()), expected).pvalue > 0.01


@given(
    st.sampled_from(list(RULES)),
    st.integers(1, 12),
    st.sampled_from([0, 0.5, 1]),
    st.lists(st.lists(st.integers(MASK, 1), min_size=9, max_size=9), min_size=1, max_size=4),
)
def test_no_mask_survives_and_given_tokens_never_change(rule, steps, temperature, rows):
    tokens, generator = torch.tensor([*rows, [MASK] * 9]), torch.manual_seed(0)

    def predict(state):
        return torch.randn(int((state == MASK).sum()), 4, generator=generator)

    passes = list(unmask(predict, tokens, RULES[rule], steps, temperature, streams(len(tokens))))
    assert len(passes) == min(steps, 9)
    assert (passes[-1].tokens != MASK).all()
    known = tokens != MASK
    for step in passes:
        assert (step.tokens[known] == tokens[known]).all()
        if rule != "remask":  # what is revealed stays
            tokens, known = step.tokens, step.tokens != MASK


def test_remasking_can_take_back_a_token_that_it_had_kept():
    def predict(state):
        sureness = (
            torch.tensor([1.0, 0.5, 0.4, 0.3]) if (state == MASK).all() else torch.full([4], 9.0)
        )
        return torch.stack([sureness, 0 * sureness], 1)[state[0] == MASK]

    first, second, *_ = unmask(predict, torch.full((1, 4), MASK), RULES["remask"], 4, 0, streams(1))
    assert first.tokens[0, 0] != MASK == second.tokens[0, 0]


def test_a_rare_token_is_drawn_where_float32_would_lose_it():
    log_law = torch.tensor([[0, math.log(1e-9), -math.inf]])
    drawn = [
        draw_tokens(log_law, 1, torch.tensor([u], dtype=torch.float64))
        for u in (1 - 2e-9, 1 - 1e-10)
    ]
    assert drawn == [0, 1]


def embedded(law, steps, clamp=0, count=4000, given=MASK):
    codec = Embeddings(4 * torch.eye(SIZE, 16))

    def rounding(noisy, sigmas, earlier):
        evidence = (noisy @ codec.table.T / sigmas**2).double()
        weights = (torch.einsum("nlv,slv->ns", evidence, ONE_HOT) + law.log()).softmax(1)
        return torch.einsum("ns,slv->nlv", weights, ONE_HOT).log().float()

    tokens = torch.tensor([given, MASK, MASK]).expand(count, -1)
    solver = FirstOrder(schedule_for(SIZE, 16).trailing(steps), 1)
    *_, last = denoise(rounding, codec, tokens, solver, clamp, 1, streams(count))
    return last.tokens


def test_diffusion_on_embeddings_nears_the_law_unless_it_is_clamped():
    def distance(tokens):
        return ((tokens[:, None] == EVERY).all(2).double().mean(0) - LAW).abs().sum() / 2

    # By chance alone, the total variation is about this.
    noise = (LAW * (1 - LAW) / 4000 / (2 * math.pi)).sqrt().sum()
    assert distance(embedded(LAW, 200)) < 2 * noise < distance(embedded(LAW, 20, clamp=1))


def test_embeddings_keep_to_one_answer_and_to_what_is_given():
    free, told = embedded(TWO_ANSWERS, 30, count=300), embedded(TWO_ANSWERS, 30, 1, 300, given=1)
    assert (free == free[:, :1]).all()
    assert abs(free.double().mean() - 0.5) < 4 * math.sqrt(0.25 / 300)
    assert (told == 1).all()


def test_the_least_risky_candidate_need_not_be_the_commonest():
    assert least_risky([[7, 7, 7], [7, 7, 7], [1, 2, 4], [1, 2, 3], [5, 2, 3], [1, 6, 3]]) == 3
