"""Texts with their evidence highlighted, as one self-contained HTML page."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from html import escape
from itertools import chain
from pathlib import Path

from fairdraw.files import pages
from fairdraw.watermark.detection import Detection
from fairdraw.watermark.keys import Key

STYLE = """
.text { white-space: pre-wrap; overflow-wrap: anywhere }
.passage { border-bottom: 2px solid #b45309 }
.a { background: #fef3c7 } .b { background: #fcd34d } .c { background: #f59e0b }
.unscored { color: #777 }
"""
_LEGEND = """<p>Tokens favour the mark
<span class="a">a little</span>, <span class="b">more</span> or
<span class="c">strongly</span>; <span class="unscored">grey</span> ones are not scored. Some are
coloured by chance in any text, and only the p-value weighs them all. In a long text, the likeliest
marked passage is <span class="passage">underlined</span>. No evidence of this key's mark says
nothing about who wrote a text. This page shows which words to change to remove a mark, so share
it with care.</p>
"""


def summary(result: Detection) -> str:
    adjusted = result.adjusted_p_value
    details = [f"p = {result.p_value:.2g}", *([f"adjusted {adjusted:.2g}"] if adjusted else [])]
    details.append(f"{result.scored_tokens:,} scored tokens")
    if result.passage:
        details.append("characters {:,} to {:,}".format(*result.passage))
    return f"{result.verdict} ({', '.join(details)})"


def shade_of(evidence: float) -> str:
    """A token's class in `STYLE`."""
    if math.isnan(evidence):
        return "unscored"
    return ("", "a", "b", "c")[bisect_left((0.5, 1.2, 2), evidence)]


def _section(result: Detection, key: Key) -> Iterator[str]:
    yield f"<h2>{escape(result.name)}</h2>\n<p><b>{escape(summary(result))}</b></p>\n"
    yield '<div class="text" dir="auto">'
    first, last = result.passage or (0, 0)
    written = 0
    # A character that several tokens share goes to the first of them.
    for end, value in zip(
        key.vocabulary.spans(result.text)[:, 1].tolist(), result.evidence.tolist(), strict=True
    ):
        if end > written:
            classes = shade_of(value) + " passage" * (first < end <= last)
            piece, written = escape(result.text[written:end]), end
            yield f'<span class="{classes.strip()}">{piece}</span>' if classes else piece
    yield f"{escape(result.text[written:])}</div>\n"


def write_page(path: Path, results: Iterable[Detection], key: Key) -> None:
    parts = (part for result in results for part in _section(result, key))
    pages.write_page(path, "Watermark detection", chain([_LEGEND], parts), STYLE)
