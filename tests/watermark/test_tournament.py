from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdraw.errors import UserError
from fairdraw.watermark import tournament
from fairdraw.watermark.kernels import gains
from fairdraw.watermark.tournament import Mark, is_repeat

laws = (
    st.lists(st.integers(0, 9), min_size=3, max_size=3)
    .filter(any)
    .map(lambda counts: np.array(counts) / sum(counts))
)


def all_tables(tokens, layers):
    return np.array(list(product((0, 1), repeat=tokens * layers))).reshape(-1, tokens, layers)


def bracket(players, scores, layer):
    """Each possible winner of a knockout among `players`, with its chance."""
    if len(players) == 1:
        return [(players[0], 1)]
    half = len(players) // 2
    sides = (bracket(side, scores, layer - 1) for side in (players[:half], players[half:]))
    outcomes = []
    for (a, chance_a), (b, chance_b) in product(*sides):
        winners = [x for x in (a, b) if scores[x, layer] == scores[[a, b], layer].max()]
        outcomes += [(x, chance_a * chance_b / len(winners)) for x in winners]
    return outcomes


@given(p=laws, table=st.integers(0, 63))
def test_the_closed_form_is_an_explicit_tournament(p, table):
    scores, law = all_tables(3, 2)[table], np.zeros(3)
    for players in product(range(3), repeat=4):
        for winner, chance in bracket(players, scores, 1):
            law[winner] += chance * p[list(players)].prod()
    assert tournament(p, scores) == pytest.approx(law, abs=1e-6)


def test_two_equal_tokens_keep_their_half_and_score_five_eighths():
    marked = np.array([tournament([0.5, 0.5], table) for table in all_tables(2, 1)])
    assert marked[:, 0] == pytest.approx([0.5, 0.25, 0.75, 0.5])
    assert (marked * all_tables(2, 1)[..., 0]).sum(1).mean() == pytest.approx(5 / 8)


@given(laws)
def test_over_all_scores_the_law_is_kept_and_the_mean_score_is_known(p):
    ones = [tournament(p, table) @ table[:, 0] for table in all_tables(3, 1)]
    assert np.mean(ones) == pytest.approx(0.75 - p @ p / 4, abs=1e-6)
    assert np.mean([tournament(p, table) for table in all_tables(3, 3)], 0) == pytest.approx(
        p, abs=1e-6
    )


def test_a_factor_has_mean_one_when_rare_tokens_play_as_a_crowd():
    words = (all_tables(3, 3) @ [1, 2, 4]).astype(np.uint32)
    assert gains(np.float32([0.1, 0.4, 0.2]), words, 3, 0.3).mean() == pytest.approx(1, abs=1e-6)


def test_many_layers_on_a_large_vocabulary_agree_with_plain_arithmetic():
    rng = np.random.default_rng(0)
    p, scores = rng.dirichlet(np.full(50_000, 0.01)), rng.integers(2, size=(50_000, 32))
    law = p
    for column in scores.T:
        law = law * (1 + column - law @ column / law.sum())
    assert abs(tournament(p, scores) - law).sum() < 1e-4


@given(st.lists(st.integers(0, 2), min_size=3, max_size=30), st.integers(1, 3))
def test_repeats_are_those_that_a_scan_finds(history, width):
    earlier = [history[start : start + width] for start in range(len(history) - width)]
    assert is_repeat(history, width) == (history[-width:] in earlier)


def test_the_first_tokens_and_repeated_contexts_are_left_alone(key):
    law, mark = np.full(50, 0.02), Mark(key.scores, prompt_length=5)
    prompt = [1, 2, 3, 4, 5]
    assert mark(law, [*prompt, 6, 7, 8]) is law
    assert mark(law, [*prompt, 1, 2, 3, 4]) is law
    assert mark(law, [*prompt, 6, 7, 8, 9]).max() > 0.2


def test_scores_that_are_not_bits_are_refused():
    with pytest.raises(UserError, match="0s and 1s"):
        tournament([0.5, 0.5], [[2], [0]])
