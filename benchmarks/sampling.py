"""The calibrated solver against the best diffusers scheduler at each number of network calls."""

import argparse
import os
import statistics
import tempfile
import time
from functools import cache

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, UNet2DModel
from diffusion_peers import HAS_BF16, run_scheduler, scheduler_candidates, stock_network
from verdicts import verdict

from fairdraw.diffusion import calibrate, load_model, sample
from fairdraw.nets.features import ImageFeatures

OUR_CALLS = (6, 10)
PEER_CALLS = (6, 10, 12, 18, 20)
PEER_BATCH = 16  # faster for diffusers than 4 or 32
CIFAR, CIFAR_TARGETS = "google/ddpm-cifar10-32", {6: 0.039, 10: 0.013}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default=CIFAR, help="a checkpoint or run without classes")
parser.add_argument("--noises", type=int, default=64)
parser.add_argument("--seed", type=int, default=2028)
parser.add_argument("--no-timing", action="store_true")
args = parser.parse_args()

fresh_cache = tempfile.TemporaryDirectory()
os.environ["FAIRDRAW_CACHE"] = fresh_cache.name
model = load_model(args.model, device="cpu")
model.calibrations = None
generator = torch.Generator().manual_seed(args.seed)
noise = torch.randn(args.noises, *model.codec.shape, generator=generator)
signal = 1 / (1 + model.schedule.sigmas**2)
SCHEDULE = {
    "trained_betas": (1 - signal / np.append(1, signal[:-1])).tolist(),
    "num_train_timesteps": len(signal),
    "prediction_type": model.target,
}


def with_se(values):
    return f"{values.mean():.4f} ± {values.std() / len(values) ** 0.5:.4f}"


@torch.no_grad()
def converged():
    """diffusers' third-order solver on about 120 whole time steps, evenly spaced in log σ."""
    levels = np.geomspace(model.schedule.sigmas[-1], model.schedule.sigmas[0], 135)
    times = sorted({round(model.schedule.time_at(level)) for level in levels}, reverse=True)
    solver = DPMSolverMultistepScheduler(solver_order=3, **SCHEDULE)
    solver.set_timesteps(timesteps=times)
    state = noise
    for step in solver.timesteps:
        output = torch.cat([model.network(part, step[None]) for part in state.split(32)])
        state = solver.step(output, step, state).prev_sample
    return state.clamp(-1, 1)


def errors(images):
    return (images - reference[: len(images)]).flatten(1).square().mean(1).sqrt()


def peer(name, calls, starts, network=model.network):
    """By default on our network, which gives diffusers' float32 outputs sooner."""
    kind, options = scheduler_candidates()[name]
    scheduler = kind(**SCHEDULE, **options)
    return torch.cat(
        [run_scheduler(network, scheduler, calls, part) for part in starts.split(PEER_BATCH)]
    )


def ours(calls, sampler="calibrated", count=None):
    result = sample(model, noise=noise[:count].numpy(), steps=calls, sampler=sampler)
    return torch.tensor(result.samples.values)


@cache
def peer_images(name, calls, count):
    return peer(name, calls, noise[:count]).nan_to_num(9)


def best_peers(names, calls, count, keep):
    return sorted(names, key=lambda name: errors(peer_images(name, calls, count)).mean())[:keep]


def sharpness(images):
    """The mean absolute difference of neighbouring pixels, over the converged samples'."""

    def edges(each):
        return sum(each.diff(dim=axis).abs().mean((1, 2, 3)) for axis in (2, 3))

    return (edges(images).mean() / edges(reference).mean()).item()


def images_per_second(contestants, rounds):
    """Medians over rounds in which all take turns, after one to warm up."""
    seconds = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name, run in contestants.items():
            started = time.perf_counter()
            count = len(run())
            seconds[name].append((time.perf_counter() - started) / count)
    return {name: 1 / statistics.median(each[1:]) for name, each in seconds.items()}


def fastest_stock_network():
    def build(dtype, compiled):
        unet = UNet2DModel(**vars(model.network.config))
        unet.load_state_dict(model.network.state_dict())
        return stock_network(unet, dtype, compiled)

    dtype = torch.bfloat16 if HAS_BF16 else torch.float32
    settings = dict.fromkeys([(torch.float32, False), (dtype, False), (dtype, True)])
    networks = {f"{kind}, compiled={flag}": build(kind, flag) for kind, flag in settings}
    inputs = noise[:PEER_BATCH], torch.tensor([500.0])
    passes = {name: lambda n=network: n(*inputs) for name, network in networks.items()}
    with torch.no_grad():
        rates = images_per_second(passes | {"fairdraw": lambda: model.network(*inputs)}, 3)
    for name, rate in rates.items():
        print(f"network, {name}: {1000 / rate:.2f} ms per image")
    return networks[max(networks, key=rates.get)]


for calls in OUR_CALLS:
    (fit,) = calibrate(model, calls)
    verdict(f"calibrating {calls} calls within 180 s", f"{fit.seconds:.0f} s", fit.seconds <= 180)

reference = converged()
print(
    "the reference, against our multistep solver at 64 calls:",
    with_se(errors(ours(64, "multistep", 16))),
)
shortlist = {n for calls in (6, 12, 20) for n in best_peers(scheduler_candidates(), calls, 8, 2)}
best = {}
for calls in PEER_CALLS:
    (name,) = best_peers(best_peers(sorted(shortlist), calls, 16, 2), calls, args.noises, 1)
    best[calls] = name, peer_images(name, calls, args.noises)
    print(f"diffusers, {calls} calls, {name}: error {with_se(errors(best[calls][1]))}", flush=True)
for calls in (*OUR_CALLS, 20):
    print(f"uncalibrated, {calls} calls: error {with_se(errors(ours(calls, 'multistep')))}")

features = ImageFeatures(device="cpu")
reference_features = features(reference.numpy())
stock = None if args.no_timing else fastest_stock_network()
for calls in OUR_CALLS:
    images, twice = ours(calls), best[2 * calls][1]
    error = errors(images).mean()
    goal = CIFAR_TARGETS[calls] if args.model == CIFAR else errors(twice).mean()
    verdict(f"error at {calls} calls ≤ {goal:.4f}", with_se(errors(images)), error <= goal)
    sharp = sharpness(images)
    measured = f"{sharp:.3f} (diffusers at {2 * calls}: {sharpness(twice):.3f})"
    verdict("  sharpness within 2% of converged", measured, abs(sharp - 1) <= 0.02)
    near, peer_near = (
        np.linalg.norm(features(each.numpy()) - reference_features, axis=1)
        for each in (images, twice)
    )
    measured = f"{with_se(near)} against {with_se(peer_near)}"
    verdict(
        f"  DINOv2 distance ≤ diffusers' at {2 * calls}", measured, near.mean() <= peer_near.mean()
    )
    if stock:
        # diffusers gets the most calls at which it is still less accurate: the ratio is a floor.
        behind = max((n for n in PEER_CALLS if errors(best[n][1]).mean() >= error), default=6)
        rates = images_per_second(
            {
                "ours": lambda calls=calls: ours(calls, count=32),
                "theirs": lambda n=behind: peer(best[n][0], n, noise[:32], stock),
            },
            rounds=2,
        )
        ratio = rates["ours"] / rates["theirs"]
        measured = (
            f"{rates['ours']:.2f} against {rates['theirs']:.2f} at {behind} calls: {ratio:.2f}x"
        )
        verdict("  images per second at equal error ≥ 2x (goal 3x)", measured, ratio >= 2)
