"""The report: its pictures and sounds, and the one page that holds them."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from fairdraw.diffusion.evaluation.trial import Exhibit, Measure
from fairdraw.files import pictures
from fairdraw.files.atomic import atomic_path

_MOST_TILES, _MOST_VALUES = 48, 3_000_000
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>Evaluation</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em;
  color: #111; background: #fff; overflow-wrap: anywhere }
table { border-collapse: collapse } figure { margin: 2em 0 } img { max-width: 100% }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; text-align: left }
th, .number { white-space: nowrap } .number { text-align: right } pre { white-space: pre-wrap }
</style></head><body>
"""


def values_picture(
    caption: str, values: np.ndarray, names: Sequence[str], columns: int = 12
) -> Exhibit:
    """A grid of images, or plots of vectors with these `names`."""
    file = io.BytesIO()
    if names:
        pictures.save_scatter(file, values, names)
    else:
        shown = pictures.to_bytes(values[:_MOST_TILES])
        sheet = pictures.grid(shown, min(columns, len(shown)))
        sheet.thumbnail((side := int(_MOST_VALUES**0.5), side))
        sheet.save(file, "PNG")
    return Exhibit(caption, "image/png", file.getvalue())


def cost_by_level(sigmas: np.ndarray, bits: np.ndarray) -> Exhibit:
    figure, file = pictures.new_figure(6, 3), io.BytesIO()
    axes = figure.subplots()
    axes.hist(sigmas, np.geomspace(sigmas.min(), sigmas.max(), 30).tolist(), weights=bits)
    axes.set(xscale="log", xlabel="noise level σ", ylabel="bits per dimension")
    figure.savefig(file, format="png")
    return Exhibit("Where the bound's denoising part is spent.", "image/png", file.getvalue())


def sound(caption: str, wave: np.ndarray, rate: int) -> Exhibit:
    import soundfile

    soundfile.write(file := io.BytesIO(), wave.clip(-1, 1), rate, "PCM_16", format="WAV")
    return Exhibit(caption, "audio/wav", file.getvalue())


def texts_shown(caption: str, texts: Sequence[str], between: str) -> Exhibit:
    return Exhibit(caption, "text/plain", between.join(texts).encode(errors="replace"))


def write_report(
    path: Path, title: str, measures: Sequence[Measure], exhibits: Sequence[Exhibit]
) -> None:
    parts = [_HEAD, f"<h1>{escape(title)}</h1>\n<table>\n"]
    parts.append("<tr><th>Measure<th>Estimate<th>Standard error<th>Examples<th>Meaning\n")
    for each in measures:
        numbers = f"{each.estimate:.4g}", f"{each.se:.2g}", f"{each.examples:,}"
        cells = "".join(f'<td class="number">{number}' for number in numbers)
        parts.append(f"<tr><th>{each.measure.replace('_', ' ')}{cells}<td>{escape(each.note)}\n")
    parts.append("</table>\n")
    for caption, kind, content in exhibits:
        source = f'src="data:{kind};base64,{base64.b64encode(content).decode()}"'
        if kind == "text/plain":
            tag = f"<pre>{escape(content.decode())}</pre>"
        else:
            tag = (
                f'<img alt="" {source}>'
                if kind == "image/png"
                else f"<audio controls {source}></audio>"
            )
        parts.append(f"<figure><figcaption>{escape(caption)}</figcaption>{tag}</figure>\n")
    with atomic_path(path) as staged:
        staged.write_text("".join(parts) + "</body></html>\n", "utf-8", "replace")
