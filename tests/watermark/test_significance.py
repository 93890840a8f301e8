import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fairdraw.errors import UserError
from fairdraw.watermark import (
    binomial_cutoff,
    calibrate_threshold,
    detect,
    detect_many,
    evidence,
    mean_score_test,
    posterior,
    randomisation_test,
    weighted,
)
from fairdraw.watermark.detection import adjust_for_many
from fairdraw.watermark.ratio import RatioTest
from fairdraw.watermark.tails import upper_tail

TEMPLATED = "".join(f"Dear customer {number}, your order has been sent. " for number in range(12))


def within_level(p_values, level):
    """No more than three and a half standard errors above it."""
    margin = 3.5 * math.sqrt(level * (1 - level) / len(p_values))
    return np.mean(np.array(p_values) <= level) <= level + margin


@settings(max_examples=100)
@given(
    st.dictionaries(st.integers(1, 10), st.integers(0, 60), min_size=1, max_size=5), st.floats(0, 1)
)
def test_tails_equal_those_of_exact_counting(coins, place):
    ways = np.array([1], object)
    for weight, count in coins.items():
        for _ in range(count):
            ways = np.append(ways, [0] * weight) + np.append([0] * weight, ways).astype(object)
    observed = round(place * (len(ways) - 1))
    exact = Fraction(int(ways[observed:].sum()), int(ways.sum()))
    assert upper_tail([*coins], [*coins.values()], observed) == pytest.approx(
        float(exact), rel=1e-7, abs=0
    )


@pytest.mark.parametrize("coins", [3000, 10**7])
@pytest.mark.parametrize("z", [-9, -3, 0, 2, 10, 30])
def test_tails_stay_exact_far_out(coins, z):
    observed = round(coins / 2 + z * math.sqrt(coins) / 2)
    wanted = stats.binom.sf(observed - 1, coins, 0.5)
    assert upper_tail([1], [coins], observed) == pytest.approx(wanted, rel=1e-6, abs=0)


def test_the_binomial_cutoffs_at_one_percent():
    assert [binomial_cutoff(coins) for coins in (50, 100, 200, 5)] == [34, 63, 117, 6]


def test_over_keys_p_values_are_uniform(keys, writer):
    text = writer.write(100, 0)
    for test in (detect, mean_score_test):
        p_values = [test(text, key).p_value for key in keys]
        # The mean score's are slightly too large, as its law is discrete.
        assert stats.kstest(p_values, "uniform", alternative="greater").pvalue > 1e-3
        assert abs(np.mean(p_values) - 0.5) < 0.01 + 4 / math.sqrt(12 * len(keys))


def test_repeated_text_stays_at_the_level_only_because_contexts_count_once(keys, monkeypatch):
    assert within_level([detect(TEMPLATED, key).p_value for key in keys[:1000]], 0.01)
    monkeypatch.setattr(
        evidence, "new_places", lambda tokens, ends, width: np.arange(width, len(tokens))
    )
    assert not within_level([detect(TEMPLATED, key).p_value for key in keys[:300]], 0.01)


def test_the_search_for_a_passage_is_paid_for(keys, capitals, monkeypatch):
    text = capitals(concentration=1).write(2000, 0)
    assert within_level([detect(text, key).p_value for key in keys[:600]], 0.005)
    search = weighted._most_promising
    monkeypatch.setattr(weighted, "_most_promising", lambda *terms: (search(*terms)[0], 1))
    assert not within_level([detect(text, key).p_value for key in keys[:600]], 0.005)


@pytest.mark.parametrize("aware", [False, True])
def test_a_marked_passage_is_found_in_a_long_document(key, capitals, aware):
    model = capitals(concentration=0.2)
    plain = model.write(2400, 1)
    document = plain[:997] + model.write(150, 0, key) + plain[1147:]
    result = detect(document, key, model=model if aware else None)
    assert result.p_value < 1e-6
    assert result.passage == pytest.approx((997, 1147), abs=20)


@pytest.mark.parametrize("seed", [0, 1], ids=["the right model", "a wrong model"])
def test_the_model_aware_test_holds_its_level(keys, capitals, writer, seed):
    tokens = writer.tokenizer.encode(writer.write(30, 0))
    model = capitals(seed=seed, concentration=0.02 + seed)
    test = RatioTest([], tokens, model.laws([], tokens), 30, 4)
    p_values = [test.finding(key.scores).p_value for key in keys[:1000]]
    # The null's own 999 draws add as much error again as these keys do.
    for level in (0.01, 0.1, 0.5):
        error = math.sqrt(2 * level * (1 - level) / 1000)
        assert abs(np.mean(np.array(p_values) <= level) - level) < 3.5 * error


def test_the_model_sees_more_than_weights_which_see_more_than_the_mean(keys, writer):
    pairs = [(writer.write(60, seed, key), key) for seed, key in enumerate(keys[:60])]
    mean, text_only, aware = (
        np.log([test(*pair).p_value for pair in pairs])
        for test in (mean_score_test, detect, lambda *pair: detect(*pair, model=writer))
    )
    assert stats.ttest_rel(aware, text_only, alternative="less").pvalue < 1e-3
    assert stats.ttest_rel(text_only, mean, alternative="less").pvalue < 1e-3


def test_verdicts(key, keys, writer):
    marked = writer.write(250, 0, key)
    texts = [marked, f"<|end|>{marked[:50]}<|end|>{marked[50:]}", writer.write(250, 0), "ABC", ""]
    verdicts = [result.verdict for result in detect_many(texts, key)]
    assert verdicts == ["marked", "marked", "no evidence", *["too short to tell"] * 2]
    assert detect(marked, keys[0]).verdict == "no evidence"
    assert detect("ABC", key, model=writer).p_value == 1
    with pytest.raises(UserError, match=r"such as 0\.01"):
        detect(marked, key, level=0.95)


@given(st.lists(st.floats(1e-9, 1), min_size=1, max_size=20))
def test_adjusted_p_values_equal_scipys(p_values):
    assert adjust_for_many(p_values) == pytest.approx(
        stats.false_discovery_control(p_values, method="by")
    )


def test_controlling_discoveries_drops_the_lucky_texts(key, capitals):
    model = capitals(concentration=0.3)
    texts = [model.write(60, seed, key if seed < 5 else None) for seed in range(150)]

    def found(fdr):
        results = detect_many(texts, key, level=0.1, fdr=fdr)
        return [row for row, result in enumerate(results) if result.verdict == "marked"]

    # The rule bounds the expected share of false ones, so a lucky text may stay.
    assert found(True)[:5] == [0, 1, 2, 3, 4]
    assert len(found(True)) <= 6
    assert len(found(False)) > 10


def test_randomising_the_key_gives_about_the_exact_p_value(key, writer):
    for text in (writer.write(80, 0), writer.write(80, 1), writer.write(200, 0, key)):
        exact = detect(text, key).p_value
        margin = 4 * math.sqrt(exact * (1 - exact) / 999) + 0.002
        assert randomisation_test(text, key) == pytest.approx(exact, abs=margin)


def test_a_threshold_leaves_its_share_of_the_reference_above_it(key, capitals):
    model = capitals(concentration=0.3)
    reference = [model.write(40, seed) for seed in range(99)]
    threshold = calibrate_threshold(reference, key, level=0.05)
    assert sum(map(threshold.flags, reference)) == 4
    assert threshold.flags(model.write(40, 0, key))
    with pytest.raises(UserError, match="needs 999 reference texts"):
        calibrate_threshold(reference, key, level=0.001)


def test_the_posterior_follows_its_prior_and_the_evidence(key, keys, writer):
    assert posterior("AB", key, prior=0.2) == pytest.approx(0.2)
    for model in (None, writer):
        assert posterior(writer.write(300, 0, key), key, prior=0.01, model=model) > 0.99
        assert posterior(writer.write(300, 0), key, prior=0.5, model=model) < 0.1
    odds = np.array([1 / (1 / posterior("ABCDEF", each, prior=0.5) - 1) for each in keys])
    assert abs(odds.mean() - 1) < 4 * stats.sem(odds)
