"""What the tabs are made of. Users' text reaches the page only through `escape`."""

import inspect
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from typing import Any

import gradio as gr
import numpy as np

from fairdraw.errors import UserError
from fairdraw.files import pages, pictures

STYLE = """
.gradio-container .main { max-width: 1100px; margin: auto }
.prose.view { color: #111; background: #fff; padding: 0 8px; border-radius: 6px; line-height: 1.7 }
.view * { color: #111 } .view img { max-width: 100% } .view pre { white-space: pre-wrap }
.view .problem { color: #b91c1c }
.chip { display: inline-block; margin: 1px; padding: 1px 4px; border-radius: 4px; line-height: 1.3;
  background: #e5e7eb; white-space: pre; text-align: center }
.chip small { display: block; font-size: 10px; opacity: .7 }
.kept { background: #bbf7d0 } .replaced { background: #bfdbfe } .unlikely { background: #fde68a }
.rejected { background: #fecaca; text-decoration: line-through }
.frames { display: flex; flex-wrap: wrap; gap: 12px } .frames figure { margin: 0 }
.frames img { width: 200px; image-rendering: pixelated; margin: 0 }
"""


def view(content: str = "") -> Any:
    return gr.HTML(content, elem_classes="view")


def chip(text: str, note: object = "", kind: str = "") -> str:
    """An end token has no text, nor has one that is only part of a character."""
    shown = text.replace("\n", "↵").replace(" ", "·") or "…"
    return f'<span class="chip {kind}">{escape(shown)}<small>{escape(str(note))}</small></span>'


def frames(images: Iterable[tuple[str, np.ndarray]]) -> str:
    """C×H×W images in [−1, 1], side by side under their captions."""
    parts = []
    for caption, image in images:
        pictures.to_picture(pictures.to_bytes(image)).save(file := io.BytesIO(), "PNG")
        source = pages.embedded("image/png", file.getvalue())
        parts.append(f'<figure><figcaption>{caption}</figcaption><img src="{source}"></figure>')
    return f'<div class="frames">{"".join(parts)}</div>'


def curve(
    x: Sequence[float],
    y: Sequence[float],
    at: tuple[float, float] | None = None,
    limit: float | None = None,
    **labels: str,
) -> str:
    figure = pictures.new_figure(5.5, 2.6)
    axes = figure.subplots()
    axes.plot(x, y)
    if at:
        axes.plot(*at, "o", color="tab:red")
    if limit:
        axes.axhline(limit, color="tab:red", linestyle=":")
    axes.set(**labels)
    return pages.picture_of(figure, labels["ylabel"])


def on(
    events: Sequence[Any],
    handler: Callable[..., Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
) -> None:
    """A user's mistake shows in the first output, as text: Gradio's own notices take HTML."""

    def guarded(*values: Any) -> Iterator[Any]:
        try:
            if inspect.isgenerator(result := handler(*values)):
                yield {outputs[0]: "Working. The first time, a model is loaded or downloaded."}
                yield from result
            else:
                yield result
        except UserError as error:
            yield {outputs[0]: f'<p class="problem">{escape(str(error))}</p>'}

    # One at a time: each uses every core.
    options: dict[str, Any] = {"trigger_mode": "always_last", "concurrency_id": "all"}
    gr.on(
        events,
        guarded,
        inputs,
        outputs,
        show_progress="minimal",
        api_visibility="private",
        **options,
    )
