"""Noising, regression and reverse generation, on ½N(−2, 0.25) + ½N(2, 0.25)."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.stats import norm

from fairdraw.diffusion.denoiser import TwoPeaks
from fairdraw.diffusion.schedule import Schedule
from fairdraw.diffusion.solvers import FirstOrder, solve
from fairdraw.errors import require_all_between, require_between
from fairdraw.labs.report import Check, Report

TITLE = "Diffusion lab: noising, regression and reverse generation"
LAW = TwoPeaks()
VARIANCE = LAW.peak**2 + LAW.variance
GRID = np.linspace(-6, 6, 1201)
FIRST_BETA, VALIDATION = 1e-4, 4000


@dataclass(frozen=True)
class Parameters:
    """`signals` are the values of ᾱ at which splines are fitted, `repeats` times each."""

    signals: Sequence[float] = (0.1, 0.3, 0.8)
    sizes: Sequence[int] = (250, 1000, 4000)
    freedom: Sequence[int] = (2, 4, 8, 12, 24)
    repeats: int = 20
    samples: int = 10_000
    batches: int = 20
    steps: int = 1000
    last_beta: float = 0.02

    def __post_init__(self) -> None:
        require_all_between("--signals", self.signals, 0.001, 0.999)
        require_all_between("--freedom", self.freedom, 1, 100)
        require_all_between("--sizes", self.sizes, 2 * max(self.freedom) + 2, 1_000_000)
        require_between("--repeats", self.repeats, 2, 10_000)
        require_between("--batches", self.batches, 2, 1000)
        require_between("--samples", self.samples, 10 * self.batches, 10_000_000)
        require_between("--steps", self.steps, 20, 5000)
        require_between("--last-beta", self.last_beta, 0.001, 0.1)


def draw_clean(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.normal(rng.choice([-LAW.peak, LAW.peak], count), LAW.variance**0.5)


def two_peaks(x: np.ndarray, centre: float, variance: float) -> np.ndarray:
    return (norm.pdf(x, centre, variance**0.5) + norm.pdf(x, -centre, variance**0.5)) / 2


def density(x: np.ndarray, signal: float) -> np.ndarray:
    return two_peaks(x, LAW.peak * signal**0.5, 1 - signal * (1 - LAW.variance))


def best_noise(x: np.ndarray, signal: float) -> np.ndarray:
    return LAW(torch.from_numpy(x / signal**0.5), (1 / signal - 1) ** 0.5).noise.numpy()


def linear(steps: int, first: float, last: float) -> Schedule:
    return Schedule.from_betas(np.linspace(first, last, steps).clip(max=0.999))


def introduce(report: Report) -> None:
    report.section(
        "The data and its noise",
        """The data come from two equally likely peaks at ±2, each of variance 0.25. Noising keeps a
        share ᾱ of the variance as signal: x = √ᾱ x₀ + √(1 − ᾱ) ε. The law of x is again two normal
        peaks, so the best prediction of ε has a closed form, and no network is needed.""",
    )
    caption = """Left: the peaks merge into a standard normal law. Right: the law of the clean value
    when x = 0 is seen at ᾱ = 0.1. Its mean, the best prediction, lies where there are no data,
    which is why generation takes many small steps and not one."""
    with report.figure(caption, 2) as (left, right):
        for signal in (1, 0.8, 0.3, 0.1):
            left.plot(GRID, density(GRID, signal), label=f"ᾱ = {signal}")
        left.plot(GRID, norm.pdf(GRID), "k--", linewidth=1, label="N(0, 1)")
        left.set(xlabel="x", ylabel="density", xlim=(-4.5, 6))
        shrink = 0.9 / (1 - 0.1 * (1 - LAW.variance))
        right.plot(GRID, two_peaks(GRID, LAW.peak * shrink, LAW.variance * shrink))
        right.axvline(0, color="tab:red", linestyle=":", label="mean")
        right.set(xlabel="x₀, given x = 0", xlim=(-4.5, 4.5))


def spline_terms(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Natural cubic splines, which go on in straight lines past the last knots."""
    basis, inside = (
        CubicSpline(knots, np.eye(len(knots)), bc_type="natural"),
        x.clip(*knots[[0, -1]]),
    )
    return basis(inside) + (x - inside)[:, None] * basis(inside, 1)


def spline_errors(
    rng: np.random.Generator, signal: float, size: int, freedom: Sequence[int]
) -> list[float]:
    """Validation errors: of the best predictor, and of a spline of each number of terms."""
    noise = rng.standard_normal(size + VALIDATION)
    x = signal**0.5 * draw_clean(rng, len(noise)) + (1 - signal) ** 0.5 * noise
    predictions = [best_noise(x[size:], signal)]
    for count in freedom:
        terms = spline_terms(x, np.quantile(x[:size], np.linspace(0, 1, count + 1)))
        predictions.append(terms[size:] @ np.linalg.lstsq(terms[:size], noise[:size])[0])
    return [float(np.mean((each - noise[size:]) ** 2)) for each in predictions]


def regress(report: Report, chosen: Parameters, rng: np.random.Generator) -> None:
    report.section(
        "1. Predicting the noise is a regression",
        f"""A natural cubic spline of x is fitted to ε by least squares, and checked on
        {VALIDATION:,} new pairs. Even the best predictor errs, since x does not reveal ε. The
        excess is what a spline adds to that error, on the same pairs.""",
    )
    floors, rows = [], []
    caption = """Too few degrees of freedom cannot bend enough, whatever the sample size. Too many
    fit the sample's noise, at a cost near the least error times their number over the size. So
    the best number grows with the size, and with ᾱ, which sharpens the curve."""
    with report.figure(caption, len(chosen.signals)) as panels:
        for axes, signal in zip(panels, chosen.signals, strict=True):
            floor = 1 - np.trapezoid(best_noise(GRID, signal) ** 2 * density(GRID, signal), GRID)
            best = []
            for size in chosen.sizes:
                errors = np.array(
                    [
                        spline_errors(rng, signal, size, chosen.freedom)
                        for _ in range(chosen.repeats)
                    ]
                )
                excess = [Check.mean(None, each - errors[:, 0]) for each in errors.T[1:]]
                _, means, ses = zip(*excess, strict=True)
                axes.errorbar(chosen.freedom, np.abs(means), ses, marker=".", label=f"n = {size:,}")
                least = int(np.argmin(means))
                rows.append(
                    {"ᾱ": signal, "size": size, "best degrees of freedom": chosen.freedom[least]}
                    | {
                        "validation error": Check.mean(None, errors[:, 1 + least]),
                        "excess": excess[least],
                    }
                )
                best += list(errors[:, 0])
            axes.set(title=f"ᾱ = {signal}", xlabel="degrees of freedom", yscale="log")
            floors.append({"ᾱ": signal, "error of the best predictor": Check.mean(floor, best)})
        panels[0].set_ylabel("excess error")
    report.table("least error", floors)
    report.table("splines", rows)


def go_forward(report: Report, chosen: Parameters, schedule: Schedule, seed: int) -> None:
    report.section(
        "2. Step by step, or at once",
        f"""β rises in a line from {FIRST_BETA} to {chosen.last_beta} over {chosen.steps:,} steps.
        Adding noise step by step and jumping straight to a time must give the same law at that
        time. From x₀ = 2 its mean is 2√ᾱ and its variance 1 − ᾱ.""",
    )
    generator, rows, paths = torch.Generator().manual_seed(seed), [], []
    clean = torch.full([chosen.samples], LAW.peak, dtype=torch.float64)
    for time, state in enumerate(schedule.walk(clean, generator)):
        paths.append(state[:6].tolist())
        if time + 1 in {chosen.steps // part for part in (20, 5, 2, 1)}:
            noise = torch.randn(chosen.samples, generator=generator, dtype=torch.float64)
            jumped = schedule.add_noise(clean, noise, torch.full([chosen.samples], time))
            signal = 1 / (1 + schedule.sigmas[time] ** 2)
            for way, values in (("step by step", state), ("at once", jumped)):
                mean, variance = (
                    Check.mean(LAW.peak * signal**0.5, values.numpy()),
                    Check.variance(1 - signal, values.numpy()),
                )
                rows.append(
                    {"step": time + 1, "ᾱ": signal, "way": way, "mean": mean, "variance": variance}
                )
    report.table("forward", rows)
    with report.figure("Six paths, step by step. Separate jumps would not form a path.") as (axes,):
        axes.plot(paths, linewidth=0.7)
        axes.set(xlabel="step", ylabel="x")


def generate(
    schedule: Schedule,
    start: np.ndarray,
    rng: np.random.Generator,
    eta: float = 1,
    noise: float = 1,
) -> np.ndarray:
    def draw() -> torch.Tensor:
        return torch.from_numpy(noise * rng.standard_normal(len(start)))

    solver = FirstOrder(schedule.sigmas[::-1], eta)
    return deque(solve(LAW, solver, torch.from_numpy(start), None, draw), 1)[0].result.numpy()


def describe(values: np.ndarray) -> dict[str, Check]:
    return {
        "mean": Check.mean(0, values),
        "variance": Check.variance(VARIANCE, values),
        "share above 0": Check.share(0.5, values > 0),
        "variance within a peak": Check.variance(LAW.variance, np.abs(values)),
    }


def go_back(
    report: Report, chosen: Parameters, schedule: Schedule, rng: np.random.Generator
) -> None:
    report.section(
        "3. Reverse generation",
        """Each reverse step removes the predicted noise and adds a little new noise. Theory here is
        the data's own law. With finitely many normal steps, the sampler only comes near it.""",
    )
    start = rng.standard_normal(chosen.samples)
    ways = {
        "DDPM": generate(schedule, start, rng),
        "DDPM without its noise term": generate(schedule, start, rng, noise=0),
        "DDIM": generate(schedule, start, rng, eta=0),
    }
    report.table("reverse", [{"sampler": name, **describe(x)} for name, x in ways.items()])
    caption = """Without its noise term, DDPM's step still shrinks the state as if noise were to
    follow, and the samples crowd onto two points. DDIM adds no noise either, but its step is made
    for that, and keeps the spread."""
    with report.figure(caption, 3) as panels:
        for axes, (name, values) in zip(panels, ways.items(), strict=True):
            axes.hist(values, np.linspace(-4, 4, 81), density=True, alpha=0.6)
            axes.plot(GRID, density(GRID, 1), "k", linewidth=1)
            axes.set(title=name, xlim=(-4, 4))
    size = chosen.samples // chosen.batches
    batches = ways["DDPM"][: size * chosen.batches].reshape(-1, size)
    fourth = LAW.peak**4 + 6 * LAW.peak**2 * LAW.variance + 3 * LAW.variance**2
    report.say(
        f"DDPM's samples in {chosen.batches} batches of {size:,}, and how much a figure varies "
        "between them:"
    )
    figures = {
        "mean": (VARIANCE, batches.mean(1)),
        "variance": (fourth - VARIANCE**2 * (size - 3) / (size - 1), batches.var(1, ddof=1)),
        "share above 0": (0.25, (batches > 0).mean(1)),
    }
    report.table(
        "batches",
        [
            {
                "figure": name,
                "least": x.min(),
                "greatest": x.max(),
                "standard deviation": Check.spread((each / size) ** 0.5, x),
            }
            for name, (each, x) in figures.items()
        ],
    )


def vary(report: Report, chosen: Parameters, rng: np.random.Generator) -> None:
    report.section(
        "4. Two approximations, apart",
        """The sampler starts from N(0, 1), which is right only if no signal is left at the end. And
        it takes each reverse step to be normal, which is right only if the step is small. Cutting
        the number of steps at the same β spoils the first; raising β to make up for that spoils the
        second. To tell them apart, each schedule is also run from the true law of its last step:
        what error is left then comes from the size of the steps.""",
    )
    steps, last, rows = chosen.steps, chosen.last_beta, []
    few, fewer = max(2, steps // 10), max(2, steps // 40)
    for count, first_beta, last_beta in (
        (steps, FIRST_BETA, last),
        (steps, FIRST_BETA / 10, last / 10),
        (few, FIRST_BETA, last),
        (few, FIRST_BETA * steps / few, last * steps / few),
        (fewer, FIRST_BETA * steps / fewer, last * steps / fewer),
    ):
        schedule = linear(count, first_beta, last_beta)
        signal, noise = 1 / (1 + schedule.sigmas[-1] ** 2), rng.standard_normal(chosen.samples)
        true = signal**0.5 * draw_clean(rng, chosen.samples) + (1 - signal) ** 0.5 * noise
        for name, start in (("N(0, 1)", noise), ("true law", true)):
            found = describe(generate(schedule, start, rng))
            case = {
                "steps": count,
                "β": f"{first_beta:.2g} to {min(last_beta, 0.999):.2g}",
                "last ᾱ": signal,
            }
            rows.append(case | {"start": name} | {x: found[x] for x in found if "variance" in x})
    report.table("schedules", rows)


def run(report: Report, chosen: Parameters, seed: int) -> None:
    rng, schedule = np.random.default_rng(seed), linear(chosen.steps, FIRST_BETA, chosen.last_beta)
    introduce(report)
    regress(report, chosen, rng)
    go_forward(report, chosen, schedule, seed)
    go_back(report, chosen, schedule, rng)
    vary(report, chosen, rng)
