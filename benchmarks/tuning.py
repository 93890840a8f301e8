"""`fairdraw tune` beside trl: speed, peak memory and held-out quality. Each run is a process."""

import argparse
import json
import random
import sys
import tempfile
from itertools import product
from pathlib import Path

from processes import FAIRDRAW, measure
from verdicts import verdict

PARTS = ("speed", "large", "quality")
TARGETS = {"dpo": 2, "supervised": 1.5}
# The allocator settings that fairdraw gives itself.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(512 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
UNPADDED = ("--options", '{"pad_to_multiple_of": null}')

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="has instructions and preferences-{train,test}.jsonl")
parser.add_argument("text", type=Path, help="prose, from which long prompts are made")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--sizes", nargs="+", default=["135M", "360M"])
parser.add_argument("--lengths", nargs="+", default=["short", "long"])
parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
parser.add_argument("--methods", nargs="+", choices=TARGETS, default=TARGETS)
parser.add_argument("--settings", type=str.split, help="of tuning_peer.py, instead of a search")
args = parser.parse_args()

scratch = tempfile.TemporaryDirectory()
WORK, PROSE = Path(scratch.name), args.text.read_text("utf-8")


def read(name):
    return [json.loads(x) for x in (args.data / f"{name}.jsonl").read_text("utf-8").splitlines()]


def write(rows, name="table"):
    (path := WORK / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def drawn(method, count, characters=0):
    """Rows with distinct prompts, each after a passage of its own."""
    rows = read("preferences-train" if method == "dpo" else "instructions")
    rows = random.Random(1).sample([*{row["prompt"]: row for row in rows}.values()], count)
    passages = (PROSE[10_000 * index :][:characters] for index in range(count))
    return write(x | {"prompt": text + x["prompt"]} for x, text in zip(rows, passages, strict=True))


def model(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def ours(size, table, *options):
    command = "tune", model(size), table, "--out", WORK / "ours", "--force", "--epochs", 1
    _, megabytes, output = measure(FAIRDRAW, *command, "--json", *options)
    return json.loads(output), megabytes


def trl(size, table, *options):
    command = sys.executable, Path(__file__).with_name("tuning_peer.py"), model(size), table
    _, megabytes, output = measure(*command, *options, **ALLOCATOR)
    return json.loads(output.splitlines()[-1])["seconds"], megabytes


def best_settings(method):
    table, found = drawn(method, 8), {}

    def best_of(start, *changes):
        for options in ((*start, *change) for change in changes):
            found[options] = trl("135M", table, *options)[0]
            print(f"  trl, {method}, {' '.join(options)}: {found[options]:.1f} s", flush=True)
        return min(found, key=found.get)

    typed = best_of((), *(("--dtype", name) for name in args.precisions))
    best = best_of(typed, UNPADDED, ("--attention", "eager"), ("--at-once", "2"))
    return best_of(best, ("--compile",))


def speed():
    precision = ("--precision", *args.precisions) if len(args.precisions) == 1 else ()
    for method in args.methods:
        settings, target = args.settings or best_settings(method), TARGETS[method]
        for size, length in product(args.sizes, args.lengths):
            count, characters = (16, 0) if length == "short" else (8, 2000)
            table, name = drawn(method, count, characters), f"{method}, {size}, {length}"
            result, memory = ours(size, table, "--holdout", 0, *precision)
            seconds, their_memory = trl(size, table, *settings)
            ratio, rates = seconds / result["seconds"], (count / result["seconds"], count / seconds)
            measured = "{:.2f} against {:.2f} examples/s: {:.1f}x".format(*rates, ratio)
            verdict(f"{name}: {target}x trl", measured, ratio >= target)
            measured = f"{memory:,.0f} against {their_memory:,.0f} MB: {memory / their_memory:.2f}"
            if method == "dpo":
                verdict(f"{name}: half its memory", measured, memory <= their_memory / 2)
            else:
                print(f"      {name}, memory: {measured}")


def large():
    table = write({"text": PROSE[10_000 * index :][:6000]} for index in range(2))
    for precision in args.precisions:
        options = "--max-length", 1024, "--holdout", 0, "--precision", precision
        result, memory = ours("1.7B", table, *options)
        measured = f"{memory:,.0f} MB, {2048 / result['seconds']:.0f} tokens/s"
        verdict(f"1.7B at 1,024 tokens in {precision} within 12 GB", measured, memory < 12_000)


def quality():
    """trl gets our rate, and its own schedule. Both adapters are scored by the same code."""
    import numpy as np
    import torch

    from fairdraw.files.adapters import read_adapter
    from fairdraw.files.hub import text_model_folder
    from fairdraw.files.tokenizer import Tokenizer
    from fairdraw.language.tuning.examples import Encoder
    from fairdraw.language.tuning.held_out import compare
    from fairdraw.language.tuning.objectives import Preference, Supervised
    from fairdraw.language.tuning.rows import read_rows
    from fairdraw.language.tuning.scorers import load_scorer
    from fairdraw.nets import lora
    from fairdraw.stats import mean

    folder = text_model_folder(name := model("135M"))
    encoder = Encoder(
        tokenizer := Tokenizer(folder), [tokenizer.named_id("eos_token")], 2**20, 4096
    )

    def scores(check, source):
        scorer = load_scorer(name, folder, torch.device("cpu"), "float32")
        if source:
            lora.attach(scorer.module, (adapter := read_adapter(source)).layers, adapter.scale)
        return check.scores(scorer, lambda done: None)

    answers, pairs = (
        random.Random(0).sample(rows, len(rows))
        for rows in map(read, ("instructions", "preferences-train"))
    )
    for train, test in ((answers[:200], answers[300:]), (pairs[:200], read("preferences-test"))):
        examples, is_dpo = encoder.examples(read_rows(test))[0], "chosen" in train[0]
        check = Preference(examples, 512, 0.1) if is_dpo else Supervised(examples, 512)
        ours("135M", table := write(train), "--holdout", 0)
        rate = json.loads((WORK / "ours/plan.json").read_text())["plan"]["learning_rate"]
        options = "--dtype", args.precisions[-1], "--options", json.dumps({"learning_rate": rate})
        trl("135M", table, *options, "--out", WORK / "trl")
        before, *after = (scores(check, x) for x in (None, WORK / "ours", WORK / "trl"))
        for who, own in zip(("fairdraw", "trl"), after, strict=True):
            for key, x in compare(check, before, own).items():
                change = f"{x.before.estimate:.3f} to {x.after.estimate:.3f} ± {x.change.se:.3f}"
                print(f"      {type(check).__name__}, {who}, {key}: {change}")
        gaps = np.subtract(*(check.measures(own, before)["loss"] for own in after))
        design = {"clusters": [x.group.hex() for x in examples], "weights": check.weights()}
        gap = mean(gaps, 0 * gaps, [], lam=0, **design)
        measured = f"ours less trl's is {gap.estimate:+.4f} ± {gap.se:.4f}"
        verdict("held-out loss no worse", measured, gap.lower <= 0)


for part in args.parts:
    globals()[part]()
