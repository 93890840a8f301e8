"""What `sample` gives, and how images and vectors get there."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.errors import UserError
from fairdraw.files.outputs import Samples, check_output, write_samples
from fairdraw.training import team

DEFAULT_COUNT = 16


@dataclass(frozen=True, eq=False)
class SampleResult:
    """`network_calls` is per sample. Unless written to a path, `samples` or `texts` holds them."""

    count: int
    network_calls: int
    seconds: float
    sampler: str
    guidance: float
    seed: int
    samples: Samples | None
    texts: list[str] | None = None


def check_samples_path(
    path: Path | None, model: Conditioned, count: int, image: object, force: bool
) -> None:
    if path:
        check_output(path, count, model.codec.data_shape, force)
        if isinstance(image, str | Path) and Path(image).expanduser().resolve() == path.resolve():
            raise UserError("--image and --out name the same thing. Choose another --out.")


def deliver(
    path: Path | None, batches: Iterable[Samples], count: int, columns: Sequence[str]
) -> Samples | None:
    """Write them, or without a path give them all."""
    if not path:
        parts = list(batches)
        classes = [name for part in parts for name in part.classes]
        return Samples(np.concatenate([part.values for part in parts]), classes)
    if team.current().leads:
        write_samples(path, batches, count, columns)
    else:
        deque(batches, maxlen=0)
    return None
