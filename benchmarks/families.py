"""Every method on Fashion-MNIST: feature distance, bits per dimension, speed and obedience."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from judges import train_judge
from verdicts import verdict

from fairdraw.diffusion import evaluate, load_model, sample, train
from fairdraw.files import pictures
from fairdraw.files.datasets import read_dataset

NAMES = "T-shirt, pair of trousers, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot"
FORMS = ("a {}", "a photo of a {}", "this {} is for sale", "a grey {} on black")
UNSEEN_FORM = "a picture that shows one {}"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four IDX files")
parser.add_argument("out", type=Path, help="for runs, samples and reports; finished runs are kept")
parser.add_argument("--minutes", type=float, default=3, help="for each run; half for a VAE")
parser.add_argument("--count", type=int, default=300, help="of samples for each figure")
parser.add_argument("--only", nargs="+")
args = parser.parse_args()

classed = read_dataset(args.data)
test = read_dataset(args.data / "t10k-images-idx3-ubyte.gz")
plain, names = replace(classed, labels=None, class_names=()), NAMES.split(", ")
captions = tuple(FORMS[row % 4].format(names[x]) for row, x in enumerate(classed.labels))
RUNS = {
    "default": (plain, {}),
    "ddpm": (plain, {"recipe": "ddpm"}),
    "improved": (plain, {"recipe": "improved"}),
    "flow": (plain, {"method": "flow"}),
    "vae": (plain, {"method": "vae"}),
    "codes": (plain, {"method": "vae", "downscale": 4}),
    "latent": (plain, {"vae": args.out / "codes"}),
    "classes": (classed, {}),
    "captions": (replace(plain, captions=captions), {}),
}

bits, judge = {}, None
for name in args.only or RUNS:
    (data, options), run = RUNS[name], args.out / name
    if not run.exists():
        is_vae = options.get("method") == "vae"
        result = train(data, run, minutes=args.minutes / (1 + is_vae), **options)
        print(f"{name}: {result.steps:,} steps in {result.seconds:.0f} s", flush=True)
    model = load_model(run)
    drawn = sample(model, count=100, seed=0)
    pictures.grid(pictures.to_bytes(drawn.samples.values)).save(args.out / f"{name}.png")
    figures = [f"{10 * drawn.seconds:.2g} ms a sample ({drawn.sampler}, {drawn.network_calls})"]
    asked = {"latent": ["quality"], "classes": ["quality"], "captions": ["quality"]}
    common = {"training": plain, "force": True}
    found = evaluate(
        model, replace(test, labels=None, class_names=()) if name == "captions" else test,
        args.out / f"{name}.html", count=args.count,
        measures=asked.get(name, ["bound", "quality"]), **common,
    ).measures  # fmt: skip
    if name in ("default", "ddpm", "improved", "flow"):
        found |= evaluate(model, test, count=args.count // 10, measures=["ode"]).measures
    shown = (x for key, x in found.items() if not key.startswith(("prior", "denoising", "decoder")))
    print(name, *figures, *(f"{x.measure} {x.estimate:.3f} ± {x.se:.3f}" for x in shown), sep="; ")
    bits[name] = found.get("bits_per_dim")
    if name in ("classes", "captions"):
        judge = judge or train_judge(classed.values(np.s_[:30_000]), classed.labels[:30_000])
        requests = (
            {"label": label} if name == "classes" else {"prompt": UNSEEN_FORM.format(word)}
            for label, word in enumerate(names)
        )
        agreed = np.mean(
            [
                judge(sample(model, count=30, seed=label, **request).samples.values) == label
                for label, request in enumerate(requests)
            ]
        )
        real = np.mean(judge(test.values()) == test.labels)
        error = (agreed * (1 - agreed) / 300) ** 0.5
        measured = f"{agreed:.1%} ± {error:.1%}; it is right on {real:.1%} of real images"
        verdict(f"{name}: the classifier agrees with 80%", measured, agreed >= 0.8)

if bits.keys() >= {"default", "ddpm", "improved"}:
    hybrid, simple = bits["improved"].estimate, min(bits[x].estimate for x in ("default", "ddpm"))
    verdict(
        "the hybrid loss's bound is better", f"{hybrid:.2f} against {simple:.2f}", hybrid < simple
    )
    best = min(x.estimate for x in bits.values() if x)
    verdict("the best bound is 3.6 bits or less", f"{best:.2f}", best <= 3.6)
