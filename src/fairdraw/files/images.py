"""Folders of image files."""

import logging
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median_low

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fairdraw.errors import UserError
from fairdraw.files.folders import Parts, find_files
from fairdraw.files.names import listing
from fairdraw.files.pixels import BYTE_RANGE, Size, collapse_grey, cover, report_resizing, shrink
from fairdraw.files.scratch import spool

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset({
    ".apng", ".avif", ".bmp", ".gif", ".ico", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff", ".webp",
})  # fmt: skip
FOREIGN_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".dcm", ".dng", ".eps", ".exr", ".heic", ".heif", ".jxl", ".nef",
    ".orf", ".psd", ".raf", ".rw2", ".svg",
})  # fmt: skip
SIZE_SAMPLE = 1000
BATCH = 256


def read_image_folder(
    folder: Path, size: Size | None, longest_side: int, use_classes: bool
) -> tuple[np.ndarray, np.ndarray | None, list[Path]]:
    """Uint8 images N×C×H×W, each one's class folder if there are classes, and their paths.

    `folder` may also be one image.
    """
    if folder.is_file():
        folder, files = folder.parent, list[Parts]([(folder.name,)])
    else:
        folder, files = find_files(
            folder, IMAGE_SUFFIXES, FOREIGN_SUFFIXES, "images", "PNG or JPEG"
        )
    classed = [parts for parts in files if len(parts) > 1]
    use_classes = use_classes and len({parts[0] for parts in classed}) > 1
    if use_classes and 2 * len(classed) <= len(files):
        log.info("At least half of the images are outside the subfolders: no classes.")
        use_classes = False
    if use_classes and len(classed) < len(files):
        loose = listing(parts[0] for parts in files if len(parts) == 1)
        log.warning("Left out, as in no class folder: %s. --no-classes uses all images.", loose)
        files = classed
    with warnings.catch_warnings():
        # Pillow warns of odd metadata and large photos, neither of which harms the pixels.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        size = size or shrink(_typical_size(folder, files), longest_side)
        images, files = _decode_all(folder, files, size)
    labels = np.array([parts[0] for parts in files]) if use_classes else None
    return collapse_grey(images, BYTE_RANGE), labels, [folder.joinpath(*x) for x in files]


def _upright_size(image: Image.Image) -> Size:
    # PNG's own `getexif` decodes the pixels, and TIFF reports its size already turned.
    turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if turned and image.format != "TIFF" else (image.height, image.width)


def _typical_size(folder: Path, files: list[Parts]) -> Size:
    """The median height and width, which is the size of the majority if there is one."""
    sizes = []
    for index in np.random.default_rng(0).permutation(len(files)):
        try:
            with Image.open(folder.joinpath(*files[index])) as image:
                sizes.append(_upright_size(image))
        except Exception:  # Decoding names the broken files.
            continue
        if len(sizes) == SIZE_SAMPLE:
            break
    heights, widths = zip(*sizes or [(1, 1)], strict=True)
    return median_low(heights), median_low(widths)


def _decode_all(folder: Path, files: list[Parts], size: Size) -> tuple[np.ndarray, list[Parts]]:
    """The images as RGB, and the files that they came from."""
    kept: list[Parts] = []
    broken: list[str] = []
    resized = 0

    def decoded(pool: ThreadPoolExecutor) -> Iterator[np.ndarray]:
        nonlocal resized
        for start in range(0, len(files), BATCH):
            batch = files[start : start + BATCH]
            jobs = [pool.submit(_decode, folder.joinpath(*parts), size) for parts in batch]
            for parts, job in zip(batch, jobs, strict=True):
                # Pillow's decoders raise errors of many types for damaged files.
                if error := job.exception():
                    unknown = isinstance(error, UnidentifiedImageError)
                    broken.append(f"{Path(*parts)} ({'not an image' if unknown else error})")
                    continue
                pixels, stored_size = job.result()
                kept.append(parts)
                resized += stored_size != size
                yield pixels

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        images = spool(decoded(pool), np.uint8, (len(files), 3, *size))
    if not kept:
        raise UserError(
            f"No image in {folder} can be read: {listing(broken, 5)}. Copy or export them again."
        )
    if broken:
        log.warning("Skipped %d broken image(s): %s.", len(broken), listing(broken, 20))
    report_resizing(resized, size)
    return images, kept


def _decode(path: Path, size: Size) -> tuple[np.ndarray, Size]:
    with Image.open(path) as image:
        stored_size = _upright_size(image)
        # JPEG decodes faster at a fraction of its size; twice the target keeps it sharp.
        image.draft(None, (2 * max(size), 2 * max(size)))
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(cover(_on_white(image), size)).transpose(2, 0, 1), stored_size


def _on_white(image: Image.Image) -> Image.Image:
    """`image` as opaque 8-bit RGB."""
    if image.mode.startswith(("I", "F")):
        # `convert` would clip these modes at 255.
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1.01 else 255
        if not -0.01 * white <= values.min() <= values.max() <= 1.01 * white:
            raise ValueError(f"values outside 0 to {white}; save such data as .npy")
        image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
