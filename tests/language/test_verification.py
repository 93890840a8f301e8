import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdraw.errors import UserError
from fairdraw.language import acceptance, residual, verify
from fairdraw.language.laws import draw

P, Q = np.array([0.6, 0.3, 0.1]), np.array([0.4, 0.4, 0.2])
laws = (
    st.lists(st.integers(0, 4), min_size=3, max_size=3)
    .filter(any)
    .map(lambda counts: np.array(counts) / sum(counts))
)


def mean_kept(exact_law, p, q, length, rule):
    def run(rng):
        drafts = [draw(q, rng) for _ in range(length)]
        return verify(drafts, [p] * (length + 1), [q] * length, rng, rule).kept

    return sum(kept * chance for kept, chance in exact_law(run).items())


def test_the_worked_example(exact_law):
    assert acceptance(P, Q) == pytest.approx(0.8)
    assert residual(P, Q) == pytest.approx([1, 0, 0])
    assert mean_kept(exact_law, P, Q, 1, "token") == pytest.approx(0.8)
    assert mean_kept(exact_law, P, Q, 4, "token") == pytest.approx(0.8 + 0.64 + 0.512 + 0.4096)
    assert mean_kept(exact_law, P, Q, 4, "block") == pytest.approx(2.688, abs=5e-4)


@given(laws, laws)
def test_kept_and_redrawn_mass_add_up_to_the_target(p, q):
    assert np.minimum(p, q) + (1 - acceptance(p, q)) * residual(p, q) == pytest.approx(p)


@given(p=laws, q=laws)
def test_blocks_keep_no_fewer_than_tokens(exact_law, p, q):
    by_block, by_token = (mean_kept(exact_law, p, q, 3, rule) for rule in ("block", "token"))
    assert by_block >= by_token - 1e-12


@pytest.mark.parametrize("rule", ["block", "token"])
def test_a_real_generator_gives_the_target_law(rule):
    rng, count, firsts = np.random.default_rng(0), 4000, []
    for drafts in rng.choice(3, (count, 2), p=Q).tolist():
        kept, token = verify(drafts, [P] * 3, [Q] * 2, rng, rule)
        firsts.append(drafts[0] if kept else token)
    # Redrawing from p would give (0.52, 0.36, 0.12), ten standard errors away.
    assert (abs(np.bincount(firsts) / count - P) < 4 * np.sqrt(P * (1 - P) / count)).all()


@pytest.mark.parametrize(
    ("drafts", "p", "q", "message"),
    [
        ([0], [P], [Q], "one more"),
        ([0], [P, P], [[0.5, 0.5]], "one length"),
        ([0], [P, P], [[2, 1, 1]], "sum to 1"),
        ([0], [P, P], [[np.nan, 0, 1]], "sum to 1"),
        ([0], [P, P], [[0, 0.5, 0.5]], "cannot have been drawn"),
    ],
)
def test_inputs_that_are_not_laws_are_refused(drafts, p, q, message):
    with pytest.raises(UserError, match=message):
        verify(drafts, p, q, np.random.default_rng(0))
