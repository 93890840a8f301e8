import numpy as np
import pytest

from fairdraw.language.interface import Cache, LanguageModel


class TableModel(LanguageModel):
    """`law(history)` gives the next token's probabilities."""

    context, signature = 10**6, "table"

    def __init__(self, law, vocabulary):
        self.law, self.vocabulary, self.passes = law, vocabulary, 0

    def open(self, capacity):
        return Cache(capacity, [])

    def _run_pass(self, parts):
        self.passes += 1
        laws = []
        for part in parts:
            history = part.cache.state
            history[part.cache.length :] = part.tokens
            ends = range(len(history) - part.outputs + 1, len(history) + 1)
            laws += [self.law(tuple(history[:end])) for end in ends]
        with np.errstate(divide="ignore"):
            return np.log(np.reshape(laws, (-1, self.vocabulary)))


class Script:
    """Stands in for a random generator: follows given choices, then takes each first option."""

    def __init__(self, choices):
        self.choices, self.used, self.chance, self.untried = list(choices), 0, 1.0, []

    def choice(self, size, p):
        if self.used == len(self.choices):
            first, *others = np.flatnonzero(p).tolist()
            self.untried += [[*self.choices, other] for other in others]
            self.choices.append(first)
        self.used += 1
        self.chance *= p[self.choices[self.used - 1]]
        return self.choices[self.used - 1]

    def binomial(self, trials, chance):
        assert trials == 1
        assert 0 <= chance <= 1
        return self.choice(2, [1 - chance, chance])


@pytest.fixture(scope="session")
def exact_law():
    """The law of `run(rng)`, by following every branch of its random choices."""

    def enumerate_outcomes(run):
        law, pending = {}, [[]]
        while pending:
            outcome = run(script := Script(pending.pop()))
            law[outcome] = law.get(outcome, 0) + script.chance
            pending += script.untried
        return law

    return enumerate_outcomes


@pytest.fixture(scope="session")
def table_model():
    return TableModel


@pytest.fixture(scope="session", autouse=True)
def empty_hub(tmp_path_factory):
    """So that `--draft auto` does not look through the developer's own models."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("hub"))
        patch.setattr(constants, "HF_HUB_CACHE", folder)
        patch.setenv("HF_HUB_CACHE", folder)
        yield
