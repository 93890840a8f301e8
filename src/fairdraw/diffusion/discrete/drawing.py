"""What the samplers of text, of targets and of images have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fairdraw.files.outputs import Samples
from fairdraw.files.symbols import Symbols
from fairdraw.nets.transformer import MASK

# The passes of so many samples are kept, to be shown.
FILMED = 4
_SHOWN_MASK = "░"


@dataclass
class Drawn:
    """Some samples, the most network calls that one took, and each pass of the filmed ones."""

    samples: Samples | list[str]
    calls: int = 0
    films: dict[int, list[Any]] = field(default_factory=dict)


class Drawer(Protocol):
    """`size` samples at a time make good use of it."""

    @property
    def size(self) -> int: ...

    def draw(self, indices: range, seed: int, filmed: int) -> Drawn: ...


def spell(symbols: Symbols, tokens: Sequence[int], continues: bool = False) -> str:
    """The text of tokens, some of which may be masks."""
    text, start = "", 0
    space = " " * (not symbols.lossless)
    for at in (at for at, token in enumerate(tokens) if token == MASK):
        text += symbols.decode(tokens[start:at], continues or start > 0) if at > start else ""
        text, start = text + space * (continues or at > 0) + _SHOWN_MASK, at + 1
    return text + (symbols.decode(tokens[start:], continues or start > 0) if tokens[start:] else "")
