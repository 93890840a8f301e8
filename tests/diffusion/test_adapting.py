import os
import shutil
import signal

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.numpy import load_file

from fairdraw.diffusion import load_model, sample, train
from fairdraw.errors import UserError
from fairdraw.files.tensors import TensorFormat
from fairdraw.training.run import Run

GREY = np.random.default_rng(0).integers(256, size=(12, 11, 11), dtype=np.uint8)
INPUTS = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([5, 700])


@pytest.mark.parametrize("unet", [{}, {"act_fn": "mish"}], ids=["ours", "stock"])
def test_an_adapted_checkpoint_is_what_peft_makes_of_its_adapter(checkpoint, tmp_path, unet):
    folder, pipeline = checkpoint(unet)
    with torch.no_grad():
        before = pipeline.unet(*INPUTS).sample
    train(GREY, tmp_path / "run", init=folder, rank=2, steps=3, learning_rate=0.3, device="cpu")
    shutil.rmtree(folder)  # the run stands without it
    with torch.no_grad():
        ours = load_model(tmp_path / "run", device="cpu").network(*INPUTS)
        theirs = PeftModel.from_pretrained(pipeline.unet, tmp_path / "run/adapter")(*INPUTS).sample
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert (ours - before).abs().max() > 0.01


@pytest.mark.parametrize("rank", [4, None])
def test_samples_move_to_the_new_images(bars_run, bars_folder, tmp_path, rank):
    for name, count in (("across", 1), ("down", 20)):
        (tmp_path / "red" / name).mkdir(parents=True)
        for path in sorted((bars_folder / name).iterdir())[:count]:
            red = np.array(Image.open(path)) * np.uint8([1, 0, 0])
            Image.fromarray(red).save(tmp_path / "red" / name / path.name)
    options = {"init": bars_run.run, "rank": rank, "learning_rate": 5e-3, "batch_size": 8}
    result = train(tmp_path / "red", tmp_path / "run", steps=80, **options)
    before, after = (sample(x.run, count=16, seed=0) for x in (bars_run, result))
    assert load_model(result.run).class_counts == {"across": 1, "down": 20}
    assert after.samples.values[:, 1].mean() < -0.5 < 0.5 < before.samples.values[:, 1].mean()
    assert after.sampler == ("calibrated" if result.calibration.helps else "multistep")


def test_an_adapters_run_resumes_exactly(checkpoint, tmp_path):
    def stop(progress):
        if progress.note.startswith("step 2,"):
            os.kill(os.getpid(), signal.SIGINT)

    options = {"init": checkpoint()[0], "rank": 2, "steps": 4, "device": "cpu"}
    train(GREY, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(GREY, tmp_path / "stopped", report=stop, **options)
    train(GREY, tmp_path / "stopped", resume=True, device="cpu")
    whole, stopped = (
        load_file(tmp_path / x / "checkpoint.safetensors") for x in ("whole", "stopped")
    )
    assert all(np.array_equal(whole[name], stopped[name]) for name in whole.keys() - {"seconds"})


def test_what_does_not_fit_the_model_is_refused(checkpoint, bars_run, tmp_path):
    folder, _ = checkpoint()
    for data, options, message in [
        (GREY, {"rank": 2}, "--init"),
        (GREY, {"init": folder, "network": "tiny"}, "--init sets"),
        (GREY, {"init": folder, "size": (16, 16)}, "8×8"),
        (GREY, {"init": bars_run.run}, "one of: across, down"),
    ]:
        with pytest.raises(UserError, match=message):
            train(data, tmp_path / "run", steps=1, **options)


def test_a_run_of_version_1_opens_and_resumes(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(50, 2))
    train(vectors, tmp_path, steps=2, network="tiny")
    options = {"count": 4, "seed": 0, "sampler": "multistep"}
    wanted = sample(tmp_path, **options).samples.values
    description, state = Run(tmp_path).read(["diffusion"])
    # What version 2 adds to such a run:
    del description["plan"]["examples"], description["captions"], description["sampling"]
    del description["network"]["config"]["caption_width"], description["reading"]["use_captions"]
    del description["network"]["config"]["outputs"]
    TensorFormat("run", 1).write(Run(tmp_path).checkpoint, description, state)
    assert (sample(tmp_path, **options).samples.values == wanted).all()
    assert train(vectors, tmp_path, steps=3, resume=True).steps == 3
