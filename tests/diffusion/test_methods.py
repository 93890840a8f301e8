"""Flows, learned variances, VAEs, latent spaces and captions, each through `train` and `sample`."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fairdraw.diffusion import calibrate, evaluate, load_model, sample, train
from fairdraw.diffusion.denoiser import Prediction, TwoPeaks, input_scale, wanted_output
from fairdraw.diffusion.objective import Denoising
from fairdraw.errors import UserError
from fairdraw.files.datasets import Dataset, read_dataset

rng = np.random.default_rng(0)
PEAKS = np.repeat([-2, 2], 10_000) + 0.5 * rng.standard_normal(20_000)


def has_bar(images, along):
    return (images[:, 0] < 0).all(along).sum(1) == 1


@given(st.sampled_from(["epsilon", "v_prediction", "sample", "flow"]), st.floats(0.01, 50))
def test_every_target_converts_to_the_clean_the_noise_and_the_score(target, sigma):
    clean, noise = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0)).double()
    noisy, level = clean + sigma * noise, torch.tensor(sigma, dtype=torch.float64)
    seen = Prediction.from_output(target, wanted_output(target, clean, noise, level), noisy, sigma)
    for each in (seen, Prediction.from_score(seen.score(sigma), noisy, sigma)):
        torch.testing.assert_close(each, Prediction(clean, noise))
    share = sigma / (1 + sigma)
    torch.testing.assert_close(
        noisy * input_scale("flow", sigma), (1 - share) * clean + share * noise
    )


def test_the_score_is_the_gradient_of_the_log_density():
    noisy, spread = torch.linspace(-4, 4, 9).requires_grad_(), (0.25 + 0.7**2) ** 0.5
    peaks = torch.distributions.Normal(torch.tensor([[-2.0], [2.0]]), spread)
    (wanted,) = torch.autograd.grad(peaks.log_prob(noisy).logsumexp(0).sum(), noisy)
    torch.testing.assert_close(TwoPeaks()(noisy.detach(), 0.7).score(0.7), wanted)


@pytest.mark.parametrize(
    ("options", "drawing"),
    [
        ({"method": "flow"}, {}),
        ({"method": "flow"}, {"sampler": "sde", "steps": 500}),
        ({"recipe": "improved"}, {"sampler": "ddpm", "steps": 200}),
    ],
)
def test_a_method_recovers_both_peaks_and_their_density(tmp_path_factory, options, drawing):
    run = tmp_path_factory.getbasetemp() / "-".join(options.values())
    if not run.exists():
        train(PEAKS, run, steps=800, network="tiny", **options)
    values = sample(run, count=2000, seed=0, **drawing).samples.values[:, 0]
    assert abs((values > 0).mean() - 0.5) < 4 * 0.5 / 2000**0.5
    assert stats.kstest(np.abs(values), stats.norm(2, 0.5).cdf).pvalue > 0.001
    entropy = 1 + stats.norm(0, 0.5).entropy() / np.log(2)
    for measure in evaluate(run, PEAKS[::20], measures=["ode"]).measures.values():
        assert abs(measure.estimate - entropy) < 4 * measure.se


def test_the_bound_trains_the_variance_and_not_the_mean(tmp_path):
    train(PEAKS, tmp_path, steps=1, network="tiny", recipe="improved")
    objective = Denoising(model := load_model(tmp_path, device="cpu"), Dataset(PEAKS[:, None]))
    batch = objective.batch(np.arange(0, 20_000, 100), torch.Generator().manual_seed(0))

    def gradient():
        output = torch.full((200, 2), 0.1, requires_grad=True)
        objective.loss(lambda *_: output, *batch)[0].backward()
        return output.grad.T

    hybrid, model.variance = gradient(), "small"
    assert torch.equal(hybrid[0], gradient()[0])
    assert hybrid[1].any() and not gradient()[1].any()


def test_a_learned_variance_is_drawn_as_diffusers_draws_it(checkpoint):
    from fairdraw.diffusion import choose_sampler

    options = {"variance_type": "learned_range", "timestep_spacing": "trailing"}
    folder, pipeline = checkpoint({"out_channels": 6}, **options)
    sampler, scheduler = (
        choose_sampler(load_model(folder, device="cpu"), "ddpm", steps=10),
        pipeline.scheduler,
    )
    scheduler.set_timesteps(10)
    state, noise = (
        torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(n)) for n in (0, 1)
    )
    with torch.no_grad():
        output = pipeline.unet(state, time := scheduler.timesteps[6]).sample
    wanted = scheduler.step(output, time, state, torch.Generator().manual_seed(1)).prev_sample
    now, then = sampler.solver.sigmas[6:8].tolist()
    seen = sampler.denoiser(noisy := state * np.hypot(1, now), now, None)
    found = sampler.solver.step(6, noisy, seen, [], lambda: noise) / np.hypot(1, then)
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


def test_a_vae_of_vectors_bounds_their_entropy(tmp_path):
    values = rng.normal(size=(5000, 1)) * [1, 2] + rng.normal(size=(5000, 2)) * [0.1, 0.1] + [5, 0]
    train(values, tmp_path, method="vae", steps=500, network="tiny")
    entropy = stats.multivariate_normal(cov=np.cov(values.T)).entropy() / 2 / np.log(2)
    found = evaluate(tmp_path, values, measures=["bound"]).measures
    lower, weighted = found["bits_per_dim"], found["importance_weighted_bits_per_dim"]
    assert entropy - 4 * weighted.se < weighted.estimate < lower.estimate + 0.002 < entropy + 0.3
    result = sample(tmp_path, count=2000, seed=0)
    assert (result.sampler, result.network_calls) == ("decoder", 1)
    np.testing.assert_allclose(result.samples.values.std(0), values.std(0), rtol=0.1)
    with pytest.raises(UserError, match="needs no calibration"):
        calibrate(tmp_path)


@pytest.mark.parametrize("downscale", [None, 2])
def test_images_pass_through_a_vae_and_are_drawn_in_its_space(bars_folder, tmp_path, downscale):
    small = {"network": "tiny", "batch_size": 16}
    train(
        bars_folder,
        tmp_path / "vae",
        method="vae",
        downscale=downscale,
        steps=250 if downscale else 700,
        **small,
    )
    again = sample(tmp_path / "vae", image=bars_folder, seed=0).samples.values
    assert np.abs(again - read_dataset(bars_folder).values()).mean() < 0.1
    train(bars_folder, tmp_path / "run", vae=tmp_path / "vae", steps=250, **small)
    shutil.rmtree(tmp_path / "vae")  # the run stands without it
    for label, along in (("across", 2), ("down", 1)):
        images = sample(tmp_path / "run", count=32, label=label, seed=0).samples.values
        assert images.shape == (32, 3, 9, 7)
        assert has_bar(images, along).mean() > 0.6
    assert train(bars_folder, tmp_path / "run", resume=True, steps=251).steps == 251


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "bar", "line", "across", "down"]
    folder, sizes = tmp_path_factory.mktemp("encoder"), {"hidden_size": 24, "intermediate_size": 8}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)).save_pretrained(
        folder
    )
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return str(folder)


def test_captions_are_obeyed(bars_folder, encoder, tmp_path):
    folder = shutil.copytree(bars_folder, tmp_path / "images")
    rows = [
        f"{path.parent.name}\\{path.name};a {'bar' if index % 2 else 'line'} {path.parent.name}"
        for index, path in enumerate(sorted(folder.glob("*/*.png")))
    ]
    (folder / "metadata.csv").write_text("\n".join(["File Name;Caption", *rows]))
    options = {"steps": 250, "network": "tiny", "batch_size": 32, "text_encoder": encoder}
    model = load_model(train(folder, tmp_path / "run", **options).run)
    images = sample(model, prompts=["a bar across", "a line down"], count=64, seed=0).samples.values
    assert has_bar(images[::2], 2).mean() > 0.8 < has_bar(images[1::2], 1).mean()
    assert {name[:2] for name in sample(model, count=4, seed=0).samples.classes} == {"a "}
    assert (
        "caption"
        in evaluate(model, folder, measures=["bound"], count=8).measures["bits_per_dim"].note
    )
    with pytest.raises(UserError, match="no classes"):
        sample(model, label="down")
    assert read_dataset(folder).class_names == ("across", "down")


def test_captions_that_name_no_image_are_refused(bars_folder, tmp_path):
    folder = shutil.copytree(bars_folder, tmp_path / "images")
    (folder / "metadata.jsonl").write_text('{"file_name": "0.png", "text": "a bar"}\n')
    with pytest.raises(UserError, match="No file_name"):
        read_dataset(folder, use_captions=True)
    (folder / "metadata.jsonl").replace(folder / "down" / "metadata.jsonl")
    assert read_dataset(folder, use_captions=True).captions.count("a bar") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "wavegrad"}, "Audio files"),
        ({"method": "flow", "recipe": "ddpm"}, "--recipe"),
        ({"downscale": 4}, "--method vae"),
        ({"method": "vae", "downscale": 4}, "applies to images"),
        ({"rate": 8000}, "--rate"),
    ],
)
def test_options_that_do_not_go_together_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train(PEAKS, tmp_path, steps=1, **options)
