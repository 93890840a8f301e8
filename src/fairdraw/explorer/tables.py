"""The tab on inference: a table's three intervals."""

from collections.abc import Iterator
from html import escape
from typing import Any

import gradio as gr

from fairdraw.explorer.models import Models
from fairdraw.explorer.parts import on, view
from fairdraw.files.pages import picture_of
from fairdraw.files.tables import fold_name, scan_table
from fairdraw.stats.tabular import estimate
from fairdraw.stats.tabular.plots import draw_answers

_MOST_ANSWERS = 20


def _intervals(path: str | None, label: str | None, prediction: str | None) -> str:
    if not (path and label and prediction):
        return "Choose the two columns."
    shown = ""
    for answer in estimate(path, label=label, prediction=prediction)[:_MOST_ANSWERS]:
        words = escape("\n".join([answer.describe(), *answer.corrected.notices]))
        # The browser sets the title, as Matplotlib may lack its letters.
        shown += (
            f"<pre>{words}</pre>{picture_of(draw_answers([answer], titled=False), 'Intervals')}"
        )
    return shown


def _open(path: str) -> Iterator[tuple[str, Any, Any]]:
    names = scan_table(path).collect_schema().names()
    usual = [next((x for x in names if fold_name(x) == y), None) for y in ("label", "prediction")]
    yield "Reading…", gr.Dropdown(names, value=usual[0]), gr.Dropdown(names, value=usual[1])
    yield _intervals(path, *usual), gr.skip(), gr.skip()


def tab(_: Models) -> None:
    gr.Markdown(
        "Drop a table with a prediction in every row, and a label in a random few. The labels "
        "alone are valid but unsure. The predictions alone look sure but may be biased. "
        "Corrected by the labels, they are valid and mostly narrower."
    )
    table = gr.File(label="Table", height=120)
    with gr.Row():
        label, prediction = (gr.Dropdown([], label=f"{x} column") for x in ("Label", "Prediction"))
    shown = view()
    on([table.upload], _open, [table], [shown, label, prediction])
    on([label.input, prediction.input], _intervals, [table, label, prediction], [shown])
