import shutil

import numpy as np
import pytest

from fairdraw.diffusion import evaluate, train
from fairdraw.errors import UserError


def test_a_good_model_of_vectors_is_found_good_and_other_data_is_not(peaks_run, tmp_path):
    rng = np.random.default_rng(1)
    real = rng.choice([-2, 2], 1000) + 0.5 * rng.standard_normal(1000)
    found = evaluate(peaks_run.run, real, tmp_path / "report.html").measures
    entropy = 1 + np.log2(0.5 * (2 * np.pi * np.e) ** 0.5)
    assert abs(found["ode_bits_per_dim"].estimate - entropy) < 4 * found["ode_bits_per_dim"].se
    assert abs(found["kid"].estimate) < 4 * found["kid"].se
    assert min(found["precision"].estimate, found["recall"].estimate) > 0.9
    ours, theirs = found["copied_share"], found["copied_share_of_real"]
    assert abs(ours.estimate - theirs.estimate) < 4 * np.hypot(ours.se, theirs.se)
    assert evaluate(peaks_run.run, real + 1, measures=["quality"]).measures["kid"].lower > 0


def test_copies_are_found_and_the_report_stands_alone(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("seen", "<b>unseen"):
        np.save(tmp_path / f"{name}.npy", rng.integers(256, size=(14, 6, 6), dtype=np.uint8))
    train(tmp_path / "seen.npy", tmp_path / "run", steps=300, network="tiny", batch_size=28)
    page, told = tmp_path / "report.html", []
    options = {"features": "pixels", "count": 14, "each": told.append}
    found = evaluate(tmp_path / "run", tmp_path / "<b>unseen.npy", page, **options).measures
    assert told == list(found.values())
    assert found["copied_share"].lower > found["copied_share_of_real"].upper
    text = page.read_text("utf-8")
    assert text.count('src="data:image/png') == text.count("src=") == 4
    assert "<b>" not in text
    with pytest.raises(UserError, match="--force"):
        evaluate(tmp_path / "run", tmp_path / "seen.npy", page)


def test_training_data_is_named_as_such_and_classes_are_matched(
    bars_run, bars_folder, tmp_path, caplog
):
    evaluate(bars_run.run, bars_folder, measures=["copying"], count=8)
    assert "This is the training data" in caplog.text
    swapped = tmp_path / "swapped"
    for old, new in (("across", "DOWN"), ("down", "Across")):
        shutil.copytree(bars_folder / old, swapped / new)
    right, wrong = (
        evaluate(bars_run.run, data, measures=["bound"], count=16).measures["bits_per_dim"]
        for data in (bars_folder, swapped)
    )
    assert right.estimate < wrong.estimate
    (swapped / "DOWN").rename(swapped / "up")
    with pytest.raises(UserError, match="no class 'up'"):
        evaluate(bars_run.run, swapped)
