import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from fairdraw.diffusion import Model, invert, sample
from fairdraw.diffusion.codecs import Standardised
from fairdraw.diffusion.denoiser import input_scale
from fairdraw.diffusion.schedule import Schedule
from fairdraw.errors import UserError
from fairdraw.files.datasets import read_dataset

SCHEDULE, CORRELATION = Schedule.logistic(1000, 0.5, 0.75), 0.8


class Correlated(nn.Module):
    """The exact clean estimate for two correlated standard normals."""

    def __init__(self):
        super().__init__()
        self.covariance = nn.Parameter(torch.tensor([[1, CORRELATION], [CORRELATION, 1]]), False)

    def forward(self, state, times, condition):
        sigma = SCHEDULE.levels(times, state).item()
        gain = torch.linalg.solve(self.covariance + sigma**2 * torch.eye(2), self.covariance)
        return state / input_scale("sample", sigma) @ gain


NORMALS = Model(Correlated(), SCHEDULE, "sample", Standardised([0, 0], [1, 1], ["x", "y"]))


def test_filling_in_comes_near_the_conditional_law():
    options = {"image": np.array([1.5, -9]), "mask": np.array([0, 1]), "count": 4000, "seed": 0}
    filled = sample(NORMALS, **options).samples.values
    assert (filled[:, 0] == 1.5).all()
    assert filled[:, 1].mean() == pytest.approx(1.5 * CORRELATION, abs=0.15)
    assert filled[:, 1].std() == pytest.approx((1 - CORRELATION**2) ** 0.5, abs=0.15)
    # One visit to each level leaves the new part ignoring much of the old.
    assert sample(NORMALS, sampler="ddim", **options).samples.values[:, 1].mean() < 0.8


def test_strength_moves_from_the_original_and_keeps_the_law():
    originals = sample(NORMALS, count=4000, seed=0).samples.values
    kept = []
    for strength in (0, 0.4, 0.8, 1):
        varied = sample(NORMALS, image=originals, strength=strength, seed=1).samples.values
        assert np.cov(varied.T) == pytest.approx(np.cov(originals.T), abs=4 * (4 / 4000) ** 0.5)
        kept.append(np.corrcoef(varied[:, 0], originals[:, 0])[0, 1])
    assert kept[0] > 0.999 > kept[1] > kept[2] > 0.07 > abs(kept[3])


def test_an_images_bar_is_continued_and_the_rest_kept(bars_run, bars_folder, tmp_path):
    mask = np.zeros((18, 14), np.uint8)
    mask[:, 8:] = 255
    Image.fromarray(mask).save(tmp_path / "mask.png")
    options = {"mask": tmp_path / "mask.png", "label": "across", "seed": 0}
    result = sample(bars_run.run, image=bars_folder / "across", **options)
    originals, filled = read_dataset(bars_folder / "across").values(), result.samples.values
    assert result.sampler == "repaint"
    assert (filled[..., :4] == originals[..., :4]).all()
    assert ((filled < 0) == (originals < 0)).all((1, 2, 3)).mean() > 0.8
    assert sample(bars_run.run, image=bars_folder / "down/0.png", count=3).sampler == "multistep"


def test_inverted_noise_gives_the_images_back(bars_run, bars_folder, tmp_path):
    result = invert(bars_run.run, bars_folder / "down", tmp_path / "z.npy", label="down", steps=20)
    options = {"sampler": "ddim", "steps": 20, "guidance": 1, "label": "down"}
    again = sample(bars_run.run, noise=tmp_path / "z.npy", **options).samples.values
    gaps = np.sqrt(np.square(again - read_dataset(bars_folder / "down").values()).mean((1, 2, 3)))
    assert gaps.mean() == pytest.approx(result.error, abs=1e-4)
    assert result.error < 0.05


def test_inversion_finds_the_noise_that_was_used():
    noise = np.random.default_rng(0).standard_normal((50, 2), np.float32)
    values = sample(NORMALS, noise=noise, sampler="ddim").samples.values
    errors = [np.abs(invert(NORMALS, values, rounds=n).noise - noise).max() for n in (1, 3, 30)]
    assert errors[0] > 10 * max(errors[1:]) and errors[2] < 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.array([0, 1])}, "Add --image"),
        ({"image": np.zeros((3, 2)), "mask": np.ones((2, 2))}, "2 masks for 3"),
        ({"image": np.zeros((3, 2)), "mask": np.zeros(2)}, "all black"),
        ({"image": np.zeros((3, 5))}, "shape 5"),
        ({"image": np.zeros((3, 2)), "sampler": "calibrated"}, "plain diffusion"),
        ({"prompt": "a cat"}, "not trained on captions"),
    ],
)
def test_a_wrong_edit_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        sample(NORMALS, **options)
