"""What a training run sets out to do."""

import math
from dataclasses import dataclass
from typing import Literal

_DECAYING_SHARE = 0.7


@dataclass(frozen=True)
class Plan:
    """A run ends after `steps` or `seconds`, whichever comes first. One may be None.

    `batch_size` counts the examples of an optimiser step. They pass through the network
    `micro_batch_size` at a time, which changes the memory needed and not the result. With
    `examples`, the last step takes only those that are left of that total.
    """

    steps: int | None
    seconds: float | None
    batch_size: int
    micro_batch_size: int
    optimiser: Literal["muon", "adamw"]
    learning_rate: float
    warmup_steps: int
    seed: int
    averaging_power: float = 12
    examples: int | None = None

    def share_done(self, step: int, seconds: float) -> float:
        return min(1, max(step / (self.steps or math.inf), seconds / (self.seconds or math.inf)))

    def rate_factor(self, step: int, seconds: float) -> float:
        """The learning rate rises, holds, and falls in a line to 0 at the end."""
        left = 1 - self.share_done(step, seconds)
        return min((step + 1) / self.warmup_steps, 1, left / _DECAYING_SHARE)

    def averaging_weight(self, step: int) -> float:
        """The weight of step `step` (from 1) in a power-law average (arXiv 2312.02696).

        It forgets the initial weights at once, whatever the length of the run.
        """
        return 1 - (1 - 1 / step) ** (self.averaging_power + 1)
