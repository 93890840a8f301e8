"""Mel spectrograms, and the codec that takes their colour out of a sound."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_FLOOR = 1e-5
_WINDOW_HOPS = 4
# A Hann window of n samples keeps this share of n of a noise's energy.
_WINDOW_ENERGY = 3 / 8


@dataclass(frozen=True)
class Waveform:
    """Sounds N × L, where L is a multiple of `hop`, with log mel spectrograms N × bands × L/hop.

    A network sees a sound divided, frame by frame, by the spectrum that its mel spectrogram gives.
    That is SpecGrad's shaped noise (Koizumi et al., arXiv 2203.16749) from the other side: loudness
    and timbre come for free, and a small network can spend itself on the phase.
    """

    rate: int
    hop: int
    bands: int

    @classmethod
    def at(cls, rate: int) -> "Waveform":
        return cls(
            rate, *((64, 64) if rate < 12_000 else (128, 80) if rate < 20_000 else (256, 80))
        )

    @cached_property
    def _filters(self) -> Tensor:
        """Bands × frequencies: triangles that are even in HTK's mels, from 0 to half the rate."""
        hertz = np.fft.rfftfreq(_WINDOW_HOPS * self.hop, 1 / self.rate)
        mels = np.log1p(hertz / 700)
        peaks = np.linspace(0, mels[-1], self.bands)
        return torch.tensor(1 - np.abs(mels - peaks[:, None]) / peaks[1]).clamp(min=0).float()

    def _window(self) -> Tensor:
        return torch.hann_window(_WINDOW_HOPS * self.hop)

    def _analyse(self, sounds: Tensor) -> Tensor:
        """Frame i is centred on sample i × hop. White noise of variance 1 has a power of 1."""
        size = _WINDOW_HOPS * self.hop
        frames = torch.stft(
            sounds, size, self.hop, window=self._window(), pad_mode="constant", return_complex=True
        )
        return frames[..., :-1] / (_WINDOW_ENERGY * size) ** 0.5

    def _synthesise(self, frames: Tensor) -> Tensor:
        size, length = _WINDOW_HOPS * self.hop, frames.shape[-1] * self.hop
        sounds = torch.istft(frames, size, self.hop, window=self._window(), length=length)
        return sounds * (_WINDOW_ENERGY * size) ** 0.5

    def padded(self, sound: np.ndarray) -> Tensor:
        """One recording of any length as a batch."""
        return functional.pad(torch.tensor(sound).float(), (0, -len(sound) % self.hop))[None]

    def mel(self, sounds: Tensor) -> Tensor:
        """The natural log of each band's mean magnitude."""
        means = self._filters / self._filters.sum(1, keepdim=True)
        return (means @ self._analyse(sounds).abs()).clamp(min=_FLOOR).log()

    def _magnitudes(self, mel: Tensor) -> Tensor:
        return (self._filters.T @ mel).exp()

    def encode(self, sounds: Tensor, mel: Tensor) -> Tensor:
        return self._synthesise(self._analyse(sounds) / self._magnitudes(mel))[:, None]

    def decode(self, tensors: Tensor, mel: Tensor) -> Tensor:
        return self._synthesise(self._analyse(tensors[:, 0]) * self._magnitudes(mel))

    def distance(self, first: Tensor, second: Tensor) -> float:
        """The mean absolute gap of two log spectra in dB, down to 80 dB below the first's peak."""
        ours, theirs = self._analyse(first).abs(), self._analyse(second).abs()
        floor = max(1e-4 * ours.max().item(), _FLOOR)
        return 20 * (ours.clamp(min=floor) / theirs.clamp(min=floor)).log10().abs().mean().item()

    def griffin_lim(self, mel: Tensor, noise: Tensor, rounds: int = 64) -> Tensor:
        """The baseline that needs no training, with momentum (Perraudin et al., 2013)."""
        wanted = self._magnitudes(mel)
        for _ in range(16):  # towards magnitudes that have just this mel spectrogram
            means = self._filters @ wanted / self._filters.sum(1, keepdim=True)
            wanted = wanted * (self._filters.T @ (mel.exp() / means))
        frames = last = self._analyse(noise)
        for _ in range(rounds):
            found = self._analyse(self._synthesise(wanted * frames.sgn()))
            frames, last = found + 0.99 * (found - last), found
        return self._synthesise(wanted * frames.sgn())
