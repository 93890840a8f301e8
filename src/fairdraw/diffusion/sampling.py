"""`sample`: batches of samples from a sampler, into memory or onto disk."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion.editing import Edit, Given
from fairdraw.diffusion.loading import Source, as_model
from fairdraw.diffusion.model import Model, Request
from fairdraw.diffusion.randomness import MAX_SEED, Draws
from fairdraw.diffusion.samplers import Sampler, choose_sampler
from fairdraw.diffusion.solvers import Step, solve
from fairdraw.diffusion.trajectory import TrajectoryRecorder
from fairdraw.errors import UserError, require_between
from fairdraw.files.arrays import read_array
from fairdraw.files.outputs import Samples, check_output, write_samples
from fairdraw.files.prompts import PromptTable
from fairdraw.files.scratch import chunks
from fairdraw.progress import Progress, Report, silent
from fairdraw.training import team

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
    asked: Request | None = None,
    noise: np.ndarray | None = None,
    batch_size: int | None = None,
    watch: Watch | None = None,
) -> Iterator[Samples]:
    """Yield `count` samples in batches. Sample i depends on the seed and on i, not on its batch.

    The samples get the conditions `asked`, which `Model.request` makes, in turn.
    """
    model, helpers = sampler.model, team.current()
    size = min(batch_size or model.batch_size, -(-count // helpers.size))
    asked, usual = asked or model.request(label, None), model.repertoire()

    def draw(start: int) -> Samples:
        draws, own = Draws(seed, range(start, min(count, start + size))), None
        if asked:
            own = asked.take([index % len(asked.names) for index in draws.indices])
        elif usual:
            own = usual[0].take(draws.classes(usual[1]).tolist())
        given = None if noise is None else noise[start : draws.indices.stop]
        return Samples(_draw_batch(sampler, draws, own, given, watch), own.names if own else [])

    return helpers.spread(range(0, count, size), draw)


def _draw_batch(
    sampler: Sampler,
    draws: Draws,
    asked: Request | None,
    noise: np.ndarray | None,
    watch: Watch | None,
) -> np.ndarray:
    model, codec, denoiser = sampler.model, sampler.model.codec, sampler.denoiser
    fresh = (draws.normal(codec.shape, k).to(model.device) for k in itertools.count())
    first = next(fresh)
    if noise is not None:
        # Given noise may leave out the padding of an odd size.
        first[tuple(map(slice, noise.shape))] = torch.tensor(noise.astype(np.float32))
    if edit := sampler.edit and sampler.edit.part(draws.indices):
        first, denoiser = (
            edit.start(codec, first, sampler.solver.sigmas[0]),
            edit.steering(denoiser, codec),
        )
    conditions = asked.conditions.to(model.device) if asked else None
    for index, step in enumerate(
        solve(denoiser, sampler.solver, first, conditions, fresh.__next__)
    ):
        if watch:
            watch(draws.indices, index, step)
    if not step.result.isfinite().all():
        raise UserError(
            f"{model.name} gave values that are not finite. Its weights may be damaged; "
            "otherwise try --precision float32 or a lower --guidance."
        )
    values = codec.decode(step.result)
    return edit.restore(values) if edit else values


def _prompt_texts(prompt: str | None, prompts: Source | Sequence[str] | None) -> list[str] | None:
    if prompts is None:
        return None if prompt is None else [prompt]
    if prompt is not None:
        raise UserError("Give either --prompt or --prompts, not both.")
    texts = (
        list(prompts)
        if isinstance(prompts, list | tuple)
        else PromptTable(Path(str(prompts))).prompts
    )
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError("The prompts must be one or more texts.")
    return [str(text) for text in texts]


def _checked_noise(source: np.ndarray | Source, model: Model, count: int | None) -> np.ndarray:
    if isinstance(source, np.ndarray):
        noise = source
    elif (path := Path(source).expanduser()).is_file():
        noise = read_array(path)
    else:
        raise UserError(f"There is no file {source}. Give --noise a .npy file.")
    shape = tuple(model.codec.data_shape if model.is_bounded else model.codec.shape)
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
    prompt: str | None = None,
    prompts: Source | Sequence[str] | None = None,
    image: Given | None = None,
    mask: Given | None = None,
    strength: float | None = None,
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
        count: By default 16, or one for each given noise, image or row of prompts.
        label: The class of every sample. By default classes come in their training shares.
        prompt, prompts: For a model of captions: one, or several in turn, as a list or as a table's
            column `prompt`. By default, some of the training captions.
        image: Examples to start from in turn: an image, a folder, an array or a table.
        mask: Where to draw anew: white, or 1. One for all images, or one for each.
        strength: How far to go from the image, from 0 to 1. By default 0.5; with a mask 1; for a
            VAE 0, which reconstructs it.
        noise: The standard normal starts, N×C×H×W or N×D, as an array or a .npy file.
        trajectory: A .png strip or a .gif to show how the first samples took shape.
        seed: By default a new one, which the result gives.
        force: Replace existing outputs.
    """
    require_between("--count", count, 1, MAX_COUNT)
    require_between("--batch-size", batch_size, 1, 1_000_000)
    require_between("--seed", seed, 0, MAX_SEED)
    model, helpers = as_model(model), team.current()
    seed = helpers.from_leader(secrets.randbits(32) if seed is None else seed)
    starts = None if noise is None else _checked_noise(noise, model, count)
    edit, texts = Edit.read(model, image, mask, strength), _prompt_texts(prompt, prompts)
    given = max(len(edit.originals.examples) if edit else 0, len(texts or ()) * (prompt is None))
    total = (count or given or DEFAULT_COUNT) if starts is None else len(starts)
    path = None if out is None else Path(out).expanduser()
    if path:
        check_output(path, total, model.codec.data_shape, force)
        if isinstance(image, str | Path) and Path(image).expanduser().resolve() == path.resolve():
            raise UserError("--image and --out name the same thing. Choose another --out.")
    options: Any = {"steps": steps, "guidance": guidance, "eta": eta, "variance": variance}
    chosen, asked = (
        choose_sampler(model, sampler, clip=clip, edit=edit, **options),
        model.request(label, texts),
    )
    recorder = None
    if trajectory is not None and helpers.leads:
        recorder = TrajectoryRecorder(Path(trajectory).expanduser(), chosen, path, force)

    def watch(indices: range, index: int, step: Step) -> None:
        if recorder:
            recorder.record(indices, index, step)
        done = indices.start + len(indices) * (index + 1) / chosen.steps
        report(Progress("Sampling", done / total))

    started, kept = time.monotonic(), None
    batches = sample_batches(
        chosen, total, seed, asked=asked, noise=starts, batch_size=batch_size, watch=watch
    )
    if path and helpers.leads:
        write_samples(path, batches, total, model.codec.columns)
    elif path:
        deque(batches, maxlen=0)
    else:
        parts = list(batches)
        classes = [name for part in parts for name in part.classes]
        kept = Samples(np.concatenate([part.values for part in parts]), classes)
    if recorder:
        recorder.save()
    seconds = time.monotonic() - started
    return SampleResult(total, chosen.steps, seconds, chosen.name, chosen.guidance, seed, kept)
