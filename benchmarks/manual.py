"""Every command of the README and the docs, on made-up data. Only their budgets are cut."""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import soundfile
from PIL import Image
from processes import FAIRDRAW
from verdicts import verdict

from fairdraw.diffusion import mel_spectrogram

ROOT = Path(__file__).parents[1]
BUDGETS = {"train": "--steps 3", "evaluate": "--count 8", "generate": "--max-tokens 100"}
rng = np.random.default_rng(0)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "pages", nargs="*", type=Path, default=[ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
)
pages = [page.resolve() for page in parser.parse_args().pages]


def picture(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((16, 16)).save(path)


def make_inputs():
    for folder in ("photos", "my-photos", "other-photos", "test-photos", "faces", "sketches"):
        for index in range(12):
            picture(f"{folder}/{('cats', 'dogs')[index % 2]}/{index}.png")
    for name in ("photo.jpg", "cat.png", "captioned-photos/0.png", "captioned-photos/1.png"):
        picture(name)
    Image.fromarray(255 * np.tri(16, dtype=np.uint8)).save("hole.png")
    for name in (
        "speech.wav",
        "recordings/a.wav",
        "test-recordings/a.wav",
        "test-recordings/b.wav",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        soundfile.write(name, 0.3 * np.sin(np.arange(44_100) * rng.uniform(0.03, 0.1)), 22_050)
    for name in ("plays.txt", "held-out.txt", "notes/one.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text((ROOT / "docs/tokens.md").read_text("utf-8"), "utf-8")
    words, good = ["fair", "draw", "fairdraw", "dwarf"] * 5, rng.random(5000) < 0.5
    asked = {"prompt": [f"Name a {word}." for word in words[:4]]}
    tables = {
        "captioned-photos/metadata.csv": {
            "file_name": ["0.png", "1.png"],
            "text": ["a boot", "a hat"],
        },
        "birds.csv": {"species": ["owl", "tit"] * 10, "mass": rng.random(20)},
        "wishes.csv": asked,
        "questions.csv": asked,
        "answers.csv": asked | {"completion": words[:4]},
        "new-words.csv": {"source": words},
        "reviews.csv": {
            "text": [
                f"Number {n % 50} is {'lovely' if x else 'awful'}." for n, x in enumerate(good)
            ],
            "human": [int(x) if n < 50 else None for n, x in enumerate(good)],
            "judge": good + rng.normal(0, 0.3, len(good)),
        },
    }
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(name)
    pl.DataFrame(asked | {"chosen": words[:4], "rejected": words[1:5]}).write_ndjson("pairs.jsonl")
    for name in ("words.tsv", "test-words.tsv"):
        pl.DataFrame({"source": words, "target": [" ".join(x) for x in words]}).write_csv(
            name, separator="\t"
        )


def do_the_readers_part(line):
    """What a page leaves to its reader before this line."""
    if "mel.npy" in line:
        np.save("mel.npy", mel_spectrogram("vocoder", "speech.wav"))
    if "estimate pilot.csv" in line:
        pl.read_csv("pilot.csv").with_columns(
            label=pl.col("text").str.contains("lovely")
        ).write_csv("pilot.csv")
    if line.startswith("fairdraw evaluate vocoder"):
        run("fairdraw train recordings --out vocoder")
    if re.match(r"fairdraw (sample|evaluate) run", line) and not Path("run").exists():
        run("fairdraw train photos --out run")
    if (
        (out := re.search(r"--out (\S+)", line))
        and "--resume" not in line
        and Path(out[1]).is_dir()
    ):
        shutil.rmtree(out[1])


def run(line):
    command, _, redirected = re.sub(r"\s+#.*", "", line).partition(" > ")
    name = re.search(r"fairdraw (?:-- )?(\w+)", command)[1]
    if name == "train":
        command = re.sub(r" --(minutes|steps) \d+", "", command)
    if name in BUDGETS and BUDGETS[name].split()[0] not in command:
        command += f" {BUDGETS[name]}"
    started, command = time.monotonic(), command + f" > {redirected}" * bool(redirected)
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    outcome = done.stderr[-400:] if done.returncode else f"{time.monotonic() - started:.0f} s"
    verdict(" ".join(command.split()), outcome, not done.returncode)


with tempfile.TemporaryDirectory() as folder:
    os.environ |= {
        "PATH": f"{FAIRDRAW.parent}:{os.environ['PATH']}",
        "FAIRDRAW_CACHE": f"{folder}/cache",
    }
    for page in pages:
        os.chdir(tempfile.mkdtemp(dir=folder))
        make_inputs()
        if page.name == "generation.md":
            Path("answers.csv").unlink()
        script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
        # Those that listen never end, and have tests of their own.
        for line in re.findall(
            r"^(?:fairdraw (?!serve|explore)|torchrun).*", script.replace("\\\n", ""), re.M
        ):
            do_the_readers_part(line)
            run(line)
