"""What a network's passes cost here: timed once and stored, so that no live clock steers a draw."""

import hashlib
import json
import logging
import platform
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from filelock import FileLock

from fairdraw.files.atomic import atomic_path
from fairdraw.files.cache import cache_folder
from fairdraw.language.interface import Extension, LanguageModel
from fairdraw.language.laws import Sampling

log = logging.getLogger(__name__)

_VERSION = 1
_TOKENS = (1, 2, 4, 6, 8, 12, 16, 32)
_REPEATS = 3


@dataclass(frozen=True)
class Cost:
    """The seconds of a pass, at some numbers of tokens."""

    tokens: list[int]
    seconds: list[float]

    def __call__(self, tokens: int) -> float:
        if tokens > self.tokens[-1]:
            return self.seconds[-1] * tokens / self.tokens[-1]
        return float(np.interp(tokens, self.tokens, self.seconds))


def stored_cost(network: LanguageModel) -> Cost:
    key = hashlib.sha256(f"{_VERSION} {platform.machine()} {network.signature}".encode())
    path = cache_folder("costs") / f"{key.hexdigest()[:32]}.json"
    # Two processes that start together must go by the same timings.
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError, TypeError):
            return Cost(**json.loads(path.read_bytes()))
        log.info("Timing a model's passes, to choose draft lengths by. This happens once.")
        cost = _measure(network)
        with atomic_path(path) as staged:
            staged.write_text(json.dumps(vars(cost)))
        return cost


def _measure(network: LanguageModel) -> Cost:
    counts = [count for count in _TOKENS if count <= network.context]
    cache, seconds = network.open(counts[-1]), np.empty((_REPEATS, len(counts)))
    for repeat, index in np.ndindex(seconds.shape):
        cache.rewind(0)
        started = time.perf_counter()
        (logits,) = network.extend([Extension(cache, [0] * counts[index], counts[index])])
        for row in logits:
            Sampling().law(row)
        seconds[repeat, index] = time.perf_counter() - started
    # Noise only adds time, and more tokens never take less.
    least = np.minimum.accumulate(seconds.min(0)[::-1])[::-1]
    return Cost(counts, least.tolist())
