"""Whole commands, start-up included: seconds and peak memory, on usual and tenfold inputs."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google/ddpm-cifar10-32")
args = parser.parse_args()

# In a process of its own, since a child's peak memory starts from its parent's.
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


def run(*arguments):
    command = [Path(sys.executable).with_name("fairdraw"), *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def show(*arguments):
    seconds, megabytes = run(*arguments)
    print(f"{seconds:6.1f} s {megabytes:6.0f} MB  {' '.join(map(str, arguments))}", flush=True)


seconds = statistics.median(run("--help")[0] for _ in range(9))
print(f"{'met ' if seconds <= 0.3 else 'MISS'}  --help within 0.3 s: {seconds:.2f} s")
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    subprocess.run([sys.executable, "-c", MAKE_DATA], check=True)
    for data in ("photos-200", "photos-2000", "table-100000.csv", "table-1000000.csv"):
        show("train", data, "--out", "run", "--steps", 20, "--force")
    for count in (10_000, 100_000):
        show("sample", "run", "--out", f"{count}.csv", "--count", count)
    for count in (1, 64, 640):
        show("sample", args.model, "--out", count, "--count", count, "--steps", 6)
