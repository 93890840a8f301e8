"""Spoken digits: whether vocoded test clips are recognised, how near they are, and how fast."""

import argparse
from pathlib import Path

import numpy as np
import torch
from judges import train_judge
from scipy.signal import spectrogram
from verdicts import verdict

from fairdraw.diffusion import evaluate, load_model, train, vocode
from fairdraw.files.audio import find_audio, read_audio

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="has train/DIGIT/*.wav and test/DIGIT/*.wav")
parser.add_argument("run", type=Path, help="a finished one is kept")
parser.add_argument("--minutes", type=float, default=4)
args = parser.parse_args()

if not args.run.exists():
    result = train(args.data / "train", args.run, minutes=args.minutes)
    print(f"{result.steps:,} steps in {result.seconds:.0f} s, to a loss of {result.loss:.3f}")
model = load_model(args.run)


def picture(sound):
    """A second of a linear spectrogram, which is not what the vocoder is conditioned on."""
    power = spectrogram(np.pad(sound, (0, 8000))[:8000], window="hann", nperseg=128, noverlap=0)[2]
    return (np.log10(power / power.max() + 1e-7)[None] / 3 + 1).astype(np.float32)


def clips(part):
    files = find_audio(args.data / part)
    return [read_audio(x, 8000) for x in files], np.array([int(x.parent.name) for x in files])


def periodicity(sounds):
    """The mean, over each clip's loudest 40 ms, of the top autocorrelation at a voice's lags."""
    peaks = []
    for sound in sounds:
        at = np.convolve(sound**2, np.ones(320), "valid").argmax()
        lags = np.correlate(frame := sound[at : at + 320], frame, "full")[319:]
        peaks.append(lags[27:115].max() / lags[0])
    return np.mean(peaks)


(known, digits), (real, answers) = clips("train"), clips("test")
judge = train_judge(np.stack([picture(x) for x in known]), digits, epochs=8)


def recognised(sounds):
    return np.mean(judge(np.stack([picture(x) for x in sounds])) == answers)


print(f"real clips: {recognised(real):.1%} recognised, periodicity {periodicity(real):.2f}")
untrained = load_model(args.run)
torch.nn.init.zeros_(untrained.network.exit.weight)
for name, own, steps in (
    ("untrained", untrained, 6),
    ("trained", model, 6),
    ("trained", model, 50),
):
    made = vocode(own, args.data / "test", steps=steps, seed=0)
    share, speed = recognised(made.sounds), made.audio_seconds / made.seconds
    measured = f"{share:.1%} at {speed:.1f}x real time, periodicity {periodicity(made.sounds):.2f}"
    verdict(
        f"{name}, {steps} steps: 90% recognised, in real time", measured, share >= 0.9 < 1 < speed
    )
    found = evaluate(own, args.data / "test", steps=steps, count=100).measures.values()
    print("     ", *(f"{x.measure} {x.estimate:.2f} ± {x.se:.2f}" for x in found), sep="  ")
