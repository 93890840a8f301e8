"""One contestant of gpu.py. Each part gives its jobs: by name, what to call and its count."""

import json
import random
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from fairdraw import diffusion, language

args, part, who, *case = SimpleNamespace(**json.loads(sys.argv[1])), *sys.argv[2:]
scratch = tempfile.TemporaryDirectory()
WORK, TOKENS, CALLS, STEPS, EXAMPLES = Path(scratch.name), 128, 10, 100, 96
PROMPT = "Write a long story about a lighthouse keeper who collects maps."


def generation():
    """At temperature 0.8, with no draft and no early end. The prompt's reading is included."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sizes = [*map(int, case)] or [1, 8, 64]
    if who == "fairdraw":
        model = replace(language.load_model(args.language, draft="none"), end_tokens=frozenset())

        def run(size):
            options = {"temperature": 0.8, "max_tokens": TOKENS, "raw": True, "batch_size": size}
            list(language.generate_many(model, [PROMPT] * size, **options))

    else:
        model = AutoModelForCausalLM.from_pretrained(args.language, dtype="bfloat16").cuda()
        encode = partial(AutoTokenizer.from_pretrained(args.language), return_tensors="pt")
        options = {"do_sample": True, "temperature": 0.8, "top_k": 0, "eos_token_id": None}
        options["cache_implementation"] = "static" if who == "compiled" else None

        def run(size):
            inputs = encode([PROMPT] * size).to("cuda")
            assert model.generate(**inputs, max_new_tokens=TOKENS, **options).shape[1] > TOKENS

    return {f"tokens a second in batches of {n}": (partial(run, n), n * TOKENS) for n in sizes}


def sampling():
    """At equal network calls, which leaves out what our solver gains."""
    count = 2048
    if who == "fairdraw":
        options = {"count": count, "steps": CALLS, "sampler": "multistep"}
        return {
            f"images a second{' in ' + precision if precision else ''}": (
                partial(diffusion.sample, diffusion.load_model(args.images, **more), **options),
                count,
            )
            for precision, more in (("", {}), ("float16", {"precision": "float16"}))
        }
    from diffusers import DDPMPipeline, UniPCMultistepScheduler
    from diffusion_peers import run_scheduler, stock_network

    pipeline = DDPMPipeline.from_pretrained(args.images)
    network = stock_network(pipeline.unet.cuda(), torch.float16, who == "compiled")
    scheduler, config = UniPCMultistepScheduler(), pipeline.unet.config
    shape = 512, config.in_channels, config.sample_size, config.sample_size

    def run():
        for _ in range(count // shape[0]):
            noise = torch.randn(shape, device="cuda")
            run_scheduler(lambda x, t: network(x, t.cuda()), scheduler, CALLS, noise).cpu()

    return {"images a second": (run, count)}


def training():
    """Steps of 128 images of 32×32 on the `medium` network. Saving is left out."""
    from fairdraw.diffusion import planning
    from fairdraw.diffusion.objective import objective_for
    from fairdraw.training.loop import Trainer
    from fairdraw.training.plan import Plan

    images = np.random.default_rng(0).integers(256, size=(5000, 3, 32, 32), dtype=np.uint8)
    data = planning.read_data(images, {})
    description = planning.describe_run(data, None, torch.device("cuda"), {}, None, 10**6)
    model = diffusion.Model.from_description(description)
    if who == "fairdraw":
        objective, plan = objective_for(model, data), Plan(**description["plan"])
        steps = Trainer(model.network.cuda(), objective, plan).updates()
    else:
        from diffusers import UNet2DModel
        from diffusion_peers import training_steps

        unet = UNet2DModel(**vars(model.network.config)).cuda()
        steps = training_steps(unet, images, 128, who == "compiled", lambda step: 1e-4)
    return {"images a second": (lambda: [next(steps) for _ in range(STEPS)], 128 * STEPS)}


def tuning():
    """One epoch at rank 8 and 8 examples a step, reference scores included."""
    name = "preferences-train" if part == "dpo" else "instructions"
    rows = map(json.loads, Path(args.tuning, f"{name}.jsonl").read_text("utf-8").splitlines())
    rows = random.Random(1).sample([*{row["prompt"]: row for row in rows}.values()], EXAMPLES)
    if who == "fairdraw":
        from fairdraw.language.tuning import tune

        def run():
            return tune(args.language, rows, WORK, epochs=1, holdout=0, force=True).seconds

    else:
        from tuning_peer import make_trainer

        options = {"per_device_train_batch_size": 8, "use_cpu": False, "disable_tqdm": True}
        settings = "bfloat16", "sdpa", who == "compiled", options
        run = make_trainer(args.language, rows, WORK, *settings).train
    return {"examples a second": (run, EXAMPLES)}


def rate(run, count):
    """A job that returns seconds has timed itself, without loading its model."""
    started, own = time.perf_counter(), run()
    torch.cuda.synchronize()
    return count / (own if isinstance(own, float) else time.perf_counter() - started)


jobs = globals().get(part, tuning)()
for job in jobs.values():
    rate(*job)
torch.cuda.empty_cache()
print("\nready", flush=True)
input()
torch.cuda.reset_peak_memory_stats()
found = {name: max(rate(*job) for _ in range(1 + (who != "eager"))) for name, job in jobs.items()}
print(f"\n{json.dumps(found | {'peak MB': torch.cuda.max_memory_allocated() / 1e6})}")
