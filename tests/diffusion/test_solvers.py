import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from fairdraw.diffusion.denoiser import NetworkDenoiser, Prediction, TwoPeaks, clipped, guided
from fairdraw.diffusion.fitting import Solutions, fit_solver, search_levels
from fairdraw.diffusion.randomness import Draws
from fairdraw.diffusion.schedule import Schedule
from fairdraw.diffusion.solvers import AlongScore, FirstOrder, Multistep, solve

LINEAR = Schedule.linear()
SCHEDULES = [LINEAR, Schedule.linear(200), Schedule.cosine(), Schedule.logistic(1000, 0.5, 0.75)]
COUNT = 20_000


def two_peaks_cdf(x, sigma=0):
    spread = math.hypot(0.5, sigma)
    return (stats.norm.cdf(x, -2, spread) + stats.norm.cdf(x, 2, spread)) / 2


def follows_two_peaks(values):
    # The fourth moment is 16 + 6·4·0.25 + 3·0.25² = 22.1875.
    mean_se, variance_se = math.sqrt(4.25 / COUNT), math.sqrt((22.1875 - 4.25**2) / COUNT)
    return (
        abs(values.mean()) < 4 * mean_se
        and abs(values.var() - 4.25) < 4 * variance_se
        and stats.kstest(values, two_peaks_cdf).pvalue > 0.001
    )


def run(solver, denoiser=None, noise=None, keep_noise=True):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(COUNT, 1, generator=generator) if noise is None else noise

    def draw():
        return torch.randn(noise.shape, generator=generator) * keep_noise

    for step in solve(denoiser or TwoPeaks(), solver, noise, draw=draw):
        result = step.result
    return result.flatten().numpy()


def calibrated(steps):
    noise = Draws(1, range(4000)).normal([1])
    fine = Solutions.trace(TwoPeaks(), Multistep.fine(LINEAR, 100), noise, None)
    return fit_solver(TwoPeaks(), fine, search_levels(TwoPeaks(), fine, LINEAR, steps, 13))[0]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: FirstOrder(LINEAR.trailing(1000), 1), id="ddpm small"),
        pytest.param(lambda: FirstOrder(LINEAR.trailing(1000), 1, "large"), id="ddpm large"),
        pytest.param(lambda: AlongScore(Multistep.fine(LINEAR, 1000).sigmas, True), id="sde"),
        pytest.param(lambda: AlongScore(Multistep.fine(LINEAR, 1000).sigmas, False), id="ode"),
        pytest.param(lambda: FirstOrder(LINEAR.trailing(1000)), id="ddim"),
        pytest.param(lambda: FirstOrder(LINEAR.trailing(1000), 0.5), id="ddim eta"),
        pytest.param(lambda: Multistep.spaced(LINEAR, 32, 1), id="multistep"),
        pytest.param(lambda: Multistep.spaced(Schedule.cosine(), 32, 1), id="multistep cosine"),
        pytest.param(lambda: calibrated(10), id="calibrated"),
    ],
)
def test_every_sampler_gives_the_exact_law(make):
    assert follows_two_peaks(run(make()))


def test_the_check_of_the_law_fails_for_wrong_samplers():
    assert not follows_two_peaks(run(FirstOrder(LINEAR.trailing(1000), 1), keep_noise=False))
    assert not follows_two_peaks(run(FirstOrder(LINEAR.trailing(10))))
    too_sure = lambda noisy, sigma, _: TwoPeaks()(noisy, 0.9 * sigma)  # noqa: E731
    assert not follows_two_peaks(run(Multistep.spaced(LINEAR, 32, 1), too_sure))


@pytest.mark.parametrize(("order", "rate"), [(1, 2), (2, 3), (3, 3)])
def test_the_corrector_raises_the_rate_of_convergence_up_to_the_first_steps(order, rate):
    # In one dimension the exact flow keeps every quantile.
    noise = torch.linspace(-2, 2, 20, dtype=torch.float64)[:, None]
    shares = two_peaks_cdf(noise.flatten().numpy() * math.hypot(1, 10), 10)
    exact = [optimize.brentq(lambda x, u=u: two_peaks_cdf(x, 0.01) - u, -9, 9) for u in shares]

    def error(steps):
        *_, last = solve(TwoPeaks(), Multistep(np.geomspace(10, 0.01, steps), order), noise)
        return np.abs(last.state.flatten().numpy() - exact).max()

    assert math.log2(error(400) / error(800)) > rate - 0.3


@given(st.sampled_from(SCHEDULES), st.integers(1, 200) | st.sampled_from([999, 1000]))
def test_any_step_count_starts_at_the_last_level_and_stays_finite(schedule, steps):
    steps = min(steps, len(schedule))
    for solver in (
        FirstOrder(schedule.trailing(steps), 1),
        Multistep.spaced(schedule, steps, 3072),
    ):
        assert len(solver.sigmas) == steps
        assert solver.sigmas[0] == pytest.approx(schedule.sigmas[-1])
        assert (np.diff(solver.sigmas) < 0).all()
        assert np.abs(run(solver, noise=torch.linspace(-3, 3, 9)[:, None])).max() < 8


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_end_in_noise(schedule):
    assert schedule.sigmas[-1] > 100


def test_the_forward_chain_matches_its_closed_form():
    generator = torch.Generator().manual_seed(0)
    draw = lambda: torch.randn(COUNT, generator=generator)  # noqa: E731
    clean = 2 * draw().sign() + 0.5 * draw()
    chained, betas = clean, np.linspace(1e-4, 0.02, 1000)[:300]
    for beta in betas:
        chained = math.sqrt(1 - beta) * chained + math.sqrt(beta) * draw()
    signal = np.prod(1 - betas)

    def fits(values):
        sigma = math.sqrt(1 / signal - 1)
        return stats.kstest(values / math.sqrt(signal), two_peaks_cdf, (sigma,)).pvalue > 0.001

    assert fits(chained)
    assert fits(LINEAR.add_noise(clean, draw(), torch.full([COUNT], 299)))
    assert not fits(LINEAR.add_noise(clean, draw(), torch.full([COUNT], 199)))


@given(st.sampled_from(["epsilon", "v_prediction", "sample"]), st.floats(0.02, 100))
def test_every_target_gives_back_the_clean_data_and_the_noise(target, sigma):
    clean, noise = torch.tensor([[[0.3]], [[-1.2]]], dtype=torch.float64)
    velocity = (noise - sigma * clean) / math.hypot(1, sigma)
    output = {"epsilon": noise, "v_prediction": velocity, "sample": clean}[target]
    seen = NetworkDenoiser(lambda *_: output, LINEAR, target)(clean + sigma * noise, sigma, None)
    torch.testing.assert_close(seen, Prediction(clean, noise))


def test_clipping_recomputes_the_noise():
    noisy = torch.tensor([-3.0, 0.1, 3.0])
    seen = clipped(TwoPeaks())(noisy, 0.5, None)
    assert seen.clean.abs().max() == 1
    torch.testing.assert_close(seen.clean + 0.5 * seen.noise, noisy)


def test_guidance_extrapolates_away_from_the_classless_estimate():
    def by_class(noisy, sigma, classes):
        return Prediction.from_clean(torch.tensor([1.0, 5.0, 2.0])[classes], noisy, sigma)

    seen = guided(by_class, 3, no_class=2)(torch.zeros(2), 1.0, torch.tensor([0, 1]))
    assert seen.clean.tolist() == [-1, 11]


@given(
    st.lists(st.integers(0, 700), min_size=2, max_size=5), st.sampled_from([[1], [5], [3, 20, 20]])
)
def test_draws_do_not_depend_on_how_samples_are_split(cuts, shape):
    cuts = sorted({0, 701, *cuts})
    parts = [Draws(3, range(*ends)).normal(shape, 2) for ends in itertools.pairwise(cuts)]
    assert torch.equal(torch.cat(parts), Draws(3, range(701)).normal(shape, 2))


def test_classes_come_in_their_shares():
    counts = np.bincount(Draws(0, range(COUNT)).classes([1, 3, 6]))
    assert stats.chisquare(counts, COUNT * np.array([0.1, 0.3, 0.6])).pvalue > 0.001
