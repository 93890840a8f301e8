"""What one sequence is to be decoded by."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from fairdraw.language.laws import Law, Sampling


def unmarked(law: Law, history: Sequence[int]) -> Law:
    return law


@dataclass(frozen=True)
class Request:
    """A prompt's tokens, and how to go on from them.

    Attributes:
        draft_length: The draft tokens a round. None lets each round choose.
        mark: The last transform of every law, the draft's too. It must be pure.
    """

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    end_tokens: Collection[int] = ()
    stop: Sequence[str] = ()
    rule: str = "block"
    draft_length: int | None = None
    probabilities: bool = False
    mark: Callable[[Law, Sequence[int]], Law] = unmarked

    @property
    def capacity(self) -> int:
        """The tokens that a network has to read: all but the last."""
        return len(self.prompt) + self.max_tokens - 1
