"""The GPU paths beside transformers, diffusers and trl. Random weights do as well as trained ones.

Each contestant is a process. All get ready at once, compiling included, and are then timed in turn.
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
    "tuning": ["fairdraw", "eager dpo", "eager supervised", "compiled dpo", "compiled supervised"],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("language", help="a Llama, such as HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("images", help="a DDPM checkpoint, such as google/ddpm-cifar10-32")
parser.add_argument("tuning", help="has instructions.jsonl and preferences-train.jsonl")
parser.add_argument("--parts", nargs="+", choices=CONTESTANTS, default=[*CONTESTANTS])
parser.add_argument("--no-peers", action="store_true")
args = parser.parse_args()

program = sys.executable, Path(__file__).with_name("gpu_contestants.py")
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
processes = {
    (part, name): subprocess.Popen([*program, json.dumps(vars(args)), part, *name.split()], **pipes)
    for part in args.parts
    for name in CONTESTANTS[part][: 1 if args.no_peers else None]
}
ready = [key for key, process in processes.items() if "ready\n" in process.stdout]
rates = {}
for part, name in ready:
    output = processes[part, name].communicate("go\n")[0].splitlines()
    for measure, rate in json.loads(output[-1] if output else "{}").items():
        print(f"      {part}, {measure}, {name}: {rate:,.6g}", flush=True)
        rates.setdefault((part, measure), {})[name] = rate
for (part, measure), found in rates.items():
    if "a second" in measure and (ours := found.pop("fairdraw", 0)) and found:
        ratio = ours / found[best := max(found, key=found.get)]
        verdict(f"{part}, {measure}, 2x the best peer", f"{ratio:.2f}x {best}", ratio >= 2)
assert len(ready) == len(processes) and not any(x.returncode for x in processes.values())
