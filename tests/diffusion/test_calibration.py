import logging
import shutil

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st

from fairdraw.diffusion import calibrate, choose_sampler, load_model, sample
from fairdraw.diffusion.bands import Spectrum
from fairdraw.diffusion.calibration import FEWEST_NOISES, Effort
from fairdraw.diffusion.calibration_store import CalibrationStore


@pytest.fixture
def model(bars_run, tmp_path, empty_cache):
    return load_model(shutil.copytree(bars_run.run, tmp_path / "run"))


@given(st.integers(1, 4), st.integers(1, 9), st.integers(1, 9))
def test_the_spectrum_is_the_orthonormal_dct(channels, height, width):
    images = torch.randn(2, channels, height, width, generator=torch.Generator().manual_seed(0))
    spectrum = Spectrum(images.shape[1:], images.device)
    expected = scipy.fft.dctn(images.numpy(), axes=(1, 2, 3), norm="ortho").reshape(2, -1)
    np.testing.assert_allclose(spectrum.analyse(images), expected, atol=1e-5)
    torch.testing.assert_close(spectrum.synthesise(spectrum.analyse(images)), images)


def assert_calibration_gains(model, count, **options):
    (result,) = calibrate(model, 6, noises=max(64, count // 2), **options)

    def draw(sampler, steps):
        return sample(
            model, count=count, sampler=sampler, steps=steps, seed=9, **options
        ).samples.values

    exact = draw("multistep", 80)
    fitted, plain = (
        np.sqrt(((draw(name, 6) - exact) ** 2).reshape(count, -1).mean(1))
        for name in ("auto", "multistep")
    )
    # On a log scale, as a few noises that land on another image would swamp the rest.
    gains = np.log((plain + 1e-3) / (fitted + 1e-3))
    assert result.helps
    assert gains.mean() > 4 * gains.std() / count**0.5


def test_calibration_holds_for_guided_sampling(model):
    assert_calibration_gains(model, 128, guidance=3)


def test_calibration_holds_for_vectors(peaks_run, tmp_path):
    assert_calibration_gains(load_model(shutil.copytree(peaks_run.run, tmp_path / "run")), 2000)


def test_a_calibration_is_used_only_for_what_it_was_fitted_to(model, caplog):
    caplog.set_level(logging.INFO)
    calibrate(model, 4, noises=FEWEST_NOISES, guidance=2)
    assert choose_sampler(model, guidance=2).steps == 4
    assert choose_sampler(model, steps=4, guidance=2).name == "calibrated"
    assert "fairdraw calibrate" not in caplog.text
    for options in ({"steps": 5}, {"guidance": 2.5}, {"clip": True}):
        assert choose_sampler(model, **{"steps": 4, "guidance": 2} | options).name == "multistep"
    assert "--steps 4 --guidance 2.5`" in caplog.text
    model.precision = "bfloat16"
    assert choose_sampler(model, steps=4, guidance=2).name == "multistep"
    model.precision = "float32"
    with torch.no_grad():
        model.network.conv_out.bias += 1e-4
    assert choose_sampler(model, steps=4, guidance=2).name == "multistep"


def test_a_calibration_that_failed_its_check_is_passed_over(model):
    store = CalibrationStore(model, 2.0)
    calibrate(model, 4, noises=FEWEST_NOISES, guidance=2)
    solver, result = store.load(4)
    store.save(solver, type(result)(**vars(result) | {"error": 2 * result.uncalibrated_error}))
    assert choose_sampler(model, steps=4, guidance=2).name == "multistep"


def test_a_checkpoints_calibration_is_cached_and_repeatable(checkpoint, empty_cache):
    folder, _ = checkpoint(prediction_type="v_prediction")
    files, reports = set(folder.rglob("*")), []
    first = calibrate(folder, [1, 3], calls=1, report=reports.append)
    assert [each.steps for each in first] == [1, 3]
    assert reports[-1].done == pytest.approx(1)
    assert calibrate(folder, [1, 3], calls=1) == first
    again = calibrate(folder, [1, 3], calls=1, force=True)
    assert again != first
    assert [each.error for each in again] == pytest.approx([each.error for each in first])
    assert set(folder.rglob("*")) == files


@given(st.integers(0, 100_000), st.integers(1, 50))
def test_the_effort_keeps_to_its_budget(bars_run, calls, steps):
    effort = Effort.within(calls, load_model(bars_run.run), [steps])
    assert effort.calls <= calls or effort == Effort([steps], FEWEST_NOISES)
