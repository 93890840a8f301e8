import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def coverage():
    """The share of `repeats` intervals that hold `truth`, and its standard error at 95%."""

    def measure(interval, truth, repeats):
        hits = [(each := interval()).lower <= truth <= each.upper for _ in range(repeats)]
        return np.mean(hits), (0.95 * 0.05 / repeats) ** 0.5

    return measure
