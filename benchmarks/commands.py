"""Whole commands, start-up included: seconds and peak memory, on usual and tenfold inputs."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import run
from verdicts import verdict

from fairdraw.files.hub import text_model_folder, weight_files

PARTS = ("diffusion", "generation", "detection")
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google/ddpm-cifar10-32")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
args = parser.parse_args()

MAKE_DATA = """
import numpy as np, pathlib, polars, PIL.Image
rng = np.random.default_rng(0)
for count in (200, 2000):
    pathlib.Path(f"photos-{count}").mkdir()
    for index in range(count):
        blobs = PIL.Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
        blobs.resize((1024, 768)).save(f"photos-{count}/{index}.jpg")
for count in (100_000, 1_000_000):
    polars.DataFrame(rng.normal(size=(count, 8))).write_csv(f"table-{count}.csv")
"""


def show(*arguments):
    seconds, megabytes = run(*arguments)
    print(f"{seconds:6.1f} s {megabytes:6.0f} MB  {' '.join(map(str, arguments))}", flush=True)
    return megabytes


def within(limit, name, *arguments):
    seconds = statistics.median(run(*arguments)[0] for _ in range(5))
    verdict(f"{name} within {limit} s", f"{seconds:.2f} s", seconds <= limit)


def diffusion():
    subprocess.run([sys.executable, "-c", MAKE_DATA], check=True)
    for data in ("photos-200", "photos-2000", "table-100000.csv", "table-1000000.csv"):
        show("train", data, "--out", "run", "--steps", 20, "--force")
    for count in (10_000, 100_000):
        show("sample", "run", "--out", f"{count}.csv", "--count", count)
    for count in (1, 64, 640):
        show("sample", args.model, "--out", count, "--count", count, "--steps", 6)


def generation():
    run("generate", SMALL, "Hello", "--max-tokens", 1)  # compiles, if need be
    within(4, "the first token at 135M", "generate", SMALL, "Hello", "--max-tokens", 1)
    story = "Write a long story.", "--max-tokens", 128, "--seed", 0
    for models, draft in (([SMALL], "lookup"), ([LARGE, SMALL], SMALL)):
        files = [file for name in models for file in weight_files(text_model_folder(name))]
        share = show("generate", models[0], *story, "--draft", draft) / sum(
            file.stat().st_size / 1e6 for file in files
        )
        verdict("  peak memory under 1.5x the checkpoints", f"{share:.2f}x", share < 1.5)
    for count in (16, 160):
        rows = (f"Tell me about the number {number}.\n" for number in range(count))
        Path(f"{count}.csv").write_text("prompt\n" + "".join(rows))
        show(
            "generate",
            SMALL,
            "--prompts",
            f"{count}.csv",
            "--out",
            f"{count}.jsonl",
            "--max-tokens",
            32,
        )


def detection():
    words = Path(os.__file__).read_text("utf-8").split()
    show("keygen", SMALL, "--out", "key")
    Path("page.txt").write_text(" ".join(random.choices(words, k=500)))
    within(1, "one page", "detect", "page.txt", "--key", "key")
    for megabytes in (10, 100):
        with Path(f"{megabytes}MB.jsonl").open("w") as table:
            while table.tell() < megabytes * 1e6:
                print(json.dumps({"text": " ".join(random.choices(words, k=500))}), file=table)
        show("detect", table.name, "--key", "key")


within(0.3, "--help", "--help")
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for part in args.parts:
        globals()[part]()
