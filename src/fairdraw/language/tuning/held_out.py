"""Keeping prompts out of tuning, and what they show of it."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairdraw.language.tuning.examples import Example
from fairdraw.language.tuning.objectives import TextObjective
from fairdraw.stats import Estimate, mean

log = logging.getLogger(__name__)

_DEFAULT_SHARE = 0.1
# By default fewer would say nothing, and more would only take time.
_FEWEST_PROMPTS, _MOST_PROMPTS = 3, 300


@dataclass(frozen=True)
class Comparison:
    """A measure on the held-out examples, with 95% intervals that treat a prompt as one unit."""

    before: Estimate
    after: Estimate
    change: Estimate


def hold_out(
    examples: Sequence[Example], share: float | None, seed: int
) -> tuple[list[Example], list[Example]]:
    """Those to tune on, and those of a random `share` of the prompts."""
    groups = sorted(
        {each.group for each in examples}, key=lambda x: hashlib.sha256(b"%d" % seed + x).digest()
    )
    count = round(len(groups) * (_DEFAULT_SHARE if share is None else share))
    count = min(count, _MOST_PROMPTS) if share is None else count
    if count < _FEWEST_PROMPTS:
        if share != 0:
            log.warning("There are too few prompts to hold any out, so the result is not checked.")
        count = 0
    held = set(groups[:count])
    return [x for x in examples if x.group not in held], [x for x in examples if x.group in held]


def apart_from(examples: Sequence[Example], tests: Sequence[Example]) -> list[Example]:
    """The test examples whose prompts are not tuned on."""
    seen = {each.group for each in examples}
    unseen = [each for each in tests if each.group not in seen]
    if left_out := len(tests) - len(unseen):
        log.warning("Left out of --test, as their prompts are tuned on: %d rows.", left_out)
    if len({each.group for each in unseen}) < _FEWEST_PROMPTS:
        log.warning("--test has too few prompts of its own, so the result is not checked.")
        return []
    return unseen


def compare(
    objective: TextObjective, before: np.ndarray, after: np.ndarray
) -> dict[str, Comparison]:
    groups = [example.group.hex() for example in objective.examples]

    def average(values: np.ndarray, lowest: float, highest: float) -> Estimate:
        found = mean(values, 0 * values, [], lam=0, clusters=groups, weights=objective.weights())
        return Estimate(
            found.estimate, found.se, max(lowest, found.lower), min(highest, found.upper)
        )

    first, last = objective.measures(before, before), objective.measures(after, before)
    results = {}
    for name, values in first.items():
        highest = 1 if name == "accuracy" else np.inf
        now = average(last[name], 0, highest)
        if np.ptp(values):
            change = average(last[name] - values, -highest, highest)
            results[name] = Comparison(average(values, 0, highest), now, change)
        else:  # as DPO's are by definition, where the policy is the reference
            was = float(values[0])
            change = Estimate(now.estimate - was, now.se, now.lower - was, now.upper - was)
            results[name] = Comparison(Estimate(was, 0, was, was), now, change)
    return results
