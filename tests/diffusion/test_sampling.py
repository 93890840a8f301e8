import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fairdraw.diffusion import load_model, sample
from fairdraw.errors import UserError


@pytest.fixture(scope="module")
def model(bars_run):
    return load_model(bars_run.run)


@pytest.mark.parametrize("sampler", ["auto", "multistep", "ddim", "ddpm"])
def test_a_sample_does_not_depend_on_its_batch_or_the_count(model, sampler, rounding):
    def draw(**options):
        return sample(model, sampler=sampler, steps=10, **options).samples

    many, few = draw(count=20, seed=5), draw(count=3, seed=5, batch_size=1)
    np.testing.assert_allclose(few.values, many.values[:3], atol=1e-3 * rounding)
    assert few.classes == many.classes[:3]
    assert np.abs(draw(count=3, seed=6).values - few.values).max() > 0.5


def test_given_noise_decides_the_samples(checkpoint, tmp_path):
    folder, noise = checkpoint()[0], np.random.default_rng(0).standard_normal((3, 3, 8, 8))
    np.save(tmp_path / "noise.npy", noise[::-1])
    forward = sample(folder, noise=noise, steps=3, seed=1).samples.values
    backward = sample(folder, noise=tmp_path / "noise.npy", steps=3, seed=2).samples.values
    np.testing.assert_allclose(forward, backward[::-1], atol=1e-3)


def test_every_output_holds_the_same_samples_at_the_training_size(model, tmp_path):
    for name in ("a.npy", "folder", "grid.png"):
        sample(model, tmp_path / name, count=4, seed=0, label="DOWN")
    floats = np.load(tmp_path / "a.npy")
    pixels = np.array([Image.open(path) for path in sorted((tmp_path / "folder").iterdir())])
    assert floats.shape == (4, 3, 9, 7)
    np.testing.assert_allclose(pixels.transpose(0, 3, 1, 2) / 127.5 - 1, floats, atol=1 / 254)
    assert (np.array(Image.open(tmp_path / "grid.png"))[:54:6, :42:6] == pixels[0]).all()


def test_the_trajectory_runs_from_noise_to_the_sample(model, tmp_path):
    options = {"count": 2, "steps": 5, "seed": 0, "batch_size": 1}
    values = sample(model, trajectory=tmp_path / "strip.png", **options).samples.values
    sample(model, trajectory=tmp_path / "film.gif", **options)
    strip = np.array(Image.open(tmp_path / "strip.png")) / 127.5 - 1
    assert strip.shape == (4 * 64 - 10, 6 * 52 - 10, 3)
    assert abs(strip[:54, :42].mean()) < 0.2
    np.testing.assert_allclose(strip[-54::6, -42::6].transpose(2, 0, 1), values[1], atol=1 / 254)
    assert Image.open(tmp_path / "film.gif").n_frames == 6


def test_memory_does_not_grow_with_the_count(peaks_run, tmp_path):
    model, peaks = load_model(peaks_run.run), []
    for count in (10_000, 200_000):
        tracemalloc.start()
        sample(model, tmp_path / f"{count}.npy", count=count, steps=1, sampler="ddim")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "from 1 to 1,000"),
        ({"steps": 1001}, "from 1 to 1,000"),
        ({"count": 0}, "--count"),
        ({"seed": -1}, "--seed"),
        ({"sampler": "euler"}, "one of auto"),
        ({"eta": 0.5}, "--sampler ddim"),
        ({"guidance": float("nan")}, "--guidance"),
        ({"label": "cat"}, "across, down"),
        ({"sampler": "calibrated", "steps": 7, "guidance": 3}, "--steps 7 --guidance 3.0"),
        ({"noise": np.zeros((2, 9, 7, 3))}, "N×3×9×7"),
        ({"noise": np.zeros((2, 3, 9, 7)), "count": 3}, "too few"),
        ({"noise": np.full((2, 3, 9, 7), np.inf)}, "not finite"),
        ({"noise": "absent.npy"}, "absent.npy"),
        ({"trajectory": "film.mp4"}, "a .gif"),
    ],
)
def test_mistakes_are_named_and_write_nothing(model, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        sample(model, tmp_path / "out.png", **options)
    assert not list(tmp_path.iterdir())
