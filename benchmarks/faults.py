"""Each long command under kills at random moments, a full disk, and a twin on its output."""

import argparse
import hashlib
import os
import random
import resource
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from processes import FAIRDRAW
from safetensors.numpy import load_file
from verdicts import verdict

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The command, its output, and whether it can resume.
JOBS = {
    "train": ("train images.npy --steps 100 --network tiny", "run", True),
    "maskgit": ("train images.npy --method maskgit --steps 60 --network tiny", "grids", True),
    "sample": ("sample run --count 3000 --seed 0", "drawn", False),
    "calibrate": ("calibrate run --steps 4 --steps 6 --noises 200", "run/calibrations", False),
    "evaluate": ("evaluate run images.npy --count 64 --features pixels", "report.html", False),
    "tune": (f"tune {SMALL} pairs.csv --holdout 0", "adapter", True),
    "merge": ("merge adapter", "merged", False),
    "generate": (
        f"generate {SMALL} --prompts pairs.csv --max-tokens 24 --seed 0 --draft none",
        "replies.csv",
        True,
    ),
    "predict": (f"predict {JUDGE} texts.csv", "scored.csv", True),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
parser.add_argument("--kills", type=int, default=2)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
rng = random.Random(args.seed)


def start(command, out, *more, largest_file=resource.RLIM_INFINITY):
    """Past the limit a write fails, as on a full disk."""
    return subprocess.Popen(
        [FAIRDRAW, *command.split(), *(("--out", out) if out else ()), *more],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file,) * 2),
    )


def finish(process):
    message = process.communicate()[1]
    assert "Traceback" not in message, message
    return process.returncode, message


def result(out):
    """All of it but its timings."""
    if (checkpoint := out / "checkpoint.safetensors").exists():
        return {k: x.tobytes() for k, x in load_file(checkpoint).items() if k != "seconds"}
    if out.name == "calibrations":
        return {
            x.name: {k: v.tobytes() for k, v in load_file(x).items()} for x in out.glob("[!.]*")
        }
    if out.suffix == ".html":
        return out.read_bytes()
    if out.is_dir():
        return {x.name: hashlib.sha256(x.read_bytes()).digest() for x in out.glob("[!.]*")}
    return (
        pl.read_csv(out)
        .select(
            pl.exclude("^.*second.*$"),
        )
        .with_columns(pl.selectors.float().round(3))
        .rows()
    )


def going_on(out, resumes):
    begun = (out / "checkpoint.safetensors").exists() or Path(f"{out}.partial.jsonl").exists()
    return "--resume" if resumes and begun else "--force"


def trial(name, command, out, resumes):
    """`calibrate` has no --out. It writes whole files into its run, so two may do so at once."""
    named = None if name == "calibrate" else out
    shutil.rmtree(out, ignore_errors=True)  # training's own calibration
    started, twins = time.monotonic(), [start(command, named) for _ in range(2)]
    statuses = sorted(finish(each)[0] for each in twins)
    seconds, wanted = time.monotonic() - started, result(out)
    if named:
        verdict(f"{name}: of two on one output, one is refused", statuses, statuses == [0, 2])
    else:
        verdict(f"{name}: two at once both finish", statuses, statuses == [0, 0])
        shutil.rmtree(out)

    other = out.with_name(f"again-{out.name}") if named else out
    again = partial(start, command, named and other)
    status, message = finish(again(largest_file=60 if name in ("sample", "calibrate") else 3000))
    verdict("  a full disk is named", message.splitlines()[-1][-70:], status in (1, 2))
    for _ in range(args.kills):
        process = again(going_on(other, resumes))
        time.sleep(seconds * rng.uniform(0.3, 0.9))
        process.kill()
        process.communicate()
    status, _ = finish(again(going_on(other, resumes)))
    litter = list(Path().rglob(".fairdraw-partial-*"))
    same = not status and result(other) == wanted
    verdict(
        f"  after that and {args.kills} kills it ends the same",
        f"{same}, litter {len(litter)}",
        same and not litter,
    )
    if other.is_dir():
        shutil.rmtree(other)


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    np.save("images.npy", np.random.default_rng(0).integers(0, 256, (300, 8, 8), np.uint8))
    sums = [
        {"prompt": f"Add {n} and 2.", "chosen": f"{n + 2}", "rejected": f"{n}"} for n in range(24)
    ]
    pl.DataFrame(sums).write_csv("pairs.csv")
    pl.DataFrame({"text": [f"I gave it {n} stars out of 300." for n in range(300)]}).write_csv(
        "texts.csv"
    )
    for name in args.only:
        command, out, resumes = JOBS[name]
        trial(name, command, Path(out), resumes)
