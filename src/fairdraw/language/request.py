"""What one sequence is to be decoded by."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fairdraw.language.laws import Sampling


@dataclass(frozen=True)
class Request:
    """`draft_length` fixes the draft tokens a round; None lets each round choose."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    end_tokens: Collection[int] = ()
    stop: Sequence[str] = ()
    rule: str = "block"
    draft_length: int | None = None
    probabilities: bool = False

    @property
    def capacity(self) -> int:
        """The tokens that a network has to read: all but the last."""
        return len(self.prompt) + self.max_tokens - 1
