"""Fashion-MNIST: 10 minutes of `fairdraw train` against 20 of diffusers' recipe, by KID."""

import argparse
from pathlib import Path

from diffusion_peers import train_with_diffusers
from verdicts import verdict

from fairdraw.diffusion import load_model, sample, train
from fairdraw.files import pictures
from fairdraw.files.datasets import read_dataset
from fairdraw.nets.features import ImageFeatures
from fairdraw.stats import kernel_distance

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four IDX files")
parser.add_argument(
    "out", type=Path, help="for both models and their samples; finished ones are kept"
)
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--samples", type=int, default=1000)
parser.add_argument("--peer-learning-rate", type=float, default=2e-3)
parser.add_argument("--peer-batch-size", type=int, default=16)
parser.add_argument("--peer-compiled", action=argparse.BooleanOptionalAction, default=True)
args = parser.parse_args()

data = read_dataset(args.data, use_classes=False)
ours, theirs = args.out / "fairdraw", args.out / "diffusers"
if not ours.exists():
    result = train(data, ours, minutes=args.minutes, device="cpu")
    print(f"fairdraw: {result.steps} steps in {result.seconds:.0f} s, calibration included")
if not theirs.exists():
    pipeline, steps = train_with_diffusers(
        data.examples,
        vars(load_model(ours).network.config),
        2 * 60 * args.minutes,
        args.peer_learning_rate,
        args.peer_batch_size,
        args.peer_compiled,
    )
    pipeline.save_pretrained(theirs)
    print(f"diffusers: {steps} steps of {args.peer_batch_size} in {2 * args.minutes:g} min")

features = ImageFeatures(side=112)
test = read_dataset(args.data / "t10k-images-idx3-ubyte.gz", use_classes=False).examples
real = features(test[: 2 * args.samples] / 127.5 - 1)


def distance(name, images):
    found = kernel_distance(features(images), real)
    pictures.grid(pictures.to_bytes(images[:100])).save(args.out / f"{name}.png")
    print(f"{name}: KID {found.estimate:.2f} ± {found.se:.2f}", flush=True)
    return found.estimate


def sampled(model, **options):
    return sample(model, count=args.samples, seed=0, **options).samples.values


distance("training images", data.examples[: args.samples] / 127.5 - 1)
default = distance("fairdraw, default sampler", sampled(ours))
distance("fairdraw, DDPM 100", sampled(ours, sampler="ddpm", steps=100))
# Our DDPM and DDIM steps equal diffusers' (see the tests), and run faster.
best = min(
    distance("diffusers, DDPM 100", sampled(theirs, sampler="ddpm", steps=100)),
    distance("diffusers, DDIM 30", sampled(theirs, sampler="ddim", steps=30)),
)
verdict("KID no worse in half the time", f"{default:.2f} against {best:.2f}", default <= best)
