"""Speculative sampling keeps the target's law, and a plausible shortcut does not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairdraw.errors import UserError, require_all_between, require_between
from fairdraw.labs.report import Check, Report
from fairdraw.language import acceptance, residual, verify

TITLE = "Speculative lab: does the draft change the law?"


@dataclass(frozen=True)
class Parameters:
    """`target` and a further `draft` are weights. A draft's token costs `cost` target passes."""

    target: Sequence[float] = (0.4, 0.25, 0.2, 0.1, 0.05)
    draft: Sequence[float] = ()
    draws: int = 20_000
    block: int = 4
    cost: float = 0.1

    def __post_init__(self) -> None:
        require_all_between("--target", self.target, 1e-6, 1e6)
        require_between("The number of weights in --target", len(self.target), 2, 20)
        if len(self.draft):
            require_all_between("--draft", self.draft, 0, 1e6)
            if len(self.draft) != len(self.target) or not any(self.draft):
                raise UserError("--draft needs a weight for each of the target's, not all 0.")
        require_between("--draws", self.draws, 100, 1_000_000)
        require_between("--block", self.block, 1, 32)
        require_between("--cost", self.cost, 0, 1)


def make_drafts(p: np.ndarray, own: Sequence[float]) -> dict[str, np.ndarray]:
    weights = {
        "near": p**0.7,
        "far": 1 / p,
        "with a zero": np.where(np.arange(len(p)) == p.argmax(), 0, p),
    } | ({"yours": np.array(own, float)} if len(own) else {})
    return {name: each / each.sum() for name, each in weights.items()}


def speculate(
    p: np.ndarray, q: np.ndarray, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and whether each is the draft's own."""
    drafts = rng.choice(len(q), draws, p=q)
    kept, others = np.array([verify([x], [p, p], [q], rng, "token") for x in drafts.tolist()]).T
    return np.where(kept, drafts, others), kept > 0


def show_masses(report: Report, p: np.ndarray, drafts: dict[str, np.ndarray]) -> None:
    report.section(
        "1. A target and its drafts",
        """A token is drawn from the draft's law q, and kept with chance min(1, p/q). That delivers
        min(p, q) of each token's probability. After a rejection, a token is drawn in proportion to
        what is still owed, max(p − q, 0). The two parts add up to p for any draft, even one that
        never proposes some token.""",
    )
    names = [chr(ord("A") + token) for token in range(len(p))]
    with report.figure(
        "The two parts of the target's probability, and the draft in outline.", len(drafts)
    ) as panels:
        for axes, (name, q) in zip(panels, drafts.items(), strict=True):
            shown, owed = axes is panels[0], (1 - acceptance(p, q)) * residual(p, q)
            axes.bar(names, np.minimum(p, q), label="kept drafts" * shown)
            axes.bar(names, owed, bottom=np.minimum(p, q), label="replacements" * shown)
            axes.bar(names, q, fill=False, linestyle="--", label="draft q" * shown)
            axes.set(title=name, ylim=(0, 1.05 * np.max([p, *drafts.values()])))


def weigh_speed(
    report: Report,
    chosen: Parameters,
    p: np.ndarray,
    drafts: dict[str, np.ndarray],
    rng: np.random.Generator,
) -> None:
    report.section(
        "4. What this shows, and what it does not",
        f"""These draws check the rule for one token: its law and its rate of acceptance. They say
        nothing of speed. That needs the draft model's time, a target pass that scores several
        tokens for about the cost of one, caches that can take tokens back, the work of forming and
        comparing whole laws, and acceptance on real text, where it changes with every context. Nor
        do they check a real system's rounding, truncation or tokenizers.

        The table counts tokens for each target pass when {chosen.block} are drafted at a time, with
        the same p and q everywhere. The gain is a calculation and no measurement: it supposes that
        a draft token costs {chosen.cost} passes and all else is free. The block rule, fairdraw's
        default, weighs the drafts together; it is exact too, and keeps no fewer.""",
    )
    rows, size = [], chosen.block
    for name, q in drafts.items():
        expected = float(np.sum(acceptance(p, q) ** np.arange(size + 1)))
        row = {"draft": name, "supposed gain": expected / (1 + size * chosen.cost)}
        for rule, theory in (("token", expected), ("block", None)):
            blocks = rng.choice(len(q), (chosen.draws // 10, size), p=q).tolist()
            made = [1 + verify(x, [p] * (size + 1), [q] * size, rng, rule).kept for x in blocks]
            row[f"tokens a pass, {rule} rule"] = Check.mean(theory, made)
        rows.append(row)
    report.table("blocks", rows)


def run(report: Report, chosen: Parameters, seed: int) -> None:
    rng, p = np.random.default_rng(seed), np.divide(chosen.target, sum(chosen.target))
    drafts = make_drafts(p, chosen.draft)
    show_masses(report, p, drafts)
    right, rates, wrong, biases = [], [], [], {}
    for name, q in drafts.items():
        tokens, kept = speculate(p, q, chosen.draws, rng)
        distance = np.abs(p - q).sum() / 2
        rates.append(
            {"draft": name, "total variation": distance, "kept": Check.share(1 - distance, kept)}
        )
        shortcut = np.where(kept, tokens, rng.choice(len(p), chosen.draws, p=p))
        biased = np.minimum(p, q) + distance * p
        biases[name] = (
            [
                [Check.share(None, x == token) for token in range(len(p))]
                for x in (tokens, shortcut)
            ],
            biased,
        )
        for token in range(len(p)):
            case = {"draft": name, "token": chr(ord("A") + token)}
            right.append(
                case | {"q": q[token], "frequency": Check.share(p[token], tokens == token)}
            )
            found = Check.share(biased[token], shortcut == token)
            bias = Check(biased[token] - p[token], found.estimate - p[token], found.se)
            wrong.append(case | {"p": p[token], "frequency": found, "bias": bias})
    report.section(
        "2. The output follows the target",
        f"{chosen.draws:,} independent draws for each draft. Theory is p.",
    )
    report.table("frequencies", right)
    report.section(
        "3. Acceptance, and a wrong rule",
        """A draft is kept with chance Σ min(p, q), which is 1 less the total variation distance. A
        poor draft costs time and nothing else.""",
    )
    report.table("acceptance", rates)
    report.say(
        """It is tempting to draw from p itself after a rejection. But the kept drafts have paid
        some tokens in full, and those are now paid twice: the law becomes min(p, q) + P(rejection)
        · p."""
    )
    with report.figure(
        "Frequency less p, with two errors either way. Dashes are the wrong rule's theory.",
        len(drafts),
    ) as panels:
        places = np.arange(len(p))
        for axes, (name, (both, biased)) in zip(panels, biases.items(), strict=True):
            for checks, shift, rule in zip(
                both, (-0.15, 0.15), ("right rule", "wrong rule"), strict=True
            ):
                _, shares, se = map(np.array, zip(*checks, strict=True))
                axes.errorbar(
                    places + shift, shares - p, 2 * se, fmt=".", label=rule * (axes is panels[0])
                )
            axes.plot(places + 0.15, biased - p, "k_", markersize=14)
            axes.axhline(0, color="grey", linewidth=0.7)
            axes.set(title=name, xticks=places, xticklabels=[chr(ord("A") + x) for x in places])
    report.table("wrong rule", wrong)
    weigh_speed(report, chosen, p, drafts, rng)
