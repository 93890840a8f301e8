"""Two processes under `torchrun` against one."""

import json
import subprocess
import sys

import numpy as np
from safetensors.numpy import load_file

from fairdraw.diffusion import sample, train
from fairdraw.language import generate_table, load_model
from fairdraw.language.tuning import tune

LAUNCH = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]


def launched(*arguments):
    options = ["--local-addr", "127.0.0.1", "-m", "fairdraw", "--", *map(str, arguments)]
    command = [*LAUNCH, *options, "--json", "--device", "cpu"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    return [json.loads(line) for line in finished.stdout.splitlines()]


def assert_same_gradients(first, second):
    """The optimisers' momenta are running sums of every step's gradient."""
    one, two = (load_file(run / "checkpoint.safetensors") for run in (first, second))
    names = [name for name in one if name.endswith(("exp_avg", "momentum"))]
    ours, theirs = (np.concatenate([each[name].ravel() for name in names]) for each in (one, two))
    assert 0 <= np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(ours)
    np.testing.assert_allclose(two["losses"], one["losses"], rtol=1e-4)


def test_training_and_sampling(tmp_path):
    np.save(data := tmp_path / "data.npy", np.random.default_rng(0).normal(size=(50, 3)))
    train(data, tmp_path / "one", steps=4, batch_size=7, device="cpu")
    (result,) = launched("train", data, "--out", tmp_path / "two", "--steps", 4, "--batch-size", 7)
    assert result["steps"] == 4
    assert_same_gradients(tmp_path / "one", tmp_path / "two")

    options = "--count", 13, "--batch-size", 3, "--sampler", "ddpm", "--steps", 5
    (result,) = launched("sample", tmp_path / "two", "--out", tmp_path / "x.npy", *options)
    alone = sample(tmp_path / "two", count=13, sampler="ddpm", steps=5, seed=result["seed"])
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), alone.samples.values, atol=1e-5)


def test_tuning_and_generating(text_checkpoint, tmp_path):
    model = text_checkpoint(hidden_size=128, intermediate_size=160, head_dim=64, dtype="float32")
    rows = [
        {"prompt": f"Q{n}", "chosen": "the fox " * (1 + n), "rejected": "dog"} for n in range(21)
    ]
    (table := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tune(model, table, tmp_path / "one", holdout=0.2, device="cpu")
    (result,) = launched("tune", model, table, "--out", tmp_path / "two", "--holdout", 0.2)
    assert result["held_out"]
    assert_same_gradients(tmp_path / "one", tmp_path / "two")

    options = "--draft", "lookup", "--draft-length", 2, "--max-tokens", 8, "--batch-size", 2
    results = launched(
        "generate", model, "--prompts", table, "--out", tmp_path / "x.jsonl", *options
    )
    alone, loaded = [], load_model(model, draft="lookup", device="cpu")
    generate_table(
        loaded, table, each=alone.append, draft_length=2, max_tokens=8, seed=results[0]["seed"]
    )
    stored = [json.loads(line) for line in (tmp_path / "x.jsonl").read_text().splitlines()]
    for found in (results, stored):
        assert [each["token_ids"] for each in found] == [each.token_ids for each in alone]
