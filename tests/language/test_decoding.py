"""The decoding loop, on models that are tables."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from fairdraw.language import verification
from fairdraw.language.costs import Cost
from fairdraw.language.decoding import Batch
from fairdraw.language.drafting import Drafts
from fairdraw.language.laws import Sampling, draw
from fairdraw.language.request import Request
from fairdraw.language.text import TextStream

PROMPT = (0, 1, 0, 1, 2, 0, 1)
TARGET_COST, MODEL_COST = Cost([1, 4, 32], [1, 1.6, 9]), Cost([1, 32], [0.2, 0.5])


def random_table(seed, size=3, zeros=False):
    """Each whole history has a law of its own, so a cache that rewinds wrongly shows."""

    @cache
    def law(history):
        rng = np.random.default_rng([seed, len(history), *history])
        weights = rng.dirichlet(np.ones(size))
        weights[rng.integers(size)] *= not zeros
        return weights / weights.sum()

    return law


def letters(tokens):
    return "".join("abcdefgh"[token % 8] for token in tokens)


def decode(target, drafts, request, rng):
    batch = Batch(target, drafts)
    decoding = batch.add(request, TextStream(letters, request.stop), rng)
    while batch.running:
        batch.step()
    return decoding.rounds


def tokens_of(rounds):
    return tuple(token for each in rounds for token in each.token_ids)


def law_by_chain_rule(table, request):
    law = {}
    for whole in product(range(3), repeat=request.max_tokens):
        chance, end = 1.0, len(whole)
        for place, token in reversed(list(enumerate(whole))):
            history = (*request.prompt, *whole[:place])
            with np.errstate(divide="ignore"):
                chance *= request.sampling.law(np.log(table(history)), history)[token]
            stopped = any(letters(whole[: place + 1]).endswith(stop) for stop in request.stop)
            end = place + 1 if stopped or token in request.end_tokens else end
        law[whole[:end]] = law.get(whole[:end], 0) + chance
    return law


DRAFTS = {
    "none": (None, False),
    "lookup": (None, True),
    "model": (random_table(1), False),
    "both": (random_table(1), True),
    "zeros in q": (random_table(1, zeros=True), True),
    "p = q": (random_table(0), False),
    "greedy": (lambda history: np.eye(3)[random_table(1)(history).argmax()], False),
    "fewer ids": (random_table(1, size=2), False),
    "more ids": (random_table(1, size=4), False),
}


@pytest.fixture
def distance(exact_law, table_model):
    """The total variation between the loop's law of whole sequences and the target's."""

    def measure(kind, table=None, sampling=None, **options):
        table, (draft, lookup) = table or random_table(0), DRAFTS[kind]
        model = draft and table_model(draft, len(draft(())))
        drafts = Drafts(lookup, model, TARGET_COST, model and MODEL_COST)
        request = Request(PROMPT, 4, sampling or Sampling(), **options)
        lengths = set()

        def run(rng):
            rounds = decode(table_model(table, 3), drafts, request, rng)
            lengths.update(len(each.draft_ids) for each in rounds)
            return tokens_of(rounds)

        found, wanted = exact_law(run), law_by_chain_rule(table, request)
        assert (max(lengths) > 0) == (kind != "none")
        return sum(abs(found.get(x, 0) - wanted.get(x, 0)) for x in found | wanted) / 2

    return measure


@pytest.mark.parametrize("length", [3, None])
@pytest.mark.parametrize("rule", ["block", "token"])
@pytest.mark.parametrize("kind", DRAFTS)
def test_whole_sequences_follow_the_targets_law(distance, kind, rule, length):
    assert distance(kind, rule=rule, draft_length=length) < 1e-12


@pytest.mark.parametrize("rule", ["block", "token"])
@pytest.mark.parametrize(
    "options",
    [
        {"table": random_table(0, zeros=True)},
        {"sampling": Sampling(temperature=0)},
        {"sampling": Sampling(temperature=0.6, top_k=2)},
        {"sampling": Sampling(repetition_penalty=1.5, top_p=0.8, min_p=0.1)},
        {"end_tokens": {2}},
        {"stop": ["ab", "cc"]},
    ],
)
def test_so_they_do_with_truncation_and_early_ends(distance, rule, options):
    assert distance("both", rule=rule, draft_length=3, **options) < 1e-12
    assert distance("both", rule=rule, **options) < 1e-12


@pytest.mark.parametrize("rule", ["block", "token"])
def test_the_same_check_fails_for_the_rule_that_redraws_from_p(distance, monkeypatch, rule):
    monkeypatch.setattr(verification, "_redraw", lambda p, q, rng: draw(p, rng))
    assert distance("model", rule=rule, draft_length=3) > 0.05


def counting(history):
    return np.eye(8)[(history[-1] + 1) % 8]


@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        ({"end_tokens": {4}}, "bcd", 4, "stop"),
        ({"stop": ["de"]}, "bc", 4, "stop"),
        ({"stop": ["fx"]}, "bcdef", 5, "length"),
    ],
)
def test_the_output_ends_inside_an_accepted_block(table_model, options, text, count, reason):
    model, request = (
        table_model(counting, 8),
        Request([0], 5, Sampling(), draft_length=7, **options),
    )
    (only,) = decode(model, Drafts(model=model), request, np.random.default_rng(0))
    assert (only.text, len(only.token_ids), only.finish_reason) == (text, count, reason)
    assert only.accepted <= count


def test_drafts_are_long_where_they_pay_and_stop_where_they_do_not(table_model):
    target, request = table_model(counting, 8), Request([0], 400, Sampling())
    cheap = Cost([1, 32], [0.05, 0.2])

    def run(draft):
        model = table_model(draft, 8)
        rounds = decode(
            target, Drafts(False, model, TARGET_COST, cheap), request, np.random.default_rng(0)
        )
        seconds = sum(TARGET_COST(1 + len(each.draft_ids)) for each in rounds)
        return [len(each.draft_ids) for each in rounds], seconds + model.passes * cheap(1)

    lengths, seconds = run(counting)
    assert np.median(lengths) >= 4
    assert seconds < 0.5 * 400
    lengths, seconds = run(lambda history: np.eye(8)[history[-1]])
    assert np.mean(lengths[20:]) < 0.1
    assert seconds < 1.05 * 400


def test_sequences_join_a_running_batch_unchanged(table_model):
    target, drafts = table_model(random_table(0), 3), Drafts(True, table_model(random_table(1), 3))
    requests = [
        Request(PROMPT[: 1 + row], 20 - row, Sampling(), draft_length=2) for row in range(5)
    ]
    batch, together = Batch(target, drafts), []
    for row, request in enumerate(requests):
        together.append(batch.add(request, TextStream(letters, ()), np.random.default_rng(row)))
        batch.step()
    while batch.running:
        batch.step()
    for row, request in enumerate(requests):
        assert together[row].rounds == decode(target, drafts, request, np.random.default_rng(row))
