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

from processes import measure, run
from verdicts import verdict

from fairdraw.files.hub import text_model_folder, weight_files

PARTS = ("diffusion", "runs", "tokens", "generation", "detection", "tuning", "tables", "labs")
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS = Path(os.__file__).read_text("utf-8").split()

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


# A command is a thin shell over its function. This times it once all that it imports is there.
IN_A_PROGRAM = """
import contextlib, importlib, io, sys, time
for name in sys.argv[1].split():
    importlib.import_module(name)
from fairdraw.cli.main import app
started = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()):
    app(sys.argv[2:], standalone_mode=False)
print(time.perf_counter() - started)
"""
IMPORTED = """
    fairdraw.diffusion fairdraw.language.tuning fairdraw.stats.tabular diffusers.models.unets
    huggingface_hub.hf_api matplotlib.figure numba scipy.special transformers.modeling_utils
"""


def show(*arguments):
    seconds, megabytes = run(*arguments)
    alone = float(measure(sys.executable, "-c", IN_A_PROGRAM, IMPORTED, *arguments, "--force")[2])
    figures = f"{seconds:6.1f} s, {alone:5.1f} s in a program, {megabytes:6.0f} MB"
    print(f"{figures}  {' '.join(map(str, arguments))}", flush=True)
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
    show("keygen", SMALL, "--out", "key")
    Path("page.txt").write_text(" ".join(random.choices(WORDS, k=500)))
    within(1, "one page", "detect", "page.txt", "--key", "key")
    for megabytes in (10, 100):
        with Path(f"{megabytes}MB.jsonl").open("w") as table:
            while table.tell() < megabytes * 1e6:
                print(json.dumps({"text": " ".join(random.choices(WORDS, k=500))}), file=table)
        show("detect", table.name, "--key", "key")


def runs():
    code = "import numpy as n; [n.save(f'{k}.npy', n.random.rand(k, 28, 28)) for k in (8, 80, 800)]"
    subprocess.run([sys.executable, "-c", code], check=True)
    run("train", "800.npy", "--out", "images", "--steps", 20)
    show("export", "images", "--out", "pipeline")
    for count in (8, 80):
        show("invert", "images", f"{count}.npy", "--out", f"noise-{count}.npy", "--steps", 20)
        show("evaluate", "images", "800.npy", "--count", count, "--measure", "quality,copying")
        show("calibrate", "images", "--steps", 4, "--noises", max(16, 2 * count), "--force")


def tokens():
    for megabytes in (5, 50):
        Path(f"{megabytes}MB.txt").write_text(
            " ".join(random.choices(WORDS, k=170_000 * megabytes))
        )
        for vocabulary in ("subwords", "characters"):
            options = "--steps", 5, "--vocabulary", vocabulary, "--force"
            show("train", f"{megabytes}MB.txt", "--out", "text", *options)
    for count in (4, 40):
        show("sample", "text", "--out", f"{count}.txt", "--count", count)
    for count in (100_000, 1_000_000):
        with Path(f"{count}.tsv").open("w") as table:
            table.write("source\ttarget\n")
            table.writelines(f"{n}\t{' '.join(str(7 * n))}\n" for n in range(count))
        show("train", table.name, "--out", "pairs", "--steps", 5, "--force")
    for count in (300, 3000):
        Path(f"{count}.csv").write_text("source\n" + "".join(f"{n}x\n" for n in range(count)))
        show("sample", "pairs", "--prompts", f"{count}.csv", "--out", f"answers-{count}.csv")


def tuning():
    for count in (8, 80):
        rows = (f"Tell me about the number {n}.,It comes after {n - 1}.\n" for n in range(count))
        Path(f"answers-{count}.tsv").write_text("prompt,completion\n" + "".join(rows))
        show("tune", SMALL, f"answers-{count}.tsv", "--out", "adapter", "--force")
    show("merge", "adapter", "--out", "merged")
    for adapter in ((), ("--adapter", "adapter")):
        show(
            "generate",
            SMALL,
            "1, 2, 3,",
            "--raw",
            "--max-tokens",
            200,
            "--temperature",
            0,
            "--draft",
            "none",
            *adapter,
        )


def tables():
    for count in (100, 1000):
        rows = (" ".join(random.choices(WORDS, k=20)) for _ in range(count))
        Path(f"{count}.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in rows))
        show("predict", JUDGE, f"{count}.jsonl", "--out", f"scored-{count}.csv")
    for count in (100_000, 1_000_000):
        with Path(f"rows-{count}.csv").open("w") as table:
            table.write("label,prediction\n")
            for row in range(count):
                value = random.random()
                table.write(f"{value + random.gauss(0, 0.1) if row < 300 else ''},{value}\n")
        show("estimate", table.name)
        show("plan", table.name, "--width", 0.01, "--out", f"plan-{count}.csv")
        show("conformal", table.name, "--out", f"sets-{count}.csv")


def labs():
    for name in ("diffusion", "speculative", "watermark", "inference"):
        seconds, megabytes = run("lab", name)
        verdict(f"lab {name} within 30 s", f"{seconds:.1f} s, {megabytes:.0f} MB", seconds <= 30)


within(0.3, "--help", "--help")
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for part in args.parts:
        globals()[part]()
