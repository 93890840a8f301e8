"""The likelihoods where the density is known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fairdraw.diffusion import Model, bounds, evaluate
from fairdraw.diffusion.codecs import Pixels, Standardised
from fairdraw.diffusion.denoiser import Prediction, TwoPeaks, input_scale
from fairdraw.diffusion.evaluation import likelihood
from fairdraw.diffusion.schedule import Schedule
from fairdraw.files.datasets import Dataset
from fairdraw.nets.autoencoder import Autoencoder, AutoencoderConfig

rng = np.random.default_rng(0)


class Exact(nn.Module):
    """The clean estimate for two peaks, as a network."""

    def __init__(self, schedule, peak, variance):
        super().__init__()
        self.schedule, self.peak, self.variance = schedule, peak, variance
        self.anchor = nn.Parameter(torch.zeros(()))

    def forward(self, state, times, condition):
        sigma = self.schedule.levels(times, state)
        return TwoPeaks(self.peak, self.variance)(state / input_scale("sample", sigma), sigma).clean


def exact_model(codec, peak, variance, schedule=None):
    schedule = schedule or Schedule(np.geomspace(0.002, 100, 1000))
    return Model(Exact(schedule, peak, variance), schedule, "sample", codec)


def two_peaks(shape, peak, variance):
    return rng.choice([-peak, peak], shape) + variance**0.5 * rng.standard_normal(shape)


def law(function, values, peak, variance):
    return np.mean([function(values, x, variance**0.5) for x in (-peak, peak)], 0)


def test_both_likelihoods_of_vectors_are_the_density_in_their_own_units():
    values, scale = two_peaks((1000, 3), 2, 0.25), np.array([1, 10, 0.3])
    codec = Standardised([0, 5, 0], scale.tolist(), ["a", "b", "c"])
    data = Dataset(values * scale + [0, 5, 0])
    wanted = -np.log2(law(stats.norm.pdf, values, 2, 0.25) / scale).mean()
    found = evaluate(exact_model(codec, 2, 0.25), data, measures=["bound", "ode"]).measures
    bound, parts = found["bits_per_dim"], ("prior", "denoising", "decoder")
    assert abs(bound.estimate - wanted) < 4 * bound.se < 0.25
    assert sum(found[f"{x}_bits_per_dim"].estimate for x in parts) == pytest.approx(bound.estimate)
    # The Jacobian is diagonal, so the trace has no noise, and these are the same examples.
    assert found["ode_bits_per_dim"].estimate == pytest.approx(wanted, abs=0.02)
    wrong = evaluate(exact_model(codec, 1.5, 0.25), data, measures=["bound", "ode"]).measures
    assert all(wrong[x].lower > wanted for x in ("bits_per_dim", "ode_bits_per_dim"))


def test_both_likelihoods_of_images_are_the_code_length_of_their_levels():
    peak, variance = 0.4, 0.01
    levels = np.rint((two_peaks((300, 1, 4, 4), peak, variance).clip(-1, 1) + 1) * 127.5)
    low, high = (law(stats.norm.cdf, (levels + x) / 127.5 - 1, peak, variance) for x in (-0.5, 0.5))
    wanted, data = -np.log2(high - low).mean(), Dataset(levels.astype(np.uint8), (0, 255))
    schedule = Schedule(np.geomspace(0.02, 100, 1000))
    model = exact_model(Pixels([1, 4, 4]), peak, variance, schedule)
    found = evaluate(model, data, measures=["bound"]).measures["bits_per_dim"]
    assert abs(found.estimate - wanted) < 4 * found.se + 0.01 < 0.1
    model = exact_model(Pixels([1, 4, 4]), peak, variance)
    found = evaluate(model, data, measures=["ode"]).measures["ode_bits_per_dim"]
    assert found.estimate == pytest.approx(wanted, abs=0.02)


def test_the_ode_likelihood_of_correlated_normals():
    root = torch.tensor([[1.0, 0, 0], [0.9, 0.3, 0], [-0.5, 0.2, 0.1]]).double()
    covariance, generator = root @ root.T, torch.Generator().manual_seed(0)

    def denoiser(noisy, sigma, condition):
        gain = torch.linalg.solve(covariance + sigma**2 * torch.eye(3), covariance)
        return Prediction.from_clean(noisy @ gain, noisy, sigma)

    clean = torch.randn(4000, 3, generator=generator).double() @ root.T
    probes = 2.0 * torch.randint(2, clean.shape, generator=generator).double() - 1
    grid = np.linspace(math.log(0.001), math.log(80), 20).tolist()
    gaps = likelihood.ode_cost(denoiser, grid, clean, probes, None)
    gaps += stats.multivariate_normal(cov=covariance).logpdf(clean)
    assert abs(gaps.mean()) < 4 * stats.sem(gaps) < 0.2


@pytest.mark.parametrize("log_cdf", [torch.special.log_ndtr, nn.functional.logsigmoid])
@pytest.mark.parametrize(("mean", "scale"), [(0, 0.3), (-1.2, 0.004), (0.99, 0.05), (0.3, 5)])
def test_the_decoders_chances_add_up_to_one(log_cdf, mean, scale):
    levels = torch.arange(256) / 127.5 - 1
    mean, log_scale = (torch.tensor(float(x), requires_grad=True) for x in (mean, math.log(scale)))
    chances = bounds.binned_log_chance(levels, mean, log_scale, log_cdf)
    assert chances.exp().sum().item() == pytest.approx(1, abs=1e-4)
    assert all(x.isfinite() for x in torch.autograd.grad(chances.sum(), (mean, log_scale)))


@pytest.mark.parametrize(("variance", "spread"), [("small", 0), ("large", 1), ("learned", 0.3)])
def test_a_steps_cost_is_the_textbook_divergence(variance, spread):
    betas, time = torch.linspace(1e-4, 0.02, 1000).double(), 40
    signal, before, beta = (
        (1 - betas).cumprod(0)[time],
        (1 - betas).cumprod(0)[time - 1],
        betas[time],
    )
    clean, guess = torch.tensor([[0.3]]).double(), torch.tensor([[0.25]]).double()
    small, weight = beta * (1 - before) / (1 - signal), beta * before.sqrt() / (1 - signal)
    wanted = torch.distributions.kl_divergence(
        torch.distributions.Normal(weight * clean, small.sqrt()),
        torch.distributions.Normal(weight * guess, (beta**spread * small ** (1 - spread)).sqrt()),
    )
    seen = Prediction(guess, guess, torch.full_like(guess, spread))
    schedule = Schedule.from_betas(betas.numpy())
    cost = bounds.step_cost(schedule, torch.tensor([time]), clean, seen, variance, True)
    torch.testing.assert_close(cost, wanted)


def test_a_vaes_bounds_close_in_on_a_known_density():
    """x = 2z + noise of scale 1, with an encoder that is somewhat wrong."""
    network = Autoencoder(AutoencoderConfig([1], [8], 1, flat=True))
    network.encode = lambda x: (0.3 * x, torch.full_like(x, math.log(0.7)))
    network.decode = lambda z: (2 * z, torch.zeros_like(z))
    generator = torch.Generator().manual_seed(0)
    values = 5**0.5 * torch.randn(2000, 1, generator=generator)
    costs = likelihood.vae_costs(network, values, torch.randn(256, 2000, 1, generator=generator))
    exact = -stats.norm.logpdf(values[:, 0], 0, 5**0.5)
    divergence = np.log(0.2**0.5 / 0.7) + (0.49 + (0.1 * values[:, 0].numpy()) ** 2) / 0.4 - 0.5
    for gaps in (
        costs.prior + costs.decoder - exact - divergence,
        costs.importance_weighted - exact,
    ):
        assert abs(gaps.mean()) < 4 * stats.sem(gaps) + 1e-3 < 0.02
