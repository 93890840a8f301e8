"""Each design covers at its level, and ignoring it does not."""

import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsRegressor

from fairdraw import stats
from fairdraw.errors import UserError


def estimate(y, f, known, target=stats.mean, **design):
    sides = {}
    for name, values in design.items():
        sides |= {name: values[known], f"unlabelled_{name}": values[~known]}
    return target(y[known], f[known], f[~known], **sides)


def assert_only_the_right_one_covers(coverage, right, wrong, truth, repeats=400):
    (share, error), (other, _) = (coverage(each, truth, repeats) for each in (right, wrong))
    assert 0.999 > share > 0.95 - 3 * error > other


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_clusters(rng, coverage, whole, binary):
    def draw(clustered):
        names = np.repeat(np.arange(120 if whole else 30), 12)
        y = rng.standard_normal(120)[names] + 0.5 * rng.standard_normal(len(names))
        f = y + rng.standard_normal(120)[names]
        known = names < 30 if whole else rng.random(len(y)) < 0.5
        return estimate(
            y > 0 if binary else y, f, known, **{"clusters": names} if clustered else {}
        )

    assert_only_the_right_one_covers(coverage, lambda: draw(True), lambda: draw(False), binary / 2)


@pytest.mark.parametrize("design", ["strata", "weights"])
@pytest.mark.parametrize("binary", [False, True])
def test_rows_labelled_at_different_rates(rng, coverage, design, binary):
    def draw(declared):
        hard = rng.random(1500) < 0.5
        y = 2 * hard - 1 + rng.standard_normal(1500)
        f, chance = y - 2 * hard + 0.5 * rng.standard_normal(1500), np.where(hard, 0.12, 0.04)
        y, known = y > 0 if binary else y, rng.random(1500) < chance
        if declared and design == "weights":
            return stats.mean(y[known], f[known], f[~known], weights=1 / chance[known])
        return estimate(y, f, known, **{"strata": hard} if declared else {})

    assert_only_the_right_one_covers(coverage, lambda: draw(True), lambda: draw(False), binary / 2)


def test_the_tables_own_rows_are_a_narrower_target(rng, coverage):
    y = rng.standard_normal(300)
    f = y + 0.5 * rng.standard_normal(300)

    def draw(target="rows"):
        order = rng.permutation(300)
        return stats.mean(y[order[:150]], f[order[:150]], f[order[150:]], target=target)

    share, error = coverage(draw, y.mean(), 600)
    assert share == pytest.approx(0.95, abs=3 * error)
    assert draw().se < draw("population").se / 2
    for labels in (y, y > 0):
        census = stats.mean(labels, f, [], target="rows")
        assert (census.lower, census.upper) == pytest.approx((labels.mean(),) * 2)


def test_groups_in_the_same_clusters_differ_more_surely(rng, coverage):
    def draw():
        names, known = np.repeat(np.arange(40), 10), np.arange(400) % 2 == 0
        shared = rng.standard_normal(40)[names]
        first, second = (
            estimate(
                shared + rng.standard_normal(400), rng.standard_normal(400), known, clusters=names
            )
            for _ in range(2)
        )
        assert first.minus(second).se < np.hypot(first.se, second.se)
        return first.minus(second)

    share, error = coverage(draw, 0, 300)
    assert share > 0.95 - 3 * error


def test_repeated_ids_count_once(rng):
    y, f = rng.standard_normal((2, 200))
    again = stats.mean(y[:50], f[:50], f, ids=range(50), unlabelled_ids=range(200))
    assert again == stats.mean(y[:50], f[:50], f[50:])


def test_a_predictor_trained_on_the_labels_needs_cross_fitting(rng, coverage):
    def draw(crossed):
        x, model = rng.standard_normal((400, 1)), KNeighborsRegressor(1)
        y = (x[:, 0] + rng.standard_normal(400))[:50]
        if crossed:
            return stats.mean(y, *stats.cross_fit(x[:50], y, x[50:], model, folds=5))
        return stats.mean(y, *np.split(model.fit(x[:50], y).predict(x), [50]))

    assert_only_the_right_one_covers(coverage, lambda: draw(True), lambda: draw(False), 0, 150)


@settings(max_examples=300)
@given(st.integers(0, 10**6))
def test_any_small_data_gives_an_ordered_interval_or_a_clear_error(seed):
    rng = np.random.default_rng(seed)
    labelled, size = (n := rng.choice([2, 3, 5, 12, 40])), n + rng.choice([0, 1, 3, 60])

    def column():
        kinds = np.ones(size), rng.integers(2, size=size), rng.standard_cauchy(size)
        return kinds[rng.integers(3)] * rng.choice([1, 1, 1e-9, 1e9])

    y, f, known = column()[:labelled], column(), np.arange(size) < labelled
    options = {
        "lam": rng.choice([None, None, 0, 1]),
        "target": rng.choice(["population", "rows"]),
        "interval": rng.choice(["default", "default", "normal"]),
    }
    for name, most in (("weights", 9), ("strata", 2), ("clusters", 8)):
        if rng.random() < 0.3:
            values = 1 + rng.integers(most, size=size)
            options |= {name: values[known], f"unlabelled_{name}": values[~known]}
    x = np.column_stack([np.ones(size), rng.standard_normal(size) + rng.choice([0, 2000])])
    for work in (
        lambda: stats.mean(y, f[known], f[~known], **options),
        lambda: stats.quantile(y, f[known], f[~known], 0.3, **options),
        lambda: stats.regression(x[known], y, f[known], x[~known], f[~known], **options)[1],
    ):
        with suppress(UserError), warnings.catch_warnings(action="error"):
            found = work()
            assert found.lower <= found.estimate <= found.upper
            assert np.isfinite(found.estimate)
            assert found.se >= 0
            assert 0 <= found.p_value(0.5) <= 1


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_a_terms_origin_and_scale_do_not_matter(rng, family):
    days = rng.standard_normal(600)
    y = rng.logistic(days) > 0
    found = []
    for term in (days, 1.7e9 + 86_400 * days):
        x = np.column_stack([np.ones(600), term])
        data = x[:200], y[:200], y[:200], x[200:], y[200:]
        found.append(stats.regression(*data, family=family, lam=0.5)[1])
    assert 86_400 * found[1].upper == pytest.approx(found[0].upper, rel=1e-4)


def test_clustered_coefficients_are_covered(rng, coverage):
    def draw(clustered):
        names = np.repeat(np.arange(100), 6)
        x = np.column_stack([np.ones(600), rng.standard_normal(100)[names]])
        y = x[:, 1] + rng.standard_normal(100)[names] + 0.5 * rng.standard_normal(600)
        f = y + rng.standard_normal(100)[names]
        design = {"clusters": names[:150], "unlabelled_clusters": names[150:]} if clustered else {}
        return stats.regression(x[:150], y[:150], f[:150], x[150:], f[150:], **design)[1]

    assert_only_the_right_one_covers(coverage, lambda: draw(True), lambda: draw(False), 1, 600)
