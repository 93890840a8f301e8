"""Text generation beside transformers and a native llama.cpp, on SmolLM2."""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from diffusion_peers import HAS_BF16
from text_peers import (
    TEMPERATURE,
    Timing,
    encode,
    hub_name,
    llama_bench,
    llama_cpp,
    ours,
    stock,
    stock_generate,
    stock_model,
    tokenizer,
)
from transformers import AutoModelForCausalLM
from verdicts import verdict

from fairdraw.language import generate_many, load_model
from fairdraw.language.drafting import Drafts

PARTS = ("speculation", "plain", "useless", "batch")
TOKENS, TRIAL_TOKENS = 128, 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path, help="JSON Lines with `category` and `prompt`")
parser.add_argument("programs", type=Path, help="the folder of llama-server and llama-bench")
parser.add_argument("gguf", type=Path, help="has {135M,360M,1.7B}.gguf in F16, and 135M-q8.gguf")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--index", type=int, default=0, help="which prompt of each category")
args = parser.parse_args()

by_category = {}
for record in map(json.loads, args.prompts.read_text(encoding="utf-8").splitlines()):
    by_category.setdefault(record["category"], []).append(record["prompt"])
PROMPTS = {category: prompts[args.index] for category, prompts in by_category.items()}
SHORT = [prompt for prompt in PROMPTS.values() if len(prompt) < 600]
target = load_model(hub_name("1.7B"), draft=hub_name("135M"), device="cpu")
plain_target = replace(target, drafts=Drafts())


def total(timings):
    return Timing(*np.sum(timings, axis=0))


def rate(timing):
    return timing.tokens / timing.seconds


def trial(name, run):
    run(SHORT[0], 4, 0)
    speed = rate(total([run(prompt, TRIAL_TOKENS, 0) for prompt in SHORT[:3]]))
    print(f"trial, {name}: {speed:.1f} tokens/s", flush=True)
    return speed


def race(contestants, prompts):
    """All take turns on each prompt, so that they meet the same moods of the machine."""
    timings = {name: [] for name in contestants}
    for seed, (label, prompt) in enumerate(prompts):
        for name, run in contestants.items():
            timings[name].append(run(prompt, TOKENS, seed))
        speeds = (f"{rate(own[-1]):6.1f}" for own in timings.values() if own[-1].tokens)
        print(f"  {label:16}", *speeds, flush=True)
    totals = {name: total(own) for name, own in timings.items()}
    for name, own in totals.items():
        line = f"{name}: {rate(own):.1f} tokens/s over {own.tokens:.0f}"
        line += f"; prompts at {own.prompt_tokens / own.prompt_seconds:.0f} tokens/s"
        line += f"; {own.accepted / own.drafted:.0%} of drafts accepted" if own.drafted else ""
        print(line + (f"; {own.tokens / own.passes:.2f} a pass" if own.passes else ""))
    return list(totals.values())


def compare(goal, least, mine, theirs):
    verdict(goal, f"{mine:.1f} against {theirs:.1f}: {mine / theirs:.2f}x", mine / theirs >= least)


def best_transformers():
    several = torch.bfloat16 if HAS_BF16 else torch.float32  # the faster over several tokens
    candidates = {
        "float32": stock(torch.float32),
        "bfloat16": stock(torch.bfloat16),
        f"{several}, assisted": stock(several, assistant=True),
        f"{several}, prompt lookup": stock(several, prompt_lookup_num_tokens=5),
        "bfloat16, compiled": stock(torch.bfloat16, compiled=True, max_cache_len=1280),
    }
    name = max(candidates, key=lambda name: trial(f"transformers {name}", candidates[name]))
    return name, candidates[name]


def best_llama_flags(gguf):
    def flags(*, most=5, least_sure=0, sampling="probabilistic", kinds="draft-simple", flash="on"):
        return [
            "-md", args.gguf / "135M-q8.gguf", "--spec-type", kinds, "-fa", flash,
            "--spec-draft-n-max", most, "--spec-draft-p-min", least_sure,
            "--spec-draft-sampling", sampling,
        ]  # fmt: skip

    def speed(settings):
        with llama_cpp(args.programs, gguf, *flags(**settings)) as run:
            return trial(f"llama.cpp {settings}", run)

    best, fastest = {}, speed({})
    changes = [{"flash": "off"}, {"most": 3}, {"most": 7}, {"least_sure": 0.4}]
    for change in [*changes, {"sampling": "greedy"}, {"kinds": "ngram-simple,draft-simple"}]:
        if (found := speed(best | change)) > fastest:
            best, fastest = best | change, found
    return best, flags(**best)


def speculation():
    gguf = args.gguf / "1.7B.gguf"
    (name, transformers), (settings, flags) = best_transformers(), best_llama_flags(gguf)
    with ExitStack() as servers:
        mine, theirs, llama_plain, llama_drafted = race(
            {
                "fairdraw": ours(target),
                f"transformers {name}": transformers,
                "llama.cpp": servers.enter_context(llama_cpp(args.programs, gguf)),
                f"llama.cpp {settings}": servers.enter_context(
                    llama_cpp(args.programs, gguf, *flags)
                ),
            },
            PROMPTS.items(),
        )
    compare("3x transformers' best", 3, rate(mine), rate(theirs))
    compare("2x llama.cpp, plain", 2, rate(mine), rate(llama_plain))
    compare("ahead of llama.cpp's speculation (goal 2x)", 1, rate(mine), rate(llama_drafted))
    wide = total([stock(torch.float32)(prompt, 1, 0) for prompt in PROMPTS.values()])
    speeds = (each.prompt_tokens / each.prompt_seconds for each in (mine, wide))
    compare("prompts, the draft's reading included, as fast as transformers in float32", 1, *speeds)


def plain():
    prompt = "Write a long story about a lighthouse keeper."
    for size in ("135M", "360M", "1.7B"):
        model = (
            plain_target
            if size == "1.7B"
            else load_model(hub_name(size), draft="none", device="cpu")
        )
        run, mine, theirs = ours(replace(model, end_tokens=frozenset())), [], []
        for seed in range(3):
            mine.append(rate(timing := run(prompt, TOKENS, seed)))
            theirs.append(
                llama_bench(args.programs, args.gguf / f"{size}.gguf", timing.prompt_tokens, TOKENS)
            )
        compare(f"plain at {size}, 90% of llama.cpp", 0.9, *map(statistics.median, (mine, theirs)))


def useless():
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(
            stock_model("135M", torch.bfloat16).config
        ).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        random = load_model(hub_name("1.7B"), draft=folder, lookup=False, device="cpu")
    contestants = {"random draft": ours(random), "no draft": ours(plain_target)}
    totals = race(contestants, [("", prompt) for prompt in SHORT[:4]])
    compare("a draft of random weights, 90% of none", 0.9, *map(rate, totals))


def batch():
    """Whole calls, prompts included. No text ends early, which would idle transformers' rows."""
    prompts, endless = SHORT[:8], replace(target, end_tokens=frozenset())
    started = time.perf_counter()
    list(generate_many(endless, prompts, temperature=TEMPERATURE, max_tokens=TOKENS, seed=0))
    mine, theirs = len(prompts) * TOKENS / (time.perf_counter() - started), []
    for dtype in (torch.float32, torch.bfloat16):
        stock_generate(model := stock_model("1.7B", dtype), encode(prompts[:1]), 2, 0)
        started = time.perf_counter()
        stock_generate(model, encode(prompts), TOKENS, 0, min_new_tokens=TOKENS)
        theirs.append(len(prompts) * TOKENS / (time.perf_counter() - started))
        print(f"transformers {dtype}, batch of 8: {theirs[-1]:.1f} tokens/s", flush=True)
    compare("a batch of 8, 2x transformers' best", 2, mine, max(theirs))


for part in args.parts:
    globals()[part]()
