"""What the measures work from, and what they give."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fairdraw import stats
from fairdraw.diffusion.loading import AnyModel
from fairdraw.files.datasets import Dataset
from fairdraw.progress import Progress, Report

FEWEST, MOST = 8, 1000
_MOST_VALUES = 2**25

Kind = TypeVar("Kind", bound=AnyModel)


@dataclass(frozen=True)
class Measure(stats.Estimate):
    """An estimate with its 95% interval, from so many `examples`. `note` says how to read it."""

    measure: str
    examples: int
    note: str

    @classmethod
    def mean(cls, measure: str, values: np.ndarray, note: str) -> "Measure":
        """The standard error covers the choice of examples and each one's own noise."""
        from scipy.special import stdtrit  # slow to import

        count, centre = len(values), float(np.mean(values))
        se = float(np.std(values, ddof=1)) / count**0.5 if count > 1 else math.inf
        margin = float(stdtrit(max(1, count - 1), 0.975)) * se
        return cls(centre, se, centre - margin, centre + margin, measure, count, note)

    @classmethod
    def ratio(cls, measure: str, sums: np.ndarray, sizes: np.ndarray, note: str) -> "Measure":
        """Of the two totals, with the delta method's standard error."""
        ratio = sums.sum() / sizes.sum()
        return cls.mean(measure, ratio + (sums - ratio * sizes) / sizes.mean(), note)

    @classmethod
    def share(cls, measure: str, flags: np.ndarray, note: str) -> "Measure":
        """Its interval has a width even when all flags agree."""
        if len(flags) < 2:
            return cls.mean(measure, flags, note)
        found = stats.mean(ones := flags.astype(float), 0 * ones, [], lam=0)
        return cls(float(ones.mean()), found.se, found.lower, found.upper, measure, len(ones), note)


class Exhibit(NamedTuple):
    """For the report: a PNG picture, a WAV sound or plain text."""

    caption: str
    kind: str
    content: bytes


@dataclass(frozen=True)
class Trial(Generic[Kind]):
    """A measure spends about `calls` network calls, unless `count` says how many examples."""

    model: Kind
    data: Dataset
    count: int | None
    calls: float
    seed: int
    report: Report
    exhibits: list[Exhibit] = field(default_factory=list)

    def affordable(self, calls_each: float) -> int:
        fitting = _MOST_VALUES / math.prod(self.model.codec.data_shape)
        return self.count or int(np.clip(min(self.calls / calls_each, fitting), FEWEST, MOST))

    def rows(self, count: int) -> np.ndarray:
        """Random examples of the data. Every measure takes the first of the same order."""
        return np.random.default_rng(self.seed).permutation(len(self.data.examples))[:count]

    def batches(self, task: str, count: int, size: int) -> Iterator[slice]:
        for start in range(0, count, size):
            yield slice(start, min(count, start + size))
            self.report(Progress(task, min(1, (start + size) / count)))
