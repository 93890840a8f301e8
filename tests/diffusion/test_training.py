import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from fairdraw.diffusion import load_model, sample, train
from fairdraw.diffusion.codecs import Standardised
from fairdraw.diffusion.schedule import Schedule
from fairdraw.errors import UserError
from fairdraw.training.run import Run

VECTORS = np.random.default_rng(0).normal(size=(200, 2))
QUICK = {"network": "tiny", "batch_size": 8, "device": "cpu"}


def stop_after(steps):
    def report(progress):
        if progress.note.startswith(f"step {steps},"):
            os.kill(os.getpid(), signal.SIGINT)

    return report


def state(folder):
    return {
        name: array
        for name, array in Run(folder).read(["diffusion"])[1].items()
        if name != "seconds"
    }


def test_a_vector_model_recovers_both_peaks(peaks_run):
    count = 4000
    result = sample(peaks_run.run, count=count, seed=0)
    values = result.samples.values[:, 0]
    assert abs((values > 0).mean() - 0.5) < 4 * 0.5 / count**0.5
    for peak in (values[values > 0], -values[values < 0]):
        assert stats.kstest(peak, stats.norm(2, 0.5).cdf).pvalue > 0.001
    # One Gaussian of the right variance does not pass.
    blurred = np.abs(np.random.default_rng(0).normal(0, 4.25**0.5, count // 2))
    assert stats.kstest(blurred, stats.norm(2, 0.5).cdf).pvalue < 0.001


def test_classes_are_obeyed(bars_run):
    for label, along in (("across", 2), ("down", 1)):
        images = sample(bars_run.run, count=64, label=label, seed=0).samples.values
        has_bar = (images[:, 0] < 0).all(along).sum(1) == 1
        assert has_bar.mean() > 0.8


def test_a_short_run_leaves_white_backgrounds_untinted(bars_run):
    backgrounds = np.median(sample(bars_run.run, count=64, seed=0).samples.values, (2, 3))
    assert np.ptp(backgrounds, axis=1).mean() < 4 / 127.5
    assert backgrounds.mean() > 0.95


def test_the_run_folder_shows_progress_and_is_calibrated(bars_run):
    names = {str(path.relative_to(bars_run.run)) for path in bars_run.run.rglob("*")}
    assert {"checkpoint.safetensors", "plan.json", "loss.png", "previews/step-0000250.png"} <= names
    assert sample(bars_run.run, count=1).sampler == "calibrated"


def test_previews_show_the_averaged_weights_of_their_step(bars_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("fairdraw.training.supervise._LONGEST_UNSAVED_SECONDS", 0)
    train(bars_folder, tmp_path / "run", steps=3, learning_rate=0.5, **QUICK)
    sample(tmp_path / "run", tmp_path / "again.png", steps=10, sampler="multistep", seed=0)
    *_, earlier, last = (np.array(Image.open(p)) for p in sorted(tmp_path.glob("run/previews/*")))
    again = np.array(Image.open(tmp_path / "again.png"), int)
    assert np.abs(again - last).max() <= 1 < np.abs(again - earlier).max()


def test_stock_diffusers_loads_the_default_network(bars_run):
    from diffusers import UNet2DModel

    ours = load_model(bars_run.run, device="cpu").network
    theirs = UNet2DModel(**vars(ours.config))
    theirs.load_state_dict(ours.state_dict())
    inputs = torch.randn(8, 3, 10, 8), torch.tensor([500.0]), torch.arange(8) % 3
    torch.testing.assert_close(ours(*inputs), theirs(*inputs).sample, atol=1e-4, rtol=0)


def test_ctrl_c_saves_and_the_run_resumes_exactly(bars_folder, tmp_path):
    train(bars_folder, tmp_path / "whole", steps=10, **QUICK)
    with pytest.raises(KeyboardInterrupt, match="Saved step 5"):
        train(bars_folder, tmp_path / "halves", steps=10, report=stop_after(5), **QUICK)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert train(bars_folder, tmp_path / "halves", resume=True, device="cpu").steps == 10
    np.testing.assert_equal(state(tmp_path / "halves"), state(tmp_path / "whole"))


def test_a_finished_run_can_be_extended_or_replaced_but_not_overwritten(tmp_path):
    train(VECTORS, tmp_path, steps=5, **QUICK)
    with pytest.raises(UserError, match="--resume"):
        train(VECTORS, tmp_path, steps=5)
    for data, options, message in [
        (VECTORS[1:], {}, "not the data"),
        (VECTORS, {"batch_size": 9}, "batch size is 8"),
        (VECTORS, {"steps": 3}, "new total"),
    ]:
        with pytest.raises(UserError, match=message):
            train(data, tmp_path, resume=True, **options)
    assert train(VECTORS, tmp_path, resume=True).steps == 5
    assert train(VECTORS, tmp_path, resume=True, steps=8).steps == 8
    (tmp_path / "notes.txt").write_text("mine")
    assert train(VECTORS, tmp_path, force=True, steps=2, **QUICK).steps == 2
    assert [path.name for path in (tmp_path / "previews").iterdir()] == ["step-0000002.png"]
    assert len(list((tmp_path / "calibrations").iterdir())) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_save_that_runs_out_of_room_keeps_the_last_checkpoint(tmp_path):
    train(VECTORS, tmp_path, steps=3, **QUICK)
    before, limits = state(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="checkpoint"):
            train(VECTORS, tmp_path, resume=True, steps=6)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_equal(state(tmp_path), before)
    assert not list(tmp_path.glob(".*partial*"))


def test_two_trainers_cannot_share_a_folder(tmp_path):
    with Run(tmp_path).claimed(False, False), pytest.raises(UserError, match="Another process"):
        train(VECTORS, tmp_path, steps=1)


def test_a_time_budget_picks_a_network_and_ends(tmp_path):
    result = train(VECTORS, tmp_path, minutes=0.05)
    description, stored = Run(tmp_path).read(["diffusion"])
    assert result.steps == len(stored["losses"]) > 0
    assert description["plan"]["seconds"] <= stored["seconds"] <= result.seconds


def test_by_default_little_data_gets_a_short_plan(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(VECTORS, tmp_path, device="cpu", report=stop_after(1))
    description, _ = Run(tmp_path).read(["diffusion"])
    assert (description["plan"]["steps"], description["choices"]["network"]) == (1500, "tiny")


def test_the_classic_recipe_on_grey_images(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 5, 3), dtype=np.uint8)
    train(images, tmp_path / "run", steps=2, recipe="ddpm", time_steps=200, **QUICK)
    model = load_model(tmp_path / "run")
    assert model.target == "epsilon"
    np.testing.assert_equal(model.schedule.sigmas, Schedule.linear(200).sigmas)
    assert sample(model, tmp_path / "out", count=1, sampler="ddpm").network_calls == 200
    picture = Image.open(tmp_path / "out" / "sample-00000.png")
    assert (picture.mode, picture.size) == ("L", (3, 5))


def test_large_offsets_and_constant_columns_survive_standardising():
    vectors = np.column_stack([1.7e12 + VECTORS[:, 0], np.full(200, 0.1)])
    codec = Standardised.fit(vectors)
    assert codec.encode(vectors).std(0).tolist() == pytest.approx([1, 0], abs=0.01)
    np.testing.assert_allclose(codec.decode(codec.encode(vectors)), vectors, atol=1e-3, rtol=0)
    assert codec.decode(torch.ones(1, 2))[0, 1] == 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5, "minutes": 1}, "one of them"),
        ({"minutes": 0}, "--minutes"),
        ({"recipe": "edm"}, "default, ddpm"),
        ({"device": "tpu"}, "no device"),
        ({"resume": True}, "no run to resume"),
        ({"data": "absent"}, "no file or folder"),
        ({"data": "."}, "inside the data"),
    ],
)
def test_mistakes_are_named_and_leave_no_folder(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        train(**{"data": VECTORS, "out": "run"} | options)
    assert not Path("run").exists()
