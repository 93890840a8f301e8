"""The GPU paths beside transformers, diffusers and trl. Random weights serve for timing.

Each contestant is a process. Those of a part get ready at once, compiling included, and are then
timed in turn. At 1.7B they need most of an 80 GB card.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from verdicts import verdict

CONTESTANTS = {
    "generation": ["fairdraw", "eager", "compiled 1", "compiled 8", "compiled 64"],
    "sampling": ["fairdraw", "eager", "compiled"],
    "training": ["fairdraw", "eager", "compiled"],
    "dpo": ["fairdraw", "eager", "compiled"],
    "supervised": ["fairdraw", "eager", "compiled"],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("language", help="a Llama, such as HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("images", help="a DDPM checkpoint, such as google/ddpm-cifar10-32")
parser.add_argument("tuning", help="has instructions.jsonl and preferences-train.jsonl")
parser.add_argument("--parts", nargs="+", choices=CONTESTANTS, default=[*CONTESTANTS])
args = parser.parse_args()


def race(part):
    program = sys.executable, Path(__file__).with_name("gpu_contestants.py"), json.dumps(vars(args))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = {
        x: subprocess.Popen([*program, part, *x.split()], **pipes) for x in CONTESTANTS[part]
    }
    assert all("ready\n" in process.stdout for process in processes.values())
    rates = {}
    for name, process in processes.items():
        for measure, rate in json.loads(process.communicate("go\n")[0].splitlines()[-1]).items():
            print(f"      {part}, {measure}, {name}: {rate:,.6g}", flush=True)
            rates.setdefault(measure, {})[name] = rate
    for measure, found in rates.items():
        if "a second" in measure and (ours := found.pop("fairdraw")) and found:
            ratio = ours / found[best := max(found, key=found.get)]
            verdict(f"{part}, {measure}, 2x the best peer", f"{ratio:.2f}x {best}", ratio >= 2)


for part in args.parts:
    race(part)
