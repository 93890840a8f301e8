"""How long work tells its caller where it is."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`done` is the finished share of `task`, from 0 to 1."""

    task: str
    done: float
    note: str = ""


Report = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The report that shows nothing."""
