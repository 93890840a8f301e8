"""`sample`: batches of samples from a sampler, into memory or onto disk."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion.conditioning import Request
from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.discrete.sampling import sample_tokens
from fairdraw.diffusion.editing import Edit, Given
from fairdraw.diffusion.loading import AnyModel, Source, opened
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.randomness import MAX_SEED, Draws
from fairdraw.diffusion.results import DEFAULT_COUNT, SampleResult, check_samples_path, deliver
from fairdraw.diffusion.samplers import Sampler, choose_sampler
from fairdraw.diffusion.solvers import Step, solve
from fairdraw.diffusion.trajectory import TrajectoryRecorder
from fairdraw.errors import UserError, refuse_options, require_between
from fairdraw.files.arrays import read_array
from fairdraw.files.outputs import Samples
from fairdraw.files.prompts import Prompts
from fairdraw.files.scratch import chunks
from fairdraw.progress import Progress, Report, silent
from fairdraw.training import team

MAX_COUNT = 1_000_000_000
_COMMON = ("model", "out", "seed", "force", "report")
_FOR_TOKENS = ("temperature", "length", "gap", "candidates", "clamp")

# Sees every step: (the samples' indices, the step's index, the step)
Watch = Callable[[range, int, Step], None]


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
    asked = asked or model.request(label, None)

    def draw(start: int) -> Samples:
        draws = Draws(seed, range(start, min(count, start + size)))
        own = model.conditions_for(draws, asked)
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
    model: AnyModel | Source,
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
    temperature: float | None = None,
    length: int | None = None,
    gap: str | None = None,
    candidates: int | None = None,
    clamp: float | None = None,
    trajectory: Source | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    force: bool = False,
    report: Report = silent,
) -> SampleResult:
    """Draw samples. `choose_sampler` describes the options from `steps` to `clip`.

    Args:
        model: A model, a run folder or a checkpoint's name.
        out: A folder, .png, .npy, .txt or table to write. Without it, they are returned.
        count: By default 16, or one for each given noise, image or row of prompts.
        label: The class of every sample. By default classes come in their training shares.
        prompt, prompts: For a model of captions: one, or several in turn, as a list or as a table's
            column `prompt`. By default, some of the training captions. For a model of text, what
            to continue or fill in; for one of pairs, the sources, in a table's column `source`.
        image: Examples to start from in turn: an image, a folder, an array or a table.
        mask: Where to draw anew: white, or 1. One for all images, or one for each.
        strength: How far to go from the image, from 0 to 1. By default 0.5; with a mask 1; for a
            VAE 0, which reconstructs it.
        noise: The standard normal starts, N×C×H×W or N×D, as an array or a .npy file.
        temperature: For tokens. By default 1; for Mask-Predict 0, which takes the likeliest.
        length: Tokens of text to write after the prompt. By default none if it has gaps, and
            else up to the length that the model was trained at.
        gap: What stands for a token to fill in. By default "_".
        candidates: Targets to choose the best of. By default 3 lengths, or 5 for embeddings.
        clamp: The last share of the steps that snap each clean estimate to an embedding.
        trajectory: A .png strip, a .gif or for text a .txt: how the first samples took shape.
        seed: By default a new one, which the result gives.
        force: Replace existing outputs.
    """
    asked_for = {name: x for name, x in locals().items() if x is not None and name not in _COMMON}
    require_between("--count", count, 1, MAX_COUNT)
    require_between("--batch-size", batch_size, 1, 1_000_000)
    require_between("--seed", seed, 0, MAX_SEED)
    model, helpers = opened(model), team.current()
    seed = helpers.from_leader(secrets.randbits(32) if seed is None else seed)
    path = None if out is None else Path(out).expanduser()
    if isinstance(model, TokenModel):
        return sample_tokens(model, path, asked_for, seed, force, report)
    refuse_options(asked_for, _FOR_TOKENS, f"{model.name} is not a model of tokens")
    starts = None if noise is None else _checked_noise(noise, model, count)
    edit, listed = Edit.read(model, image, mask, strength), Prompts.given(prompt, prompts)
    texts = listed.texts if listed else None
    given = max(len(edit.originals.examples) if edit else 0, len(texts or ()) * (prompt is None))
    total = (count or given or DEFAULT_COUNT) if starts is None else len(starts)
    check_samples_path(path, model, total, image, force)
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

    started = time.monotonic()
    batches = sample_batches(
        chosen, total, seed, asked=asked, noise=starts, batch_size=batch_size, watch=watch
    )
    kept = deliver(path, batches, total, model.codec.columns)
    if recorder:
        recorder.save()
    seconds = time.monotonic() - started
    return SampleResult(total, chosen.steps, seconds, chosen.name, chosen.guidance, seed, kept)
