import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fairdraw.errors import UserError
from fairdraw.language.laws import Sampling, draw
from fairdraw.language.lookup import Lookup


@settings(max_examples=150)
@given(
    seed=st.integers(0, 1000),
    penalty=st.sampled_from([1.0, 1.3]),
    temperature=st.floats(0.2, 3),
    top_k=st.sampled_from([0, 1, 5, 200, 5000]),
    top_p=st.sampled_from([0.0, 0.3, 0.95, 0.9999, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_laws_equal_those_of_transformers(seed, penalty, temperature, top_k, top_p, min_p):
    rng = np.random.default_rng(seed)
    logits, history = 3 * rng.standard_normal(1000), rng.integers(0, 1000, 300).tolist()
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 1000),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([history]), torch.tensor(logits)[None]
    )
    ours = Sampling(penalty, temperature, top_k, top_p, min_p).law(logits, history)
    np.testing.assert_allclose(ours, scores.softmax(-1)[0], atol=1e-12)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_logits_are_refused(bad):
    with pytest.raises(UserError, match="not finite"):
        Sampling(temperature=0).law(np.array([0, bad, 1]))


def test_drawing_by_blocks_gives_each_index_its_weight(exact_law):
    weights = np.random.default_rng(0).random(700) * (np.arange(700) // 256 != 1)
    law = exact_law(lambda rng: draw(weights, rng))
    assert [law.get(index, 0) for index in range(700)] == pytest.approx(weights / weights.sum())


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(0, 40))
def test_lookup_finds_what_a_scan_finds(tokens, split):
    def matched(place):
        sizes = range(min(place, 16) + 1)
        return max(n for n in sizes if tokens[place - n : place] == tokens[len(tokens) - n :])

    lookup = Lookup()
    lookup.index(tokens[:split])
    lookup.index(tokens)
    best = max(range(len(tokens)), key=lambda place: (min(4, matched(place)), place))
    assert lookup.find(tokens) == ((tokens[best], matched(best)) if matched(best) else None)
