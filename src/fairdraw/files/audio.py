"""Audio files, of any rate and number of channels, as mono samples."""

import io
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path
from fairdraw.files.folders import find_files
from fairdraw.files.names import listing
from fairdraw.files.scratch import spool

log = logging.getLogger(__name__)

Wave = NDArray[np.float32]

AUDIO_SUFFIXES = frozenset({".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"})
FOREIGN_SUFFIXES = frozenset({".aac", ".amr", ".m4a", ".wma"})
LOWEST_RATE, HIGHEST_RATE = 4000, 96_000
MAX_SECONDS = 4 * 3600
_HIGHEST_BY_DEFAULT = 24_000
_GAP_SECONDS = 0.02


def find_audio(path: Path) -> list[Path]:
    """One file, or those in a folder. Of a split into train and test, the training part."""
    if not path.is_dir():
        return [path]
    folder, files = find_files(path, AUDIO_SUFFIXES, FOREIGN_SUFFIXES, "audio files", "WAV or FLAC")
    return [folder.joinpath(*parts) for parts in files]


def read_audio(path: Path, rate: int) -> Wave:
    """The mean of the channels, resampled to `rate`."""
    import soundfile
    from scipy.signal import resample_poly

    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        with soundfile.SoundFile(path) as file:
            if file.frames > MAX_SECONDS * file.samplerate:
                raise UserError(f"{path} is over the limit of four hours. Split it.")
            own, wave = file.samplerate, file.read(dtype="float32", always_2d=True).mean(1)
    except soundfile.SoundFileError as error:
        raise UserError(f"{path} is damaged, or not WAV, FLAC, Ogg or MP3 audio.") from error
    if not (len(wave) and np.isfinite(wave).all()):
        raise UserError(f"{path} holds no samples, or some that are not finite.")
    common = math.gcd(own, rate)
    return resample_poly(wave, rate // common, own // common).astype(np.float32)


def as_wav(wave: Wave, rate: int) -> bytes:
    import soundfile

    soundfile.write(file := io.BytesIO(), wave.clip(-1, 1), rate, "PCM_16", format="WAV")
    return file.getvalue()


def write_audio(path: Path, wave: Wave, rate: int) -> None:
    with atomic_path(path) as staged:
        staged.write_bytes(as_wav(wave, rate))


def join_recordings(path: Path, rate: int | None) -> tuple[Wave, int]:
    """All recordings in a row, by default at their median rate, up to 24 kHz."""
    import soundfile

    files, infos, broken = find_audio(path), {}, []
    for file in files:
        try:
            infos[file] = soundfile.info(file)
        except soundfile.SoundFileError:
            broken.append(file.name)
    rates = [info.samplerate for info in infos.values()] or [LOWEST_RATE]
    rate = rate or max(LOWEST_RATE, min(median_low(rates), _HIGHEST_BY_DEFAULT))
    seconds = sum(info.duration + _GAP_SECONDS for info in infos.values())

    def waves() -> Iterator[Wave]:
        for file in infos:
            try:
                yield np.pad(read_audio(file, rate), (0, int(_GAP_SECONDS * rate)))
            except UserError as error:
                broken.append(str(error))

    joined = spool(waves(), np.float32, (int(seconds * rate),))
    if not len(joined):
        raise UserError(f"No audio in {path} can be read: {listing(broken, 5)}")
    if broken:
        log.warning("Skipped %d broken audio file(s): %s", len(broken), listing(broken, 20))
    log.info("%d recordings, %.1f minutes, at %d Hz.", len(files) - len(broken), seconds / 60, rate)
    return joined, rate
