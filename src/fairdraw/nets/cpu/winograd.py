"""The 3×3 convolution as Winograd's F(4×4, 3×3) (Lavin and Gray, arXiv 1509.09308).

36 products make a 4×4 tile of outputs where the direct sum takes 144. The `_transposed`
transforms carry gradients back through their namesakes.
"""

from typing import Any

from numba import prange

from fairdraw.nets.cpu.products import ROWS, multiply_tile
from fairdraw.nets.cpu.simd import (
    LANES,
    LINE,
    Floats,
    helper,
    kernel,
    load,
    store,
    store_all,
    zeros,
)

POSITIONS = 36  # values in a transformed 6×6 patch
BLOCK = 32  # tiles that a thread takes at a time, so that they stay in its cache


def scratch_size(in_channels: int, out_channels: int) -> int:
    """Floats of working space that one thread needs."""
    return POSITIONS * (LANES + BLOCK * (in_channels + out_channels) + 2 * LINE)


@helper
def _split_scratch(scratch: Floats, in_channels: int, out_channels: int) -> Any:
    """Room for one patch, and for a block's transformed inputs and outputs with their strides."""
    # The extra line keeps the 36 positions out of each other's cache sets.
    in_stride, out_stride = BLOCK * in_channels + LINE, BLOCK * out_channels + LINE
    factors = scratch[POSITIONS * LANES :]
    return scratch, factors, in_stride, factors[POSITIONS * in_stride :], out_stride


@helper
def _spread_taps(a: Any, b: Any, c: Any) -> Any:
    """Three taps of a filter → their six factors."""
    ends, scaled_ends = a + c, a * (1 / 24) + c * (1 / 6)
    return (
        a * 0.25,
        (ends + b) * (-1 / 6),
        (ends - b) * (-1 / 6),
        scaled_ends + b * (1 / 12),
        scaled_ends - b * (1 / 12),
        c,
    )


@helper
def _spread_taps_transposed(u: Any) -> Any:
    near, far = (u[1] + u[2]) * (-1 / 6), (u[3] + u[4]) * (1 / 24)
    middle = (u[2] - u[1]) * (1 / 6) + (u[3] - u[4]) * (1 / 12)
    return u[0] * 0.25 + near + far, middle, near + 4 * far + u[5]


@helper
def _from_products_transposed(a: Any, b: Any, c: Any, d: Any) -> Any:
    even_1, odd_1, even_2, odd_2 = a + c, b + d, a + 4 * c, 2 * b + 8 * d
    return a, even_1 + odd_1, even_1 - odd_1, even_2 + odd_2, even_2 - odd_2, d


@helper
def _to_products(d: Any) -> Any:
    """Six neighbouring inputs → the six factors of Winograd's products."""
    even_1, odd_1 = d[4] - 4 * d[2], d[3] - 4 * d[1]
    even_2, odd_2 = d[4] - d[2], 2 * (d[3] - d[1])
    first, last = 4 * d[0] - 5 * d[2] + d[4], 4 * d[1] - 5 * d[3] + d[5]
    return first, even_1 + odd_1, even_1 - odd_1, even_2 + odd_2, even_2 - odd_2, last


@helper
def _from_products(m: Any) -> Any:
    """Six products → four neighbouring outputs."""
    sum_1, gap_1, sum_2, gap_2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + sum_1 + sum_2, gap_1 + 2 * gap_2, sum_1 + 4 * sum_2, gap_1 + 8 * gap_2 + m[5]


@helper
def _load_three(array: Floats, at: int, stride: int) -> Any:
    return load(array, at), load(array, at + stride), load(array, at + 2 * stride)


@helper
def _load_six(array: Floats, at: int, stride: int) -> Any:
    return _load_three(array, at, stride) + _load_three(array, at + 3 * stride, stride)


@helper
def _corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """The image, top row and left column of a 4×4 tile."""
    across, down = (width + 3) // 4, (height + 3) // 4
    return tile // (across * down), tile // across % down * 4, tile % across * 4


@helper
def _transform_patch(
    images: Floats, tile: int, patch: Floats, factors: Floats, at: int, stride: int
) -> None:
    _, height, width, channels = images.shape
    image, top, left = _corner(tile, height, width)
    inside = left > 0 and left + 4 < width
    for channel in range(0, channels, LANES):
        for row in range(6):
            y = top + row - 1
            source = ((image * height + y) * width + left - 1) * channels + channel
            if inside and 0 <= y < height:
                six = _load_six(images, source, channels)
            else:
                for column in range(6):
                    present = 0 <= y < height and 0 <= left + column - 1 < width
                    value = load(images, source + column * channels) if present else zeros()
                    store(patch, (6 * row + column) * LANES, value)
                six = _load_six(patch, 6 * row * LANES, LANES)
            store_all(patch, 6 * row * LANES, LANES, _to_products(six))
        for column in range(6):
            six = _to_products(_load_six(patch, column * LANES, 6 * LANES))
            store_all(factors, at + column * stride + channel, 6 * stride, six)


@helper
def _write_tile(
    products: Floats, at: int, stride: int, patch: Floats, tile: int, addends: Any, out: Floats
) -> None:
    _, height, width, channels = out.shape
    image, top, left = _corner(tile, height, width)
    bias, skip = addends
    for channel in range(0, channels, LANES):
        offset = load(bias, image * channels + channel)
        for column in range(6):
            six = _load_six(products, at + column * stride + channel, 6 * stride)
            store_all(patch, column * LANES, 6 * LANES, _from_products(six))
        for row in range(min(4, height - top)):
            four = _from_products(_load_six(patch, 6 * row * LANES, LANES))
            for column in range(4):
                if left + column < width:
                    to = ((image * height + top + row) * width + left + column) * channels + channel
                    value = four[column] + offset
                    store(out, to, value + load(skip, to) if len(skip) else value)


@helper
def _write_tile_transposed(
    gradient: Floats, tile: int, patch: Floats, products: Floats, at: int, stride: int
) -> None:
    _, height, width, channels = gradient.shape
    image, top, left = _corner(tile, height, width)
    for channel in range(0, channels, LANES):
        for row in range(4):
            source = ((image * height + top + row) * width + left) * channels + channel
            present = width - left if top + row < height else 0
            six = _from_products_transposed(
                load(gradient, source) if present > 0 else zeros(),
                load(gradient, source + channels) if present > 1 else zeros(),
                load(gradient, source + 2 * channels) if present > 2 else zeros(),
                load(gradient, source + 3 * channels) if present > 3 else zeros(),
            )
            store_all(patch, 6 * row * LANES, LANES, six)
        for column in range(6):
            a, b, c, d, _, _ = _load_six(patch, column * LANES, 6 * LANES)
            six = _from_products_transposed(a, b, c, d)
            store_all(products, at + column * stride + channel, 6 * stride, six)


@kernel
def transform_filters(filters: Floats, out: Floats) -> None:
    """3×3×in×out filters → 36 × panels × in × LANES factors."""
    _, _, depth, channels = filters.shape
    plane = depth * channels
    for row in prange(depth):
        for channel in range(0, channels, LANES):
            at = row * channels + channel
            top, middle, bottom = (
                _spread_taps(*_load_three(filters, at, plane)),
                _spread_taps(*_load_three(filters, at + 3 * plane, plane)),
                _spread_taps(*_load_three(filters, at + 6 * plane, plane)),
            )
            for column in range(6):
                six = _spread_taps(top[column], middle[column], bottom[column])
                store_all(out, column * plane + channel * depth + row * LANES, 6 * plane, six)


@kernel
def convolve(
    images: Floats, filters: Floats, bias: Floats, skip: Floats, out: Floats, scratch: Floats
) -> None:
    """out = the convolution + a bias per image and channel + `skip`, which may be empty.

    `filters` come from `transform_filters`. `scratch` has a row for each thread.
    """
    count, height, width, depth = images.shape
    channels, threads = out.shape[3], len(scratch)
    tiles = count * ((height + 3) // 4) * ((width + 3) // 4)
    for thread in prange(threads):
        patch, factors, in_stride, products, out_stride = _split_scratch(
            scratch[thread], depth, channels
        )
        end = tiles * (thread + 1) // threads
        for first in range(tiles * thread // threads, end, BLOCK):
            size = min(BLOCK, end - first)
            for row in range(size):
                _transform_patch(images, first + row, patch, factors, row * depth, in_stride)
            for position in range(POSITIONS):
                for channel in range(0, channels, LANES):
                    panel = (position * channels + channel) * depth
                    for row in range(0, size, ROWS):
                        # Each group of rows fetches its share of the next panel.
                        ahead = panel + (LANES + min(row // ROWS * LINE, LANES)) * depth
                        left = (factors, position * in_stride + row * depth, depth, 1)
                        sums = multiply_tile(left, (filters, panel, LANES), depth, ahead)
                        to = position * out_stride + row * channels + channel
                        store_all(products, to, channels, sums)
            for row in range(size):
                at = row * channels
                _write_tile(products, at, out_stride, patch, first + row, (bias, skip), out)


@kernel
def filter_gradient(
    images: Floats, gradient: Floats, sums: Floats, out: Floats, scratch: Floats
) -> None:
    """Write the gradient of the 3×3×in×out filters. `sums` is threads×36×in×out zeros."""
    count, height, width, depth = images.shape
    channels, threads = gradient.shape[3], len(scratch)
    tiles = count * ((height + 3) // 4) * ((width + 3) // 4)
    plane = depth * channels
    for thread in prange(threads):
        patch, factors, in_stride, products, out_stride = _split_scratch(
            scratch[thread], depth, channels
        )
        end = tiles * (thread + 1) // threads
        for first in range(tiles * thread // threads, end, BLOCK):
            size = min(BLOCK, end - first)
            for row in range(size):
                tile = first + row
                _transform_patch(images, tile, patch, factors, row * depth, in_stride)
                _write_tile_transposed(gradient, tile, patch, products, row * channels, out_stride)
            for position in range(POSITIONS):
                for row in range(0, depth, ROWS):
                    for channel in range(0, channels, LANES):
                        left = (factors, position * in_stride + row, 1, depth)
                        right = (products, position * out_stride + channel, channels)
                        part = multiply_tile(left, right, size, right[1] + out_stride)
                        at = (thread * POSITIONS + position) * plane + row * channels + channel
                        for index in range(ROWS):
                            to = at + index * channels
                            store(sums, to, load(sums, to) + part[index])
    for piece in prange(plane // LANES):
        at = piece * LANES
        for position in range(POSITIONS, threads * POSITIONS):
            to = position % POSITIONS * plane + at
            store(sums, to, load(sums, to) + load(sums, position * plane + at))
        for column in range(6):
            three = _spread_taps_transposed(_load_six(sums, column * plane + at, 6 * plane))
            store_all(sums, column * plane + at, 6 * plane, three)
        for row in range(3):
            three = _spread_taps_transposed(_load_six(sums, 6 * row * plane + at, plane))
            store_all(out, 3 * row * plane + at, plane, three)
