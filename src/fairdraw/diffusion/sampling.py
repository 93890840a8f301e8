"""`sample`: batches of samples from a sampler, into memory or onto disk."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion.loading import Source, as_model
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.randomness import MAX_SEED, Draws
from fairdraw.diffusion.samplers import Sampler, choose_sampler
from fairdraw.diffusion.solvers import Step, solve
from fairdraw.diffusion.trajectory import TrajectoryRecorder
from fairdraw.errors import UserError, require_between
from fairdraw.files.arrays import read_array
from fairdraw.files.outputs import Samples, check_output, write_samples
from fairdraw.files.scratch import chunks
from fairdraw.progress import Progress, Report, silent

DEFAULT_COUNT = 16
MAX_COUNT = 1_000_000_000

# Sees every step: (the samples' indices, the step's index, the step)
Watch = Callable[[range, int, Step], None]


@dataclass(frozen=True, eq=False)
class SampleResult:
    """`network_calls` is per sample. `samples` is None if they were written to a path."""

    count: int
    network_calls: int
    seconds: float
    sampler: str
    guidance: float
    seed: int
    samples: Samples | None


def sample_batches(
    sampler: Sampler,
    count: int,
    seed: int,
    *,
    label: str | int | None = None,
    noise: np.ndarray | None = None,
    batch_size: int | None = None,
    watch: Watch | None = None,
) -> Iterator[Samples]:
    """Yield `count` samples in batches. Sample i depends on the seed and on i, not on its batch."""
    model, batch_size = sampler.model, batch_size or sampler.model.batch_size
    names, counts = model.class_names, list(model.class_counts.values())
    chosen = None if label is None else model.class_index(label)
    for start in range(0, count, batch_size):
        draws = Draws(seed, range(start, min(count, start + batch_size)))
        fresh = (draws.normal(model.codec.shape, k).to(model.device) for k in itertools.count())
        first = next(fresh)
        if noise is not None:
            # Given noise may leave out the padding of an odd size.
            given = torch.tensor(noise[start : draws.indices.stop].astype(np.float32))
            first[tuple(map(slice, given.shape))] = given
        classes: Tensor | None = None
        if names:
            drawn = draws.classes(counts) if chosen is None else torch.full([len(first)], chosen)
            classes = drawn.to(model.device)
        steps = solve(sampler.denoiser, sampler.solver, first, classes, fresh.__next__)
        for index, step in enumerate(steps):
            if watch:
                watch(draws.indices, index, step)
        if not step.result.isfinite().all():
            raise UserError(
                f"{model.name} gave values that are not finite. Its weights may be damaged; "
                "otherwise try --precision float32 or a lower --guidance."
            )
        labels = [] if classes is None else [names[index] for index in classes.tolist()]
        yield Samples(model.codec.decode(step.result), labels)


def _checked_noise(source: np.ndarray | Source, model: Model, count: int | None) -> np.ndarray:
    if isinstance(source, np.ndarray):
        noise = source
    elif (path := Path(source).expanduser()).is_file():
        noise = read_array(path)
    else:
        raise UserError(f"There is no file {source}. Give --noise a .npy file.")
    shape = tuple(model.codec.data_shape)
    if noise.shape[1:] not in (shape, model.codec.shape) or noise.dtype.kind != "f":
        raise UserError(
            f"The noise is {noise.dtype} of shape {noise.shape}. {model.name} needs standard "
            f"normal floats of shape N×{'×'.join(map(str, shape))}."
        )
    if len(noise) < (count or 1):
        raise UserError(f"There are {len(noise)} noises, too few for {count or 1} samples.")
    if not all(np.isfinite(block).all() for _, block in chunks(noise[:count])):
        raise UserError("The noise holds values that are not finite. Give standard normal ones.")
    return noise[:count]


def sample(
    model: Model | Source,
    out: Source | None = None,
    *,
    count: int | None = None,
    steps: int | None = None,
    sampler: str = "auto",
    label: str | int | None = None,
    guidance: float | None = None,
    eta: float | None = None,
    variance: str | None = None,
    clip: bool | None = None,
    noise: np.ndarray | Source | None = None,
    trajectory: Source | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    force: bool = False,
    report: Report = silent,
) -> SampleResult:
    """Draw samples. `choose_sampler` describes the options from `steps` to `clip`.

    Args:
        model: A model, a run folder or a checkpoint's name.
        out: A folder, .png, .npy, .csv or .txt to stream to. Without it, they are returned.
        count: By default 16, or one for each given noise.
        label: The class of every sample. By default classes come in their training shares.
        noise: The standard normal starts, N×C×H×W or N×D, as an array or a .npy file.
        trajectory: A .png strip or a .gif to show how the first samples took shape.
        seed: By default a new one, which the result gives.
        force: Replace existing outputs.
    """
    require_between("--count", count, 1, MAX_COUNT)
    require_between("--batch-size", batch_size, 1, 1_000_000)
    require_between("--seed", seed, 0, MAX_SEED)
    model, seed = as_model(model), secrets.randbits(32) if seed is None else seed
    starts = None if noise is None else _checked_noise(noise, model, count)
    total = (count or DEFAULT_COUNT) if starts is None else len(starts)
    path = None if out is None else Path(out).expanduser()
    if path:
        check_output(path, total, model.codec.data_shape, force)
    chosen = choose_sampler(
        model, sampler, steps=steps, guidance=guidance, eta=eta, variance=variance, clip=clip
    )
    recorder = None
    if trajectory is not None:
        recorder = TrajectoryRecorder(Path(trajectory).expanduser(), chosen, path, force)

    def watch(indices: range, index: int, step: Step) -> None:
        if recorder:
            recorder.record(indices, index, step)
        done = indices.start + len(indices) * (index + 1) / chosen.steps
        report(Progress("Sampling", done / total))

    started, kept = time.monotonic(), None
    batches = sample_batches(
        chosen, total, seed, label=label, noise=starts, batch_size=batch_size, watch=watch
    )
    if path:
        write_samples(path, batches, total, model.codec.columns)
    else:
        parts = list(batches)
        classes = [name for part in parts for name in part.classes]
        kept = Samples(np.concatenate([part.values for part in parts]), classes)
    if recorder:
        recorder.save()
    seconds = time.monotonic() - started
    return SampleResult(total, chosen.steps, seconds, chosen.name, chosen.guidance, seed, kept)
