import string
from pathlib import Path

import numpy as np
import pytest

from fairdraw.watermark import load_key
from fairdraw.watermark.tournament import Mark


@pytest.fixture(scope="session")
def key_file():
    """As version 1 wrote it, for a byte-level tokenizer in which each capital is one token."""
    return Path(__file__).with_name("key-v1.json")


@pytest.fixture(scope="session")
def key(key_file):
    return load_key(key_file)


@pytest.fixture(scope="session")
def keys(key):
    rng = np.random.default_rng(0)
    return [key.renewed(rng.bytes(32)) for _ in range(2000)]


class Capitals:
    """A model of capital letters, of which some are nearly certain and some are not."""

    name = "capitals"

    def __init__(self, key, seed=0, concentration=0.02):
        self.tokenizer = key.vocabulary
        letters = self.tokenizer.encode(string.ascii_uppercase)
        self.table = np.zeros((997, self.tokenizer.size))
        self.table[:, letters] = np.random.default_rng(seed).dirichlet([concentration] * 26, 997)

    def encode_prompt(self, prompt):
        return self.tokenizer.encode(prompt or "")

    def laws(self, prompt, tokens):
        return (self.table[place % 997] for place in range(len(tokens)))

    def write(self, length, seed, key=None):
        rng, tokens = np.random.default_rng(seed), []
        for law in self.laws([], range(length)):
            law = Mark(key.scores, 0)(law, tokens) if key else law
            tokens.append(int(rng.choice(len(law), p=law)))
        return self.tokenizer.decode(tokens)


@pytest.fixture(scope="session")
def capitals(key):
    return lambda **options: Capitals(key, **options)


@pytest.fixture(scope="session")
def writer(capitals):
    return capitals()
