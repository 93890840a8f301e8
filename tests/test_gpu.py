"""A CUDA device against the CPU. With one, most other tests run on it too."""

import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from fairdraw.diffusion import evaluate, invert, load_model, sample, train
from fairdraw.language.tuning import tune
from fairdraw.training import loop, optimisers
from fairdraw.training.replay import Replayed
from fairdraw.watermark import key_from_transformers
from fairdraw.watermark.evidence import score_tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")

IMAGES = np.random.default_rng(0).integers(4, size=(64, 16, 16, 3), dtype=np.uint8) * 80
QUICK = {"steps": 8, "network": "tiny", "batch_size": 16}


def state(run):
    return {k: x for k, x in load_file(run / "checkpoint.safetensors").items() if k != "seconds"}


def test_a_replay_takes_new_inputs_and_runs_no_python():
    calls = []
    double = Replayed(lambda x, nothing: (calls.append(len(x)), 2 * x)[1], after=2)
    for size in (3, 3, 3, 5, 3, 5, 5, 5, 3):
        given = torch.randn(size, device="cuda")
        assert torch.equal(double(given, None), 2 * given)
    assert calls == [3, 3, 3, 5, 5, 5]


@pytest.mark.parametrize("method", ["diffusion", "vae", "maskgit"])
def test_replays_change_no_bit_of_training(tmp_path, monkeypatch, method):
    replayed = train(IMAGES, tmp_path / "replayed", method=method, **QUICK).run
    for module in (loop, optimisers):
        monkeypatch.setattr(module, "Replayed", lambda work: work)
    plain = train(IMAGES, tmp_path / "plain", method=method, **QUICK).run
    np.testing.assert_equal(state(replayed), state(plain))


def test_training_follows_the_cpus_and_resumes_exactly(tmp_path):
    cpu, gpu = (train(IMAGES, tmp_path / x, device=x, **QUICK).run for x in ("cpu", "cuda"))
    np.testing.assert_allclose(state(gpu)["losses"], state(cpu)["losses"], rtol=0.01)

    def stop(progress):
        if progress.note.startswith("step 3,"):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(IMAGES, tmp_path / "halves", report=stop, **QUICK)
    np.testing.assert_equal(state(train(IMAGES, tmp_path / "halves", resume=True).run), state(gpu))


@pytest.mark.parametrize(
    ("precision", "most"), [("float32", 1e-3), ("float16", 2e-3), ("bfloat16", 2e-2)]
)
def test_samples_are_the_cpus_up_to_rounding(bars_run, precision, most):
    options = {"count": 32, "seed": 0, "sampler": "multistep", "steps": 20}
    wanted = sample(load_model(bars_run.run, device="cpu"), **options).samples.values
    found = sample(load_model(bars_run.run, precision=precision), **options).samples.values
    assert np.median(np.sqrt(np.square(found - wanted).mean((1, 2, 3)))) < most


def test_likelihoods_and_inversion_are_the_cpus(bars_run, bars_folder):
    options = {"measures": ["bound", "ode"], "count": 8}
    models = [load_model(bars_run.run, device=name) for name in ("cpu", "cuda")]
    wanted, found = (evaluate(each, bars_folder, **options).measures for each in models)
    assert abs(found["ode_bits_per_dim"].estimate - wanted["ode_bits_per_dim"].estimate) < 0.02
    bound = wanted["bits_per_dim"]
    assert abs(found["bits_per_dim"].estimate - bound.estimate) < 4 * bound.se
    errors = [invert(each, bars_folder / "down", label="down", steps=10).error for each in models]
    assert errors[1] == pytest.approx(errors[0], abs=0.01)


def test_tuning_follows_the_cpus(llama, tmp_path):
    rows = [
        {"prompt": f"Q{n}", "chosen": "the fox " * (1 + n), "rejected": "dog"} for n in range(40)
    ]
    options = {"holdout": 0, "precision": "float32", "learning_rate": 2e-3}
    cpu, gpu = (tune(llama, rows, tmp_path / x, device=x, **options) for x in ("cpu", "cuda"))
    np.testing.assert_allclose(*(state(x.adapter)["losses"] for x in (cpu, gpu)), atol=2e-3)
    assert gpu.last_loss < gpu.first_loss == pytest.approx(np.log(2), abs=1e-4)


def test_two_processes_train_as_one(tmp_path):
    np.save(data := tmp_path / "data.npy", np.random.default_rng(0).normal(size=(50, 3)))
    train(data, tmp_path / "one", steps=4, batch_size=7)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    command = ["-m", "fairdraw", "--", "train", data, "--out", tmp_path / "two", "--steps", "4"]
    launch += ["--local-addr", "127.0.0.1"]
    subprocess.run(
        [sys.executable, *launch, *command, "--batch-size", "7"], check=True, timeout=200
    )
    np.testing.assert_allclose(*(state(tmp_path / x)["losses"] for x in ("one", "two")), rtol=1e-4)


def test_a_key_takes_over_the_scores_that_transformers_has_on_a_gpu(llama):
    from transformers import SynthIDTextWatermarkingConfig

    config, tokens = SynthIDTextWatermarkingConfig(5, [3, 1, 4]), torch.arange(100)
    theirs = config.construct_processor(280, "cuda").compute_g_values(tokens[None].cuda())[0]
    for device, same in (("cuda", True), ("cpu", False)):
        (scored,) = score_tokens(
            key_from_transformers(llama, config, device=device).scores, [tokens]
        )
        counted = replace(scored, words=scored.counted).bits()
        assert np.array_equal(scored.bits(), theirs.cpu().numpy() * counted) == same


def test_a_full_gpu_is_named(llama):
    program = (
        "import torch; torch.cuda.set_per_process_memory_fraction(1e-6); import fairdraw.__main__"
    )
    command = [sys.executable, "-c", program, "generate", llama, "Hi"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 1
    assert finished.stderr.splitlines()[-1].startswith("Error: The GPU ran out of memory.")
