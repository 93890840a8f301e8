"""`vocode`: from recordings or mel spectrograms to sound, with a WaveGrad run."""

import itertools
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion.denoiser import Prediction
from fairdraw.diffusion.loading import AnyModel, Source, as_model
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.randomness import MAX_SEED, Draws
from fairdraw.diffusion.solvers import FirstOrder, solve
from fairdraw.diffusion.spectrograms import Waveform
from fairdraw.errors import UserError, require_between
from fairdraw.files.arrays import read_array
from fairdraw.files.atomic import refuse_overwrite
from fairdraw.files.audio import Wave, find_audio, read_audio, write_audio
from fairdraw.progress import Progress, Report, silent
from fairdraw.training import team

DEFAULT_STEPS = 6
# A long sound passes in stretches, each with margins wider than the network's reach.
_STRETCH_FRAMES, _MARGIN_FRAMES = 1024, 32
_HIGHEST_LEVEL, _LOWEST_LEVEL = 3.0, 0.1
_LOG_MEL_RANGE = -25, 10


@dataclass(frozen=True, eq=False)
class Vocoded:
    """`sounds` are at `rate`, and are left out if they were written to a path."""

    count: int
    network_calls: int
    seconds: float
    audio_seconds: float
    rate: int
    seed: int
    sounds: list[Wave]


def _codec(model: Model) -> Waveform:
    if not model.waveform:
        raise UserError(f"{model.name} is no vocoder. Train one on a folder of audio files.")
    return model.waveform


def mel_spectrogram(model: AnyModel | Source, audio: Source | np.ndarray) -> np.ndarray:
    """Bands × frames, of an audio file or of samples at the model's rate."""
    codec = _codec(as_model(model))
    sound = audio if isinstance(audio, np.ndarray) else read_audio(Path(audio), codec.rate)
    return codec.mel(codec.padded(sound))[0].numpy()


def _read(model: Model, source: Path | np.ndarray) -> tuple[Tensor, int]:
    """A mel spectrogram as a batch, and the length of its sound."""
    codec = _codec(model)
    if isinstance(source, Path):
        is_array = source.suffix.lower() == ".npy" and source.is_file()
        source = read_array(source) if is_array else read_audio(source, codec.rate)
    if source.dtype.kind != "f" or not (source.size and np.isfinite(source).all()):
        raise UserError("Give finite floats: samples in [−1, 1], or a log mel spectrogram.")
    if source.ndim == 1:
        return codec.mel(codec.padded(source)), len(source)
    mel = source[0] if source.ndim == 3 and len(source) == 1 else source
    lowest, highest = _LOG_MEL_RANGE
    if mel.shape[:-1] != (codec.bands,) or not lowest < mel.min() < 0 < highest - mel.max():
        raise UserError(
            f"{model.name} takes {codec.bands} bands × frames of natural log magnitudes, as "
            f"`mel_spectrogram` makes them. This is {source.shape}, from {source.min():.3g} to "
            f"{source.max():.3g}."
        )
    return torch.tensor(mel.astype(np.float32))[None], mel.shape[1] * codec.hop


def synthesise(model: Model, mel: Tensor, steps: int, draws: Draws) -> Tensor:
    codec, whole = _codec(model), model.denoiser()

    def denoise(noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        parts = []
        for start in range(0, mel.shape[2], _STRETCH_FRAMES):
            first, end = max(0, start - _MARGIN_FRAMES), start + _STRETCH_FRAMES + _MARGIN_FRAMES
            frames = mel[..., first:end].to(noisy)
            clean = whole(noisy[..., first * codec.hop : end * codec.hop], sigma, frames).clean
            parts.append(
                clean[..., (start - first) * codec.hop :][..., : _STRETCH_FRAMES * codec.hop]
            )
        return Prediction.from_clean(torch.cat(parts, 2), noisy, sigma)

    shape, lowest = (1, mel.shape[2] * codec.hop), _LOWEST_LEVEL * (DEFAULT_STEPS / steps) ** 0.5
    fresh = (draws.normal(shape, k).to(model.device) for k in itertools.count())
    solver = FirstOrder(np.geomspace(_HIGHEST_LEVEL, lowest, steps), 1, "large")
    for step in solve(denoise, solver, next(fresh), None, fresh.__next__):
        result = step.result
    sound = codec.decode(result.cpu(), mel)
    # Few steps leave the sound too quiet, so each band is brought to its given level.
    return codec.decode(sound[:, None], mel - codec.mel(sound))


def _destinations(source: Path | None, files: list[Path], out: Path, force: bool) -> list[Path]:
    if not (source and source.is_dir()):
        if out.suffix.lower() != ".wav":
            raise UserError(f"Cannot write one sound to {out}. Name a .wav file.")
        paths = [out]
    elif out.suffix.lower() == ".wav" or out.is_file():
        raise UserError(f"{source} is a folder of recordings. Name a folder as --out.")
    else:
        paths = [out / file.relative_to(source).with_suffix(".wav") for file in files]
    if len(set(paths)) < len(paths):
        raise UserError(f"Two recordings in {source} differ only in their endings. Rename one.")
    if {path.resolve() for path in paths} & {file.resolve() for file in files}:
        raise UserError(f"Writing to {out} would replace a recording. Choose another --out.")
    refuse_overwrite(out, force)
    return paths


def vocode(
    model: AnyModel | Source,
    audio: Source | np.ndarray,
    out: Source | None = None,
    *,
    steps: int | None = None,
    seed: int | None = None,
    force: bool = False,
    report: Report = silent,
) -> Vocoded:
    """Make sound from mel spectrograms.

    Args:
        audio: A recording or a folder of them, whose spectrograms are taken; or a .npy file or an
            array, of samples at the model's rate or of what `mel_spectrogram` gives.
        out: A .wav file, or a folder for a folder. Without it, the sounds are returned.
        steps: Network calls; by default 6.
    """
    require_between("--steps", steps, 2, 1000)
    require_between("--seed", seed, 0, MAX_SEED)
    model, steps, helpers = as_model(model), steps or DEFAULT_STEPS, team.current()
    rate, source = _codec(model).rate, None if isinstance(audio, np.ndarray) else Path(audio)
    files = find_audio(source := source.expanduser()) if source else []
    inputs: list[Path | np.ndarray] = [*files] or [np.asarray(audio)]
    paths = None if out is None else _destinations(source, files, Path(out).expanduser(), force)
    chosen = helpers.from_leader(secrets.randbits(32) if seed is None else seed)

    def work(index: int) -> Wave:
        mel, length = _read(model, inputs[index])
        return synthesise(model, mel, steps, Draws(chosen, range(index, index + 1)))[
            0, :length
        ].numpy()

    def finished() -> Iterator[Wave]:
        for index, sound in enumerate(helpers.spread(range(len(inputs)), work)):
            lengths.append(len(sound))
            report(Progress("Vocoding", len(lengths) / len(inputs)))
            if not paths:
                yield sound
            elif helpers.leads:
                write_audio(paths[index], sound, rate)

    lengths: list[int] = []
    started, sounds = time.monotonic(), list(finished())
    seconds = time.monotonic() - started
    return Vocoded(len(inputs), steps, seconds, sum(lengths) / rate, rate, chosen, sounds)
