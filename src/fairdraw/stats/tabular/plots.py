"""The three answers, drawn."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path, refuse_overwrite
from fairdraw.files.pictures import new_figure
from fairdraw.stats.tabular.answers import Answer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_MOST_PANELS = 40


def check_plot(path: Path, force: bool) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise UserError(f"Cannot draw to {path}. Name a .png, .svg or .pdf file.")
    refuse_overwrite(path, force)


def draw_answers(answers: Sequence[Answer], titled: bool = True) -> "Figure":
    """A panel for each answer, as their scales differ."""
    if len(answers) > _MOST_PANELS:
        log.warning("The plot shows the first %d of %d answers.", _MOST_PANELS, len(answers))
        answers = answers[:_MOST_PANELS]
    figure = new_figure(7, 0.4 + 1.4 * len(answers))
    for axes, each in zip(figure.subplots(len(answers), squeeze=False).flat, answers, strict=True):
        lines = (
            ("corrected", each.corrected, "tab:blue"),
            ("predictions only", each.predictions_only, "tab:orange"),
            ("labels only", each.labels_only, "tab:gray"),
        )
        for place, (_, result, colour) in enumerate(lines):
            if result:
                axes.plot(result.estimate, place, "o", color=colour)
                for end, arrow in ((result.lower, "<"), (result.upper, ">")):
                    if math.isinf(end):
                        axes.plot(result.estimate, place, arrow, color=colour, markersize=14)
                    else:
                        axes.plot([result.estimate, end], [place] * 2, color=colour, linewidth=2.5)
        if each.null is not None:
            axes.axvline(each.null, color="black", linestyle=":", linewidth=1)
        axes.set_yticks(range(3), [name for name, *_ in lines])
        axes.set_ylim(-0.6, 2.6)
        title = f"{each.title} ({100 * each.corrected.level:g}% intervals)"
        axes.set_title(title * titled, fontsize=10, loc="left", parse_math=False)
    return figure


def save_plot(path: Path, answers: Sequence[Answer]) -> None:
    with atomic_path(path) as staged:
        draw_answers(answers).savefig(staged, dpi=130)
