"""How near a vocoder's sound comes to the recordings, beside Griffin-Lim's."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fairdraw.diffusion.evaluation.exhibits import sound
from fairdraw.diffusion.evaluation.trial import Exhibit, Measure
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.randomness import Draws
from fairdraw.diffusion.vocoding import synthesise
from fairdraw.files.audio import find_audio, read_audio
from fairdraw.progress import Progress, Report

_DEFAULT_COUNT, _LONGEST_SECONDS, _HEARD = 200, 10, 3


def spectral_distances(
    model: Model,
    data: Path,
    count: int | None,
    steps: int,
    seed: int,
    exhibits: list[Exhibit],
    report: Report,
) -> Iterator[Measure]:
    codec = model.waveform
    assert codec
    files, rows = find_audio(data), []
    chosen = np.random.default_rng(seed).permutation(len(files))[: count or _DEFAULT_COUNT]
    for index, file in enumerate(files[at] for at in chosen):
        real = codec.padded(read_audio(file, codec.rate)[: _LONGEST_SECONDS * codec.rate])
        draws, mel, started = (
            Draws(seed, range(index, index + 1)),
            codec.mel(real),
            time.monotonic(),
        )
        ours = synthesise(model, mel, steps, draws)
        share = (time.monotonic() - started) * codec.rate / real.shape[1]
        baseline = codec.griffin_lim(mel, draws.normal(real.shape[1:]))
        rows.append([codec.distance(real, ours), codec.distance(real, baseline), share])
        for name, wave in {"real": real, "vocoded": ours, "Griffin-Lim": baseline}.items():
            if index < _HEARD:
                exhibits.append(sound(f"{file.name}: {name}", wave[0].numpy(), codec.rate))
        report(Progress("Vocoding", len(rows) / len(chosen)))
    notes = {
        "spectral_distance": f"The mean gap of log spectra in dB, at {steps} steps.",
        "griffin_lim_spectral_distance": "The same for Griffin-Lim, which minimises a like gap.",
        "real_time_factor": "Seconds of work for each second of sound.",
    }
    for (measure, note), values in zip(notes.items(), np.transpose(rows), strict=True):
        yield Measure.mean(measure, values, note)
