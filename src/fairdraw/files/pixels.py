"""The rules for size, channels and brightness that all images follow."""

import logging
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from fairdraw.errors import UserError
from fairdraw.files.scratch import chunks, spool

log = logging.getLogger(__name__)

Size = tuple[int, int]  # height, width
Range = tuple[float, float]  # black, white

BYTE_RANGE = (0.0, 255.0)
FEW_LEVELS = 32
# Lossy formats tint grey by a level or two.
GREY_TOLERANCE = 2 / 255


def shrink(size: Size, longest_side: int) -> Size:
    """`size` with the same aspect and no side above `longest_side`."""
    scale = min(1.0, longest_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def cover(image: Image.Image, size: Size) -> Image.Image:
    """Scale `image` until it covers `size`, and keep the centre."""
    return ImageOps.fit(image, (size[1], size[0]), Image.Resampling.BICUBIC)


def report_resizing(count: int, size: Size) -> None:
    if count:
        log.info("Resized %d image(s) to %dx%d (height x width). --size changes it.", count, *size)


def collapse_grey(images: np.ndarray, pixel_range: Range) -> np.ndarray:
    """One channel of the N×C×H×W `images` if all are grey, and otherwise all of them."""
    tolerance = GREY_TOLERANCE * (pixel_range[1] - pixel_range[0])
    if images.shape[1] == 3 and all(
        np.ptp(block.astype(np.float32), axis=1).max() <= tolerance for _, block in chunks(images)
    ):
        return images[:, 1:2]
    return images


def prepare_images(
    array: np.ndarray, size: Size | None, longest_side: int
) -> tuple[np.ndarray, Range]:
    """A finite array of images as N×C×H×W at the training size: a view, if nothing changes."""
    images = _channels_first(array)
    pixel_range = _pixel_range(images)
    stored = images.shape[2], images.shape[3]
    size = size or shrink(stored, longest_side)
    if size != stored or images.shape[1] == 4:
        shape = (len(images), min(3, images.shape[1]), *size)
        redrawn = _redraw(images, pixel_range, size)
        if pixel_range == BYTE_RANGE:
            images = spool((np.rint(block * 255) for block in redrawn), np.uint8, shape)
        else:
            images, pixel_range = spool(redrawn, np.float32, shape), (0.0, 1.0)
        report_resizing(len(images) if size != stored else 0, size)
    return collapse_grey(images, pixel_range), pixel_range


def _channels_first(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1], array.shape[3]
    channels = min({first, last} & {1, 3, 4}, default=None)
    if channels is None:
        raise UserError(
            f"An array of shape {array.shape} has no axis of 1, 3 or 4 channels. "
            "Save images as N×H×W, N×H×W×C or N×C×H×W."
        )
    return array if first == channels else array.transpose(0, 3, 1, 2)


def _pixel_range(images: np.ndarray) -> Range:
    low, high, whole = np.inf, -np.inf, True
    for _, block in chunks(images):
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        whole = whole and (block.dtype.kind != "f" or bool((block == np.rint(block)).all()))
        if images.dtype == np.uint8 and high > FEW_LEVELS:
            return BYTE_RANGE
    slack = 0.01  # Arithmetic on floats overshoots a little.
    if low >= -slack and high <= 1 + slack:
        black, white = 0.0, 1.0
    elif low >= -1 - slack and high <= 1 + slack:
        black, white = -1.0, 1.0
    elif low >= 0 and high <= FEW_LEVELS and whole:
        black, white = 0.0, high
    elif low >= 0 and FEW_LEVELS < high <= 255 + slack:
        black, white = BYTE_RANGE
    elif images.dtype == np.uint16:
        black, white = 0.0, 65535.0
    else:
        black, white = low, high if high > low else low + 1
        log.warning("The pixels fit no usual range, so their extremes set black and white.")
    log.info("Reading %g as black and %g as white.", black, white)
    return black, white


def _redraw(images: np.ndarray, pixel_range: Range, size: Size) -> Iterator[np.ndarray]:
    """Blocks of values in [0, 1], on white and at `size`."""
    black, white = pixel_range
    for _, stored in chunks(images):
        block = ((stored.astype(np.float64) - black) / (white - black)).astype(np.float32)
        if block.shape[1] == 4:
            block = 1 - block[:, 3:] * (1 - block[:, :3])
        if block.shape[2:] == size:
            yield block.clip(0, 1)
            continue
        for plane in block.reshape(-1, *block.shape[2:]):
            yield np.asarray(cover(Image.fromarray(plane), size)).clip(0, 1)
