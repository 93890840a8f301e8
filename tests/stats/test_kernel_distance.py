import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import polynomial_kernel

from fairdraw.errors import UserError
from fairdraw.stats import kernel_distance


def plain_distance(x, y):
    def within(z):
        return polynomial_kernel(z)[~np.eye(len(z), dtype=bool)].mean()

    return within(x) + within(y) - 2 * polynomial_kernel(x, y).mean()


@given(st.integers(3, 9), st.integers(3, 9), st.integers(1, 5))
def test_equals_the_definition_and_a_literal_jackknife(n, m, width):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(n, width)), rng.normal(1, size=(m, width))
    variance = (n - 1) * np.var([plain_distance(np.delete(x, i, 0), y) for i in range(n)])
    variance += (m - 1) * np.var([plain_distance(x, np.delete(y, i, 0)) for i in range(m)])
    found = kernel_distance(x, y)
    assert (found.estimate, found.se) == pytest.approx((plain_distance(x, y), variance**0.5))


def test_sets_larger_than_one_block():
    x, y = np.random.default_rng(0).normal(size=(2, 2500, 3))
    assert kernel_distance(x, y).estimate == pytest.approx(plain_distance(x, y))


def test_intervals_cover_the_closed_form():
    # In one dimension the distance is Σ C(3, k)·(gap of the k-th moments)².
    shift, runs = 0.7, 400
    exact = 3 * shift**2 + 3 * shift**4 + (shift**3 + 3 * shift) ** 2
    rng = np.random.default_rng(0)
    found = [
        kernel_distance(rng.normal(size=(400, 1)), rng.normal(shift, size=(400, 1)))
        for _ in range(runs)
    ]
    values = np.array([each.estimate for each in found])
    assert abs(values.mean() - exact) < 4 * values.std() / runs**0.5
    coverage = np.mean([each.lower < exact < each.upper for each in found])
    assert coverage > 0.95 - 4 * (0.95 * 0.05 / runs) ** 0.5


@pytest.mark.parametrize("other", [np.ones((2, 2)), np.ones((5, 3)), np.full((5, 2), np.nan)])
def test_unusable_features_are_refused(other):
    with pytest.raises(UserError):
        kernel_distance(np.ones((5, 2)), other)
