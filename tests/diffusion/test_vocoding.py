import numpy as np
import pytest
import soundfile
import torch
from scipy.signal import stft

from fairdraw.diffusion import (
    evaluate,
    load_model,
    mel_spectrogram,
    sample,
    train,
    vocode,
    vocoding,
)
from fairdraw.diffusion.objective import objective_for
from fairdraw.diffusion.spectrograms import Waveform
from fairdraw.errors import UserError
from fairdraw.files.audio import read_audio
from fairdraw.files.datasets import read_dataset


def hum(pitch, seconds, rate):
    times = np.arange(int(seconds * rate)) / rate
    return sum(0.2 / n * np.sin(2 * np.pi * n * pitch * times) for n in range(1, 8))


def pitch_of(sound, rate):
    return np.abs(np.fft.rfft(sound, rate)).argmax()


@pytest.fixture(scope="module")
def hums(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hums")
    for index, pitch in enumerate(range(150, 300, 10)):
        rate, ending = [(8000, "wav"), (8000, "flac"), (44_100, "WAV")][index % 3]
        sound = hum(pitch, 0.1 + 0.05 * index, rate)
        soundfile.write(folder / f"{pitch}.{ending}", np.stack([sound] * (1 + index % 2), 1), rate)
    return folder


@pytest.fixture(scope="module")
def vocoder(hums, tmp_path_factory):
    return load_model(train(hums, tmp_path_factory.mktemp("run"), steps=150, network="tiny").run)


def test_mixed_recordings_are_read_at_one_rate(hums, tmp_path, caplog):
    sound = read_audio(hums / "200.WAV", 8000)
    np.testing.assert_allclose(sound[50:-50], hum(200, 0.35, 8000)[50 : len(sound) - 50], atol=2e-3)
    (tmp_path / "cut.wav").write_bytes(b"RIFF")
    with pytest.raises(UserError, match=r"No audio .*cut.wav"):
        read_dataset(tmp_path)
    soundfile.write(tmp_path / "whole.ogg", hum(200, 1, 48_000), 48_000)
    assert (read_dataset(tmp_path).rate, read_dataset(hums).rate) == (24_000, 8000)
    assert "broken audio file(s): cut.wav" in caplog.text


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050])
def test_the_codec_whitens_a_sound_and_gives_it_back(rate):
    codec, noise = Waveform.at(rate), np.random.default_rng(0).normal(size=rate)
    sound = codec.padded(np.convolve(noise, [0.1, 0.08], "same"))
    white = codec.encode(sound, mel := codec.mel(sound))
    assert mel.shape == (1, codec.bands, sound.shape[1] // codec.hop)
    powers = np.abs(stft(white[0, 0], nperseg=16)[2][1:-1]).mean(1)
    assert powers.max() < 1.3 * powers.min()
    assert (codec.decode(white, mel) - sound).norm() < 0.3 * sound.norm()
    guess = codec.griffin_lim(
        mel, start := torch.randn(sound.shape, generator=torch.manual_seed(0))
    )
    assert (codec.mel(guess) - mel).abs().mean() < (
        codec.mel(codec.decode(start[None], mel)) - mel
    ).abs().mean()


def test_a_recording_or_its_spectrogram_becomes_the_same_wav(vocoder, tmp_path):
    soundfile.write(tmp_path / "in.flac", hum(205, 0.512, 16_000), 16_000)
    np.save(tmp_path / "in.npy", mel_spectrogram(vocoder, tmp_path / "in.flac"))
    for name in ("flac", "npy"):
        vocode(vocoder, tmp_path / f"in.{name}", tmp_path / f"{name}.wav", seed=0)
    sound, rate = soundfile.read(tmp_path / "flac.wav")
    np.testing.assert_allclose(soundfile.read(tmp_path / "npy.wav")[0], sound, atol=1e-3)
    assert (rate, len(sound)) == (8000, 4096)
    # A spectrogram places a pitch to within one of its frequencies.
    assert pitch_of(sound, rate) == pytest.approx(205, abs=rate / 256)
    assert sound.std() == pytest.approx(hum(205, 1, 8000).std(), rel=0.4)


def test_training_lowers_the_loss_on_the_same_batch(vocoder, hums):
    objective = objective_for(vocoder, read_dataset(hums))
    batch = objective.batch(np.arange(200), torch.Generator().manual_seed(0))

    def losses(network):
        rows = ([part[row : row + 1].to(vocoder.device) for part in batch] for row in range(200))
        return np.array([objective.loss(network, *row)[0].item() for row in rows])

    gains = losses(lambda sound, *_: 0 * sound) - losses(vocoder.network)
    assert gains.mean() > 4 * gains.std() / 200**0.5


def test_the_report_holds_both_distances_and_sounds(vocoder, hums, tmp_path):
    result = evaluate(vocoder, hums, tmp_path / "a.html")
    for name in ("spectral_distance", "griffin_lim_spectral_distance"):
        assert result.measures[name].lower > 0
    assert result.report.read_text("utf-8").count("data:audio/wav") == 9


def test_a_long_sound_is_made_in_stretches_without_seams(vocoder, monkeypatch, rounding):
    (whole,) = vocode(vocoder, hum(200, 1.5, 8000), seed=0).sounds
    monkeypatch.setattr(vocoding, "_STRETCH_FRAMES", 50)
    np.testing.assert_allclose(
        vocode(vocoder, hum(200, 1.5, 8000), seed=0).sounds[0], whole, atol=1e-4 * rounding
    )


def test_a_folder_gives_a_folder_and_mistakes_are_named(vocoder, hums, tmp_path):
    assert vocode(vocoder, hums, tmp_path / "out").count == len(list(tmp_path.glob("out/*.wav")))
    assert np.abs(vocode(vocoder, np.zeros(10)).sounds[0]).max() < 1e-3
    for audio, out, message in [
        (hums, hums, "would replace"),
        (hums / "150.wav", tmp_path / "a.mp3", ".wav"),
        (np.ones((80, 30)), None, "64 bands"),
        (tmp_path / "none.wav", None, "no file"),
    ]:
        with pytest.raises(UserError, match=message):
            vocode(vocoder, audio, out, force=True)
    with pytest.raises(UserError, match="--audio"):
        sample(vocoder)
