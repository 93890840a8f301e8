"""A one-layer watermark on a few words: its signal, its test, and what breaks the test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from scipy.stats import binom

from fairdraw.errors import require_all_between, require_between
from fairdraw.labs.report import Check, Report
from fairdraw.watermark import binomial_cutoff, tournament

TITLE = "Watermark lab: the signal and its test"
WORDS = [
    "oak",
    "elm",
    "ash",
    "fir",
    "yew",
    "pine",
    "lime",
    "birch",
    "beech",
    "larch",
    "cedar",
    "maple",
]
HIGH, LOW = "tab:green", "lightgrey"


@dataclass(frozen=True)
class Parameters:
    """Each figure comes from `repeats` sequences. `tables` are numbers of tables to reuse."""

    words: int = 8
    lengths: Sequence[int] = (50, 100, 200)
    repeats: int = 5000
    level: float = 0.01
    tables: Sequence[int] = (1, 5, 20)

    def __post_init__(self) -> None:
        require_between("--words", self.words, 2, len(WORDS))
        require_all_between("--lengths", self.lengths, 1, 2000)
        require_between("--repeats", self.repeats, 20, 20_000_000 // max(self.lengths))
        require_between("--level", self.level, 1e-9, 0.5)
        require_all_between("--tables", self.tables, 1, 2000)


class Source:
    """Words of the law `p`. There are few score tables, so each one's marked law is kept."""

    def __init__(self, p: np.ndarray, rng: np.random.Generator) -> None:
        self.tables, self._rng = np.array(list(product((0, 1), repeat=len(p)))), rng
        marked = np.array([tournament(p, table[:, None]) for table in self.tables])
        self.laws = {"unmarked": np.broadcast_to(p, marked.shape), "marked": marked}

    def draw_tables(self, *shape: int) -> np.ndarray:
        return self._rng.integers(len(self.tables), size=shape)

    def draw_words(self, kind: str, tables: np.ndarray) -> np.ndarray:
        uniform = self._rng.random(tables.shape)
        return np.sum([uniform >= edge[tables] for edge in self.laws[kind].cumsum(1).T[:-1]], 0)

    def count_ones(self, kind: str, tables: np.ndarray) -> np.ndarray:
        """For each row of tables, write a sequence, and count its words that score 1."""
        return self.tables[tables, self.draw_words(kind, tables)].sum(1)


def mean_score(p: np.ndarray) -> float:
    return float(0.75 - p @ p / 4)


def draw_bracket(axes: Any, rng: np.random.Generator) -> None:
    scores = {"oak": (1, 0), "elm": (0, 1), "ash": (1, 1), "fir": (0, 0)}
    field = list(zip(scores, range(4), strict=True))
    for layer in range(3):
        for word, height in field:
            score = scores[word][layer] if layer < 2 else None
            box = {"boxstyle": "round", "facecolor": {1: "#a7e3a7", 0: LOW, None: "gold"}[score]}
            label = word if score is None else f"{word}: {score}"
            axes.text(layer, height, label, ha="center", va="center", bbox=box)
        pairs = list(zip(field[::2], field[1::2], strict=False))
        field = []
        for pair in pairs:
            winner = max(
                (word for word, _ in pair), key=lambda x: scores[x][layer] + rng.random() / 2
            )
            field.append((winner, middle := (pair[0][1] + pair[1][1]) / 2))  # type: ignore[arg-type]
            for _, height in pair:
                axes.plot(
                    [layer, layer + 0.5, layer + 0.5, layer + 1],
                    [height, height, middle, middle],
                    "grey",
                )
    axes.set(
        xticks=range(3),
        xticklabels=["layer 1", "layer 2", "output"],
        yticks=[],
        xlim=(-0.4, 2.4),
        ylim=(3.5, -0.5),
    )
    axes.spines[:].set_visible(False)


def introduce(report: Report, chosen: Parameters, source: Source, rng: np.random.Generator) -> None:
    report.section(
        "1. One tournament",
        f"""A secret table gives each word a score of 0 or 1. Two words are drawn from the model's
        law, and the higher score wins; a coin settles ties. Further layers let winners meet under
        new tables. This lab has one layer, {chosen.words} equally likely words, and a new table at
        every position. Given a table, the law leans to its 1s. Over all tables it does not lean at
        all.""",
    )
    caption = """Left: a bracket of two layers, with each word's score in that layer. Right: the
    marked law under one table, with the words that score 1 in green, and the model's law dashed."""
    with report.figure(caption, 2) as (left, right):
        draw_bracket(left, rng)
        shown = int("011010010110"[: chosen.words], 2)
        colours = np.where(source.tables[shown], HIGH, LOW)
        right.bar(WORDS[: chosen.words], source.laws["marked"][shown], color=colours)
        right.axhline(1 / chosen.words, color="k", linestyle="--", linewidth=1)
        right.set_ylabel("probability")
    words = source.draw_words("marked", tables := source.draw_tables(20 * chosen.repeats))
    ones, rows = source.tables[tables, words], []
    for index, word in enumerate(WORDS[: chosen.words]):
        frequency = Check.share(1 / chosen.words, words == index)
        scoring = Check.share(0.75 - 0.25 / chosen.words, ones[words == index])
        rows.append(
            {"word": word, "frequency in marked text": frequency, "share that scores 1": scoring}
        )
    report.table("words", rows)


def try_lengths(report: Report, chosen: Parameters, source: Source, chance: float) -> None:
    report.section(
        "2. False alarms and detections",
        f"""The detector counts the words that score 1. In unmarked text the count is binomial with
        chance ½, and in marked text with chance {chance:.4g}. The cut-off is the least count whose
        tail in unmarked text is at most {chosen.level}; as counts are whole, the tail falls short
        of that.""",
    )
    rows = []
    with report.figure(
        "Simulated counts, the binomial laws as lines, and the cut-off.", len(chosen.lengths)
    ) as panels:
        for axes, length in zip(panels, chosen.lengths, strict=True):
            cutoff, every = binomial_cutoff(length, chosen.level), np.arange(length + 1)
            row: dict[str, Any] = {"length": length, "cut-off": cutoff}
            for kind, p, name in (
                ("unmarked", 0.5, "false alarms"),
                ("marked", chance, "detections"),
            ):
                counts = source.count_ones(kind, source.draw_tables(chosen.repeats, length))
                row[name] = Check.share(binom.sf(cutoff - 1, length, p), counts >= cutoff)
                edges = np.arange(counts.min(), counts.max() + 2) - 0.5
                axes.hist(counts, edges, density=True, alpha=0.5, label=kind * (axes is panels[0]))
                axes.plot(every, binom.pmf(every, length, p), "k", linewidth=0.7)
            axes.axvline(cutoff - 0.5, color="tab:red", linestyle=":")
            axes.set(
                title=f"{length} words", xlabel="words that score 1", xlim=(0.2 * length, length)
            )
            rows.append(row)
    report.table("lengths", rows)


def concentrate(report: Report, chosen: Parameters, length: int, rng: np.random.Generator) -> None:
    report.section(
        "3. Less choice, less signal",
        f"""When both candidates are the same word, the scores decide nothing. So the mean score is
        ¾ − ¼ Σp², and falls to ½ as one word takes over. Detections are for {length} words.""",
    )
    rows, cutoff = [], binomial_cutoff(length, chosen.level)
    for pull in (0, 0.25, 0.5, 0.75, 0.9, 0.99):
        p = (1 - pull) / chosen.words + pull * np.eye(chosen.words)[0]
        source = Source(p, rng)
        counts = source.count_ones("marked", source.draw_tables(chosen.repeats, length))
        found = Check.share(binom.sf(cutoff - 1, length, mean_score(p)), counts >= cutoff)
        score = Check.mean(mean_score(p), counts / length)
        rows.append(
            {"top probability": p[0], "Σp²": p @ p, "mean score": score, "detections": found}
        )
    report.table("concentration", rows)


def reuse(report: Report, chosen: Parameters, source: Source, length: int) -> None:
    report.section(
        "4. Reused tables",
        f"""Now each unmarked sequence of {length} words takes a few tables in turn, as repeated
        contexts would make it. A table with many 1s lifts every position that uses it, so the count
        spreads more than a binomial, and the binomial cut-off raises false alarms. Theory is the
        exact law of a sum of mixed binomials. This is why fairdraw's detector scores each context
        once.""",
    )
    rows, cutoff, shares = [], binomial_cutoff(length, chosen.level), source.tables.mean(1)
    for count in sorted({min(each, length) for each in (*chosen.tables, length)}):
        turns = np.arange(length) % count
        parts = (
            binom.pmf(np.arange(n + 1)[:, None], n, shares).mean(1) for n in np.bincount(turns)
        )
        law = reduce(np.convolve, parts)
        counts = source.count_ones("unmarked", source.draw_tables(chosen.repeats, count)[:, turns])
        variance = Check.variance(law @ (np.arange(length + 1) - length / 2) ** 2, counts)
        alarms = Check.share(law[cutoff:].sum(), counts >= cutoff)
        rows.append({"tables": count, "variance of the count": variance, "false alarms": alarms})
    report.table("reuse", rows)


def pair(report: Report, chosen: Parameters, source: Source, length: int, chance: float) -> None:
    report.section(
        "5. Marked and unmarked text on the same tables",
        """Two sequences that share their tables are not independent: tables rich in 1s lift both.
        Each rate above stays right, because its unit of replication is a whole sequence with tables
        of its own. For the difference the unit is the pair, and its error must come from the paired
        differences; adding the two variances overstates it. With reused tables, positions are no
        units at all, and only whole sets of tables are.""",
    )
    shares = source.tables.mean(1)
    shared = length * np.cov(shares, 2 * shares - shares**2, bias=True)[0, 1]
    apart, rows = length * (0.25 + chance * (1 - chance)), []
    for name, covariance in (("shared", shared), ("separate", 0)):
        tables = source.draw_tables(chosen.repeats, length)
        plain = source.count_ones("unmarked", tables)
        marked = source.count_ones(
            "marked", tables if covariance else source.draw_tables(*tables.shape)
        )
        rows.append(
            {
                "tables": name,
                "covariance": Check.mean(
                    covariance, (plain - plain.mean()) * (marked - marked.mean())
                ),
                "mean difference": Check.mean(length * (chance - 0.5), marked - plain),
                "its variance": Check.variance(apart - 2 * covariance, marked - plain),
            }
        )
    report.table("pairs", rows)


def run(report: Report, chosen: Parameters, seed: int) -> None:
    rng, p = np.random.default_rng(seed), np.full(chosen.words, 1 / chosen.words)
    source, length = Source(p, rng), sorted(chosen.lengths)[len(chosen.lengths) // 2]
    introduce(report, chosen, source, rng)
    try_lengths(report, chosen, source, mean_score(p))
    concentrate(report, chosen, length, rng)
    reuse(report, chosen, source, length)
    pair(report, chosen, source, length, mean_score(p))
