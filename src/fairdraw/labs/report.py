"""A lab's report, in which theory and simulation never share a cell."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fairdraw.files import pages
from fairdraw.files.pictures import new_figure

_STYLE = """
.wide { overflow-x: auto } table { font-size: 14px; margin: 1em 0 } td { white-space: nowrap }
.theory { color: #1d4ed8; border-left: 1px solid #ddd } th[colspan] { text-align: center }
figcaption { color: #555; font-size: 14px } details pre { font-size: 12px }
"""
_LEGEND = """Blue columns are theory, worked out without drawing anything. Beside each stands what
the simulation gave, ± its Monte Carlo standard error. Where a method is exact, the two should
mostly lie within two errors of each other."""


class Check(NamedTuple):
    """`theory` is None where none is known."""

    theory: float | None
    estimate: float
    se: float

    @classmethod
    def mean(cls, theory: float | None, values: ArrayLike) -> "Check":
        """Of independent values."""
        values = np.asarray(values, float)
        return cls(theory, float(values.mean()), float(values.std(ddof=1) / len(values) ** 0.5))

    @classmethod
    def share(cls, theory: float | None, flags: ArrayLike) -> "Check":
        """Two more of each outcome in the error keep it above 0 when all flags agree."""
        flags = np.asarray(flags, bool)
        eased = (flags.sum() + 2) / (len(flags) + 4)
        return cls(theory, float(flags.mean()), float(np.sqrt(eased * (1 - eased) / len(flags))))

    @classmethod
    def variance(cls, theory: float | None, values: ArrayLike) -> "Check":
        values = np.asarray(values, float)
        return cls.mean(theory, (values - values.mean()) ** 2 * len(values) / (len(values) - 1))

    @classmethod
    def spread(cls, theory: float, values: ArrayLike) -> "Check":
        """The standard deviation of about normal values."""
        found = float(np.asarray(values, float).std(ddof=1))
        return cls(theory, found, found / (2 * (np.size(values) - 1)) ** 0.5)


@dataclass(frozen=True)
class Finding:
    """A quantity of a report's table, in the row that `case` describes."""

    table: str
    case: dict[str, Any]
    quantity: str
    theory: float | None
    estimate: float
    se: float


def _number(value: float | None, se: float = 0) -> str:
    if value is None or not se > 0:
        return "–" if value is None else f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    digits = int(np.clip(1 - np.floor(np.log10(se)), 0, 6))
    return f"{round(value, digits) + 0:.{digits}f}"


def _cell(value: Any) -> str:
    if not isinstance(value, Check):
        return (
            f"<td>{escape(value)}"
            if isinstance(value, str)
            else f"<td class=number>{_number(value)}"
        )
    theory, estimate, se = (_number(each, value.se) for each in value)
    return f'<td class="number theory">{theory}<td class=number>{estimate} ± {se}'


class Report:
    def __init__(self) -> None:
        self._parts: list[str] = []
        self.findings: list[Finding] = []

    def section(self, heading: str, text: str) -> None:
        self._parts.append(f"<h2>{escape(heading)}</h2>\n")
        self.say(text)

    def say(self, text: str) -> None:
        self._parts += (f"<p>{escape(each)}</p>\n" for each in text.split("\n\n"))

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Cells are text, numbers, or a `Check` of a simulation."""
        checked = [key for key, value in rows[0].items() if isinstance(value, Check)]
        spans = (("colspan=2" if x in checked else "rowspan=2", escape(x)) for x in rows[0])
        heads = "".join(f"<th {span}>{text}" for span, text in spans)
        below = '<th class="number theory">theory<th class=number>simulated' * len(checked)
        body = "".join(f"<tr>{''.join(map(_cell, row.values()))}\n" for row in rows)
        self._parts.append(f"<div class=wide><table><tr>{heads}<tr>{below}\n{body}</table></div>\n")
        for row in rows:
            case = {key: value for key, value in row.items() if key not in checked}
            self.findings += (Finding(name, case, key, *row[key]) for key in checked)

    @contextmanager
    def figure(self, caption: str, panels: int = 1, height: float = 2.8) -> Iterator[Any]:
        """Gives a row of Matplotlib axes to draw on."""
        figure = new_figure(min(9.6, 3.6 + 2.8 * panels), height)
        row = figure.subplots(1, panels, squeeze=False)[0]
        yield row
        for axes in row:
            axes.spines[["top", "right"]].set_visible(False)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=8, frameon=False)
        picture = pages.picture_of(figure, caption)
        self._parts.append(
            f"<figure>{picture}<figcaption>{escape(caption)}</figcaption></figure>\n"
        )

    def write(
        self, path: Path, title: str, name: str, parameters: Mapping[str, Any], code: str
    ) -> None:
        options = " ".join(
            f"--{key.replace('_', '-')} {','.join(map(str, np.atleast_1d(value)))}"
            for key, value in parameters.items()
            if np.size(value)
        )
        command = escape(f"fairdraw lab {name} {options} --out {name}.html")
        parts = [
            f"<p>{_LEGEND} Its seed and parameters, for fairdraw {version('fairdraw')}:</p>",
            f"<pre>{command}</pre>\n",
            *self._parts,
            f"<details><summary>The code</summary><pre>{escape(code)}</pre></details>\n",
        ]
        pages.write_page(path, title, parts, _STYLE)
