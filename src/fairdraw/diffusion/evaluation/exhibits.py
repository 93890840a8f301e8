"""The report: its pictures and sounds, and the one page that holds them."""

import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from fairdraw.diffusion.evaluation.trial import Exhibit, Measure
from fairdraw.files import pages, pictures
from fairdraw.files.audio import as_wav

_MOST_TILES, _MOST_VALUES = 48, 3_000_000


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
    figure = pictures.new_figure(6, 3)
    axes = figure.subplots()
    axes.hist(sigmas, np.geomspace(sigmas.min(), sigmas.max(), 30).tolist(), weights=bits)
    axes.set(xscale="log", xlabel="noise level σ", ylabel="bits per dimension")
    return Exhibit("Where the bound's denoising part is spent.", "image/png", pages.as_png(figure))


def sound(caption: str, wave: np.ndarray, rate: int) -> Exhibit:
    return Exhibit(caption, "audio/wav", as_wav(wave, rate))


def texts_shown(caption: str, texts: Sequence[str], between: str) -> Exhibit:
    return Exhibit(caption, "text/plain", between.join(texts).encode(errors="replace"))


def write_report(
    path: Path, title: str, measures: Sequence[Measure], exhibits: Sequence[Exhibit]
) -> None:
    parts = ["<table><tr><th>Measure<th>Estimate<th>Standard error<th>Examples<th>Meaning\n"]
    for each in measures:
        numbers = f"{each.estimate:.4g}", f"{each.se:.2g}", f"{each.examples:,}"
        cells = "".join(f'<td class="number">{number}' for number in numbers)
        parts.append(f"<tr><th>{each.measure.replace('_', ' ')}{cells}<td>{escape(each.note)}\n")
    parts.append("</table>\n")
    for caption, kind, content in exhibits:
        source = f'src="{pages.embedded(kind, content)}"'
        if kind == "text/plain":
            tag = f"<pre>{escape(content.decode())}</pre>"
        else:
            tag = (
                f'<img alt="" {source}>'
                if kind == "image/png"
                else f"<audio controls {source}></audio>"
            )
        parts.append(f"<figure><figcaption>{escape(caption)}</figcaption>{tag}</figure>\n")
    pages.write_page(path, title, parts)
