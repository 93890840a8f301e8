"""Pictures of samples and of training."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SMALLEST_GAP = 2
_SMALLEST_TILE = 48


def to_bytes(images: np.ndarray) -> np.ndarray:
    """Floats in [−1, 1] → 0 to 255."""
    return np.rint((images.clip(-1, 1) + 1) * 127.5).astype(np.uint8)


def to_picture(image: np.ndarray) -> Image.Image:
    """C×H×W bytes → a picture, grey for one channel."""
    return Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))


def grid(images: Sequence[np.ndarray] | np.ndarray, columns: int | None = None) -> Image.Image:
    """C×H×W byte images in rows. A few tiny ones are enlarged by a whole factor, to be seen."""
    columns = columns or math.isqrt(len(images) - 1) + 1
    first = to_picture(images[0])
    zoom = math.ceil(_SMALLEST_TILE / max(first.size)) if len(images) <= 400 else 1
    width, height = first.width * zoom, first.height * zoom
    rows, gap = math.ceil(len(images) / columns), max(_SMALLEST_GAP, 2 * zoom - 2)
    size = (columns * (width + gap) - gap, rows * (height + gap) - gap)
    sheet = Image.new(first.mode, size, "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        tile = to_picture(image).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(tile, (column * (width + gap), row * (height + gap)))
    return sheet


def save_trajectory(path: Path, states: np.ndarray, estimates: np.ndarray) -> None:
    """Frames × N×C×H×W bytes → a GIF with states above estimates, or a strip of such row pairs."""
    pairs = np.stack([states, estimates], 1)
    frames, _, count, *shape = pairs.shape
    if path.suffix.lower() == ".gif":
        first, *rest = (grid(frame.reshape(-1, *shape), count) for frame in pairs)
        durations = [max(60, 3000 // frames)] * len(rest) + [1500]
        first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)
    else:
        grid(pairs.swapaxes(0, 2).reshape(-1, *shape), frames).save(path)


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import

    return Figure((width, height), layout="constrained")


def save_loss_curve(path: Path, losses: np.ndarray) -> None:
    """Each step's loss, averaged over stretches of steps."""
    steps = np.flatnonzero(np.isfinite(losses))
    stretches = np.array_split(steps, max(1, min(200, len(steps))))
    points = [(each.mean() + 1, losses[each].mean()) for each in stretches if len(each)]
    figure = new_figure(6, 3.5)
    axes = figure.subplots()
    axes.plot(*zip(*points, strict=True), marker=".", markersize=3)
    axes.set(
        xlabel="step",
        ylabel="loss",
        yscale="log" if (losses[steps] > 0).all() and len(steps) else "linear",
    )
    figure.savefig(path)


def save_scatter(path: Path | IO[bytes], vectors: np.ndarray, names: Sequence[str]) -> None:
    """Histograms and pairwise scatter plots of the first three coordinates."""
    count = min(3, vectors.shape[1])
    figure = new_figure(2 + 2 * count, 1.5 + 2 * count)
    for (row, column), axes in np.ndenumerate(figure.subplots(count, count, squeeze=False)):
        if row == column:
            axes.hist(vectors[:, row], bins=50)
        else:
            axes.plot(vectors[:, column], vectors[:, row], ".", markersize=2, alpha=0.5)
            axes.set_ylabel(names[row], parse_math=False)
        axes.set_xlabel(names[column], parse_math=False)
    figure.savefig(path, format="png")
