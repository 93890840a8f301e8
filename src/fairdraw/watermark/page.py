"""Texts with their evidence highlighted, as one self-contained HTML page."""

import math
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

import numpy as np

from fairdraw.files.atomic import atomic_path
from fairdraw.watermark.detection import Detection
from fairdraw.watermark.keys import Key

_HEAD = """<!doctype html>
<html><head><meta charset="utf-8"><title>Watermark detection</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.7 system-ui, sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em;
  color: #111; background: #fff }
.text { white-space: pre-wrap; overflow-wrap: anywhere }
.passage { border-bottom: 2px solid #b45309 }
.a { background: #fef3c7 } .b { background: #fcd34d } .c { background: #f59e0b }
.unscored { color: #777 }
</style></head><body>
<h1>Watermark detection</h1>
<p>Tokens favour the mark <span class="a">a little</span>, <span class="b">more</span> or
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


def _section(result: Detection, key: Key) -> Iterator[str]:
    yield f"<h2>{escape(result.name)}</h2>\n<p><b>{escape(summary(result))}</b></p>\n"
    yield '<div class="text" dir="auto">'
    first, last = result.passage or (0, 0)
    written = 0
    # A character that several tokens share goes to the first of them.
    for end, value in zip(
        key.vocabulary.spans(result.text)[:, 1].tolist(), result.evidence, strict=True
    ):
        if end > written:
            shade = (
                "unscored"
                if math.isnan(value)
                else ("", "a", "b", "c")[np.searchsorted((0.5, 1.2, 2), value)]
            )
            classes = f"{shade} passage" if first < end <= last else shade
            piece, written = escape(result.text[written:end]), end
            yield f'<span class="{classes.strip()}">{piece}</span>' if classes else piece
    yield f"{escape(result.text[written:])}</div>\n"


def write_page(path: Path, results: Iterable[Detection], key: Key) -> None:
    with atomic_path(path) as staged, staged.open("w", encoding="utf-8", errors="replace") as file:
        file.write(_HEAD)
        for result in results:
            file.writelines(_section(result, key))
        file.write("</body></html>\n")
