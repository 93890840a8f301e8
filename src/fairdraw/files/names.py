"""Ordering and listing the names of files, columns and classes."""

import re
from collections.abc import Iterable
from itertools import takewhile


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sort `2` before `10`, whatever the letter case, the locale or the file system."""
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def shared_start(sequences: Iterable[Iterable[object]]) -> int:
    """How many items all of them begin with."""
    alike = (len(set(items)) == 1 for items in zip(*sequences, strict=False))
    return sum(takewhile(bool, alike))


def listing(names: Iterable[object], most: int = 12) -> str:
    """The first few names, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(text[:200] for text in texts[:most]) + rest
