import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdraw import stats
from fairdraw.errors import UserError


def test_the_rank_and_the_rows_needed(caplog):
    assert stats.conformal_threshold(range(1, 20), 0.9) == 18
    found = stats.conformal_intervals(range(10), [0] * 10, [3])
    assert (found.lower[0], found.upper[0]) == (-math.inf, math.inf)
    assert "needs 19 calibration rows" in caplog.text


@given(st.integers(2, 60), st.integers(50, 99))
def test_coverage_by_enumeration_of_which_row_is_new(count, percent):
    scores = np.arange(count)
    covered = sum(
        new <= stats.conformal_threshold(np.delete(scores, new), percent / 100) for new in scores
    )
    assert covered == -(-count * percent // 100)


def test_groups_get_their_own_widths(rng):
    wide = rng.random(8000) < 0.2
    y, f = rng.standard_normal(8000) * np.where(wide, 5, 1), np.zeros(4000)
    pooled = stats.conformal_intervals(y[:4000], f, f, level=0.9)
    own = stats.conformal_intervals(
        y[:4000], f, f, level=0.9, groups=wide[:4000], new_groups=wide[4000:]
    )
    pooled_share, share = ((abs(y[4000:]) <= x.upper)[wide[4000:]].mean() for x in (pooled, own))
    assert pooled_share < share - 0.1
    assert share == pytest.approx(0.9, abs=3 * (2 * 0.09 / 800) ** 0.5)


def test_sets_per_class_cover_a_rare_class(rng):
    chances = rng.dirichlet([4, 4, 1], 10_000)
    y = (rng.random((10_000, 1)) > chances.cumsum(1)).sum(1)
    marginal, each = (
        stats.conformal_sets(y[:5000], chances[:5000], chances[5000:], level=0.9, per_class=flag)
        .included[np.arange(5000), y[5000:]]
        for flag in (False, True)
    )  # fmt: skip
    assert marginal.mean() == pytest.approx(0.9, abs=3 * (2 * 0.09 / 5000) ** 0.5)
    assert (
        each[y[5000:] == 2].mean()
        > 0.9 - 3 * (2 * 0.09 / 550) ** 0.5
        > marginal[y[5000:] == 2].mean()
    )


def test_certain_probabilities_and_a_class_absent_from_calibration():
    data = ["a", "b"] * 20, [[1, 0, 0], [0, 1, 0]] * 20, [[1, 0, 0], [0.2, 0.2, 0.6]]
    assert stats.conformal_sets(*data, classes="abc").sets == [["a"], ["c"]]
    assert stats.conformal_sets(*data, classes="abc", per_class=True).sets == [["a", "c"], ["c"]]
    with pytest.raises(UserError, match="3 columns"):
        stats.conformal_sets(*data)
