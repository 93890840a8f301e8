import math
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import ppi_py
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from scipy import stats as laws

from fairdraw import stats
from fairdraw.errors import UserError


def gaussian(rng, labelled=200, unlabelled=5000):
    x = rng.standard_normal(labelled + unlabelled)
    y, f = 2 + x + 0.6 * rng.standard_normal(len(x)), 2.3 + 0.9 * x
    return y[:labelled], f[:labelled], f[labelled:]


def judged(rng, rate, labelled, unlabelled=1000, wrong=0.05):
    y = rng.random(labelled + unlabelled) < rate
    f = y ^ (rng.random(len(y)) < wrong)
    return y[:labelled], f[:labelled], f[labelled:]


def ends(result):
    return np.array([result.lower, result.upper])


def width(result):
    return result.upper - result.lower


def test_lambda_1_with_the_normal_interval_is_the_textbook_formula(rng):
    y, f, others = gaussian(rng)
    found = stats.mean(y, f, others, lam=1, interval="normal")
    se = math.sqrt(others.var(ddof=1) / 5000 + (y - f).var(ddof=1) / 200)
    assert found.estimate == pytest.approx(others.mean() + (y - f).mean())
    assert found.se == pytest.approx(se)
    assert width(found) == pytest.approx(2 * 1.959964 * se)

    def standard(count):
        values = rng.standard_normal(count)
        return (values - values.mean()) / values.std(ddof=1)

    exact = stats.mean(
        f + 0.37**0.5 * standard(200), f, 0.9 * standard(5000), lam=1, interval="normal"
    )
    assert exact.se == pytest.approx(0.04486, abs=5e-6)


def test_lambda_0_is_students_interval(rng):
    y, f, others = gaussian(rng, 12)
    found = stats.mean(y, f, others, lam=0)
    assert found.estimate == pytest.approx(y.mean())
    assert ends(found) == pytest.approx(laws.ttest_1samp(y, 0).confidence_interval(), rel=0.02)


@pytest.mark.parametrize("lam", [None, 1, 0.4])
@pytest.mark.parametrize("weighted", [False, True])
def test_large_sample_means_agree_with_ppi_python(rng, lam, weighted):
    for data in gaussian(rng, 4000, 20_000), judged(rng, 0.7, 4000, 20_000, 0.15):
        data = [each.astype(float) for each in data]
        w, others = (rng.uniform(0.5, 1.5, n) if weighted else None for n in (4000, 20_000))
        found = stats.mean(*data, lam=lam, weights=w, unlabelled_weights=others)
        if weighted:  # its weighted variance depends on the labels' origin, so take that out
            data = [each - found.estimate for each in data]
        peer = np.ravel(ppi_py.ppi_mean_ci(*data, 0.05, lam=lam, w=w, w_unlabeled=others))
        assert ends(found) == pytest.approx(peer + weighted * found.estimate, abs=0.15 * found.se)


def test_large_sample_quantiles_agree_with_ppi_python(rng):
    data = gaussian(rng, 1000, 3000)
    peer = ppi_py.ppi_quantile_ci(*data, 0.7, alpha=0.05)
    fixed, tuned = stats.quantile(*data, 0.7, lam=1), stats.quantile(*data, 0.7)
    assert ends(fixed) == pytest.approx(peer, abs=0.5 * fixed.se)
    assert tuned.estimate == pytest.approx(fixed.estimate, abs=2 * fixed.se)
    assert tuned.lower < laws.norm(2, 1.36**0.5).ppf(0.7) < tuned.upper


def glm_data(rng, family, labelled, unlabelled):
    x = np.column_stack([np.ones(size := labelled + unlabelled), rng.standard_normal((size, 2))])
    linear = x @ [0.3, 0.5, -0.4]
    y = {
        "linear": linear + rng.standard_normal(size),
        "logistic": rng.random(size) < special.expit(linear),
        "poisson": rng.poisson(np.exp(linear)),
    }[family].astype(float)
    f = np.where(rng.random(size) < 0.8, y, rng.permutation(y))
    return x[:labelled], y[:labelled], f[:labelled], x[labelled:], f[labelled:]


@pytest.mark.parametrize(("family", "lam"), product(["linear", "logistic", "poisson"], [None, 1]))
def test_large_sample_regressions_agree_with_ppi_python(rng, family, lam):
    data = glm_data(rng, family, 4000, 20_000)
    peer = getattr(ppi_py, f"ppi_{family.replace('linear', 'ols')}_ci")(*data, alpha=0.05, lam=lam)
    found = stats.regression(*data, family=family, lam=lam)
    for each, wanted in zip(found, np.transpose(peer), strict=True):
        assert ends(each) == pytest.approx(wanted, abs=0.4 * each.se)


def test_an_equation_of_ones_own_needs_only_its_scores(rng):
    class Logistic(stats.Equation):
        def scores(self, theta, x, y):
            return x * (y - special.expit(x @ theta))[:, None]

    data = glm_data(rng, "logistic", 2000, 4000)
    own, built_in = (stats.regression(*data, family=each) for each in (Logistic(), "logistic"))
    assert np.array([*map(ends, own)]) == pytest.approx(np.array([*map(ends, built_in)]), abs=2e-3)


@pytest.mark.parametrize(("rate", "labelled"), [(0.97, 20), (0.97, 100), (0.1, 30)])
def test_a_proportion_is_covered_where_the_normal_interval_fails(rng, coverage, rate, labelled):
    def measure(**options):
        return coverage(lambda: stats.mean(*judged(rng, rate, labelled), **options), rate, 600)

    (ours, error), (normal, _) = measure(), measure(interval="normal")
    assert ours > 0.95 - 3 * error > normal


def test_means_quantiles_and_coefficients_are_covered(rng, coverage):
    truth = laws.norm(2, 1.36**0.5).ppf(0.8)
    for interval, value in [
        (lambda: stats.mean(*gaussian(rng, 20, 100)), 2),
        (lambda: stats.quantile(*gaussian(rng, 50, 300), 0.8), truth),
        (lambda: stats.regression(*glm_data(rng, "linear", 30, 300))[1], 0.5),
    ]:
        share, error = coverage(interval, value, 400)
        assert share > 0.95 - 3 * error


@pytest.mark.parametrize("labels", [[1] * 20, [1] * 12 + [0] * 8])
def test_agreement_on_all_20_leaves_real_width(labels):
    found = stats.mean(labels, labels, labels * 200)
    assert 0 <= found.lower <= found.estimate <= found.upper <= 1
    assert width(found) > 0.1


def test_agreement_on_ratings_leaves_real_width():
    assert width(stats.mean([5] * 20, [5] * 20, [5] * 1000)) > 0.2
    assert width(stats.mean([4, 5] * 10, [4, 5] * 10, [4, 5] * 5000)) > 0.2


@given(st.integers(0, 999), st.integers(3, 60), st.integers(0, 200), st.floats(0, 1))
def test_swapping_classes_mirrors_the_interval_and_p_values_agree(seed, labelled, others, rate):
    y, f, rest = judged(np.random.default_rng(seed), rate, labelled, others, 0.2)
    found = stats.mean(y, f, rest)
    assert 0 <= found.lower <= found.estimate <= found.upper <= 1
    assert ends(stats.mean(~y, ~f, ~rest)) == pytest.approx(1 - ends(found)[::-1], abs=1e-9)
    assert ends(stats.mean(y, 7 - 3.0 * f, 7 - 3.0 * rest)) == pytest.approx(ends(found), abs=1e-9)
    for end in ends(found):
        assert end in (0, 1) or end == found.estimate or found.p_value(end) == pytest.approx(0.05)


def test_one_sided_p_values_are_the_tails(rng):
    found = stats.mean(*gaussian(rng), lam=1, interval="normal")
    null = found.estimate - 3 * found.se
    assert found.p_value(null, "greater") == pytest.approx(laws.norm.sf(3))
    assert found.p_value(null, "less") == pytest.approx(laws.norm.cdf(3))
    tuned = stats.mean(*gaussian(rng))
    assert tuned.p_value(tuned.interval(0.99)[1]) == pytest.approx(0.01)
    assert 0 < tuned.p_value(1000) < 1e-50


@pytest.mark.parametrize("target", [stats.mean, stats.quantile])
def test_poor_predictors_cost_little_and_rescaled_ones_nothing(rng, target):
    y, f, others = gaussian(rng, 1000)
    alone, good = target(y, f, others, lam=0), target(y, f, others)
    assert width(good) < 0.9 * width(alone)
    assert width(target(y, 5 - 100 * f, 5 - 100 * others)) == pytest.approx(width(good), rel=0.05)
    for known, rest in [
        (f * 0 + 0.1, others * 0 + 0.1),
        (rng.permutation(f), others),
        (f, []),
        (f, np.append(others, 1e12)),
    ]:
        assert width(target(y, known, rest)) < 1.05 * width(alone)


@given(st.integers(0, 999), st.floats(-1e4, 1e4))
def test_a_constant_shifts_a_weighted_interval(seed, shift):
    y, f, others = gaussian(rng := np.random.default_rng(seed), 40, 100)
    weights = {"weights": rng.uniform(1, 5, 40), "unlabelled_weights": rng.uniform(1, 5, 100)}
    moved = stats.mean(y + shift, f, others, **weights)
    assert ends(moved) - shift == pytest.approx(ends(stats.mean(y, f, others, **weights)), abs=1e-6)


def test_the_median_of_ratings_and_of_data_with_an_outlier(rng, coverage):
    def ratings():
        y = rng.choice(5, 560, p=[0.1, 0.15, 0.27, 0.28, 0.2]) + 1.0
        f = y + rng.standard_normal(560)
        y[0] = 1e9 if y[0] > 3 else y[0]
        return stats.quantile(y[:60], f[:60], f[60:])

    share, error = coverage(ratings, 3, 200)
    assert share > 0.95 - 3 * error
    assert set(ends(ratings())) <= {2, 3, 4}
    assert stats.quantile(*gaussian(rng, 20), 0.99).upper == math.inf


@pytest.mark.parametrize(
    ("yes", "no"),
    [("yes", " No"), ("TRUE", "false"), ("Pass", "FAIL"), ("正面", "负面"), (True, False)],
)
@pytest.mark.parametrize("container", [list, pd.Series, pl.Series])
def test_labels_may_be_words_in_any_container(rng, yes, no, container):
    data = judged(rng, 0.8, 50)
    words = [container([yes if each else no for each in side]) for side in data]
    for found in stats.mean(*words), stats.mean(words[0], *(1.0 * each for each in data[1:])):
        assert ends(found) == pytest.approx(ends(stats.mean(*data)))
        assert found.name == f"share of {1 if yes is True else yes}"
    assert stats.mean(*words, positive=no).estimate == pytest.approx(1 - found.estimate)


def test_of_two_other_words_the_one_with_high_scores_is_counted(rng):
    y, f, others = judged(rng, 0.8, 50)
    found = stats.mean(np.where(y, "cat", "dog"), 0.9 * f, 0.9 * others)
    assert (found.name, found.estimate) == (
        "share of cat",
        pytest.approx(stats.mean(y, f, others).estimate),
    )


def test_shares_from_classes_or_probabilities(rng):
    y = rng.choice(3, 2100, p=[0.6, 0.3, 0.1])
    guess, names = np.where(rng.random(2100) < 0.9, y, 0), np.array(["b", "c", "a"])
    by_name = stats.shares(names[y[:100]], names[guess[:100]], names[guess[100:]])
    chances = np.eye(3)[guess]
    by_column = stats.shares(names[y[:100]], chances[:100], chances[100:], classes=names)
    for name, share in zip(names, (0.6, 0.3, 0.1), strict=True):
        assert by_name[name].lower < share < by_name[name].upper
        assert ends(by_name[name]) == pytest.approx(ends(by_column[name]))


def test_pairing_narrows_a_comparison(rng, coverage):
    def systems():
        first = rng.random(1060) < 0.6
        both = first, first | (rng.random(1060) < 0.1)
        guesses = [each ^ (rng.random(1060) < 0.1) for each in both]
        return [(y[:60], f[:60], f[60:]) for y, f in zip(both, guesses, strict=True)]

    share, error = coverage(lambda: stats.paired(*systems()), -0.04, 400)
    assert share > 0.95 - 3 * error
    first, second = systems()
    assert width(stats.paired(first, second)) < width(stats.mean(*first).minus(stats.mean(*second)))


def test_a_biased_choice_of_rows_is_noticed(rng):
    y, f, others = gaussian(rng, 5000)
    assert not any(stats.mean(*judged(rng, 0.02, 20, wrong=0)).notices for _ in range(100))
    for chosen in np.argsort(-f)[:1000:20], np.argsort(abs(f - 2.3))[:100]:
        assert "random sample" in stats.mean(y[chosen], f[chosen], others).notices[0]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([1, 2, 3], [1, None, 3], [1]), {}, r"predictions\[1\]"),
        (([1, 2, 3], [1, 2, 3], [1, math.nan]), {}, r"unlabelled_predictions\[1\]"),
        ((["yes", None, "no"], [1, 0.5, 0], [1]), {}, r"labels\[1\]"),
        (([1, 2, 3], [1, 2], [1]), {}, "2 rows where 3"),
        (([], [], [1]), {}, "two labels"),
        (([1, 2], [1, 2], [1]), {"level": 0.05}, "--level"),
        (([1, 2], [1, 2], [1]), {"weights": [1, -1]}, "above 0"),
        (([1, 2], [1, 2], [1]), {"clusters": [1, 1], "unlabelled_clusters": [2]}, "two clusters"),
        ((["yes", "no", "yess"], [1, 0.5, 0], [1]), {}, r"yess \(1\)"),
        ((["cat", "dog"], ["a", "b"], ["a"]), {}, "share no class"),
    ],
)
def test_bad_input_is_named(arguments, options, cause):
    with pytest.raises(UserError, match=cause):
        stats.mean(*arguments, **options)


def test_regressions_that_the_labels_cannot_settle_are_refused(rng):
    x, y, f, rest, others = glm_data(rng, "logistic", 50, 100)
    with pytest.raises(UserError, match="term twice"):
        stats.regression(x[:, [0, 1, 1]], y, f, rest, others, names=["one", "x", "twice"])
    with pytest.raises(UserError, match="separate"):
        stats.regression(x, x[:, 1] > 0, f, None, None, family="logistic")


def test_a_level_in_percent_is_read_as_meant(rng):
    data = gaussian(rng)
    assert stats.mean(*data, level=95) == stats.mean(*data)
