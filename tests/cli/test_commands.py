import csv
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

COMMAND = [sys.executable, "-m", "fairdraw"]


def fairdraw(*arguments, status=0):
    finished = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert finished.returncode == status, finished.stderr
    assert "Traceback" not in finished.stderr
    return finished


def results(*arguments):
    return [json.loads(line) for line in fairdraw(*arguments, "--json").stdout.splitlines()]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fairdraw", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "calibrate" in finished.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "polars"}


def test_a_table_goes_through_train_calibrate_and_sample(tmp_path):
    rng, table, run = np.random.default_rng(0), tmp_path / "birds.csv", tmp_path / "run"
    rows = [
        f"{kind};{rng.normal(mass, 5):.1f}" for kind, mass in [("tit", 100), ("owl", 900)] * 200
    ]
    table.write_text("\n".join(["kind;mass", *rows]))

    (trained,) = results("train", table, "--out", run, "--labels", "kind", "--steps", 150)
    assert trained["steps"] == 150
    assert min(trained["seconds"], trained["loss"]) > 0
    fits = results("calibrate", run, "--steps", 4, "--steps", 6, "--noises", 200)
    assert [fit["steps"] for fit in fits] == [4, 6]
    assert all(fit["error"] < fit["uncalibrated_error"] for fit in fits)
    options = "--class", "owl", "--steps", 6, "--seed", 0
    (drawn,) = results("sample", run, "--out", tmp_path / "new.csv", *options)
    assert (drawn["count"], drawn["network_calls"], drawn["sampler"]) == (16, 6, "calibrated")
    new = list(csv.DictReader((tmp_path / "new.csv").read_text().splitlines()))
    assert {row["class"] for row in new} == {"owl"}
    assert all(800 < float(row["mass"]) < 1000 for row in new)
    assert "--force" in fairdraw("sample", run, "--out", tmp_path / "new.csv", status=2).stderr


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_or_killed_run_resumes(tmp_path, stop, status):
    np.save(tmp_path / "data.npy", np.arange(100.0))
    arguments = ["train", tmp_path / "data.npy", "--out", tmp_path / "run", "--network", "tiny"]
    with subprocess.Popen(
        [*COMMAND, *arguments, "--steps", "400"], stderr=subprocess.PIPE
    ) as process:
        while not (tmp_path / "run" / "checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == status
    assert results(*arguments, "--resume")[0]["steps"] == 400
    assert not list((tmp_path / "run").glob(".*partial*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample", "./no/such/run", "--out", "a.png"], "no folder"),
        (["train", "data", "--out", "run", "--size", "big"], "--size"),
        (["train", "data"], "--out"),
    ],
)
def test_a_mistake_ends_with_status_2(arguments, message):
    finished = fairdraw(*arguments, status=2)
    assert message in finished.stderr
    assert not finished.stdout


def test_the_demo_writes_a_grid(tmp_path):
    (result,) = results("demo", "--out", tmp_path, "--minutes", 0.05)
    assert Image.open(result["grid"]).size == (570, 570)
