"""A first run that needs no download: handwritten digits in, new ones out."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairdraw.diffusion import load_model, sample, train
from fairdraw.files import pictures
from fairdraw.files.atomic import atomic_path, free_name
from fairdraw.files.datasets import Dataset
from fairdraw.progress import Report, silent

_SAMPLES_PER_DIGIT = 10


@dataclass(frozen=True)
class DemoResult:
    grid: Path
    run: Path
    steps: int
    seconds: float


def demo(
    out: str | os.PathLike[str] | None = None,
    *,
    minutes: float = 1,
    seed: int = 0,
    device: str | None = None,
    force: bool = False,
    report: Report = silent,
) -> DemoResult:
    """Train on scikit-learn's 1,797 digits, and write `samples.png`: a row of new ones per digit.

    The digits are the UCI set of Alpaydin and Kaynak. `out` is the run folder, by default a new
    `fairdraw-demo` in the current one.
    """
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    run = free_name("fairdraw-demo") if out is None else Path(out).expanduser()
    # The set has ink as high values; dark on white is easier to read.
    images = np.rint(255 - digits.images * 255 / 16).astype(np.uint8)
    data = Dataset(images[:, None], (0, 255), digits.target, tuple("0123456789"))
    trained = train(
        data, run, minutes=minutes, seed=seed, device=device, force=force, report=report
    )

    model, tiles, seconds = load_model(run, device=device), [], trained.seconds
    for digit in range(10):
        result = sample(model, count=_SAMPLES_PER_DIGIT, label=digit, seed=seed ^ digit)
        assert result.samples is not None
        tiles += list(pictures.to_bytes(result.samples.values))
        seconds += result.seconds
    with atomic_path(run / "samples.png") as staged:
        pictures.grid(tiles, _SAMPLES_PER_DIGIT).save(staged)
    return DemoResult(run / "samples.png", run, trained.steps, seconds)
