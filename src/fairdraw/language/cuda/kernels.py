"""What lies between two matrices. Their inputs and outputs are tokens × TERMS × WIDTH.

A cache is positions × layers × (heads of keys, then of values) × SIZE, at an address of its own.
"""

import triton
import triton.language as tl

MOST_SPLITS = tl.constexpr(8)
TILE = tl.constexpr(16)
_KEYS_AT_ONCE = tl.constexpr(64)


@triton.jit
def _gather(
    products: tl.tensor, inside: tl.tensor, TERMS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.load(products, inside, 0.0)
    for term in tl.static_range(1, TERMS):
        total += tl.load(products + term * WIDTH, inside, 0.0)
    return total


@triton.jit
def _split(
    out: tl.tensor, value: tl.tensor, inside: tl.tensor, TERMS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    for term in tl.static_range(TERMS):
        part = value.to(out.dtype.element_ty)
        tl.store(out + term * WIDTH, part, inside)
        value -= part.to(tl.float32)


@triton.jit
def add_and_normalise(
    state: tl.tensor, update: tl.tensor, gains: tl.tensor, epsilon: tl.tensor, out: tl.tensor,
    TERMS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A token to a program. `state` is the residual stream, and takes the update."""
    row, columns = tl.program_id(0), tl.arange(0, PADDED)
    inside, terms = columns < WIDTH, row * TERMS * WIDTH + columns
    own, weights = state + row * WIDTH + columns, tl.load(gains + columns, inside)
    value = tl.load(own, inside, 0.0) + _gather(update + terms, inside, TERMS, WIDTH)
    tl.store(own, value, inside)
    scale = tl.rsqrt(tl.sum(value * value) / WIDTH + epsilon)
    _split(out + terms, value * scale * weights, inside, TERMS, WIDTH)


@triton.jit
def gate(
    both: tl.tensor, out: tl.tensor, TERMS: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """SiLU of each row's first half, times its second half."""
    row, columns = tl.program_id(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside, first = columns < WIDTH, both + row * TERMS * 2 * WIDTH + columns
    value = _gather(first, inside, TERMS, 2 * WIDTH)
    value *= tl.sigmoid(value) * _gather(first + WIDTH, inside, TERMS, 2 * WIDTH)
    _split(out + row * TERMS * WIDTH + columns, value, inside, TERMS, WIDTH)


@triton.jit
def _cache(caches: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(caches + row).to(tl.pointer_type(tl.float32)), 16)


@triton.jit(do_not_specialize=["positions", "caches", "layer"])
def rotate(
    heads: tl.tensor, gains: tl.tensor, turns: tl.tensor, epsilon: tl.tensor, positions: tl.tensor,
    caches: tl.tensor, layer: tl.tensor, queries: tl.tensor, NORMED: tl.constexpr,
    TERMS: tl.constexpr, LAYERS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A token's head to a program: turn a query or a key, and put a key or a value in its cache."""
    WIDTH: tl.constexpr = (QUERIES + 2 * KEYS) * SIZE
    HALF: tl.constexpr = SIZE // 2
    row, head, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    inside, first = lanes < SIZE, heads + row * TERMS * WIDTH + head * SIZE
    value = _gather(first + lanes, inside, TERMS, WIDTH)
    if head < QUERIES + KEYS:
        across, own = (lanes + HALF) % SIZE, gains + tl.where(head < QUERIES, 0, SIZE)
        partner = _gather(first + across, inside, TERMS, WIDTH) * tl.load(own + across)
        turn = turns + row * SIZE + lanes % HALF
        turned = value * tl.load(own + lanes, inside, 0.0) * tl.load(turn)
        turned += tl.where(lanes < HALF, -partner, partner) * tl.load(turn + HALF)
        if NORMED:
            turned *= tl.rsqrt(tl.sum(value * value) / SIZE + epsilon)
        value = turned
    if head < QUERIES:
        tl.store(queries + (row * QUERIES + head) * SIZE + lanes, value, inside)
    else:
        slot = (tl.load(positions + row) * LAYERS + layer) * 2 * KEYS + head - QUERIES
        tl.store(_cache(caches, row) + slot * SIZE + lanes, value, inside)


@triton.jit(do_not_specialize=["tiles", "positions", "caches", "layer", "window"])
def attend(
    queries: tl.tensor, tiles: tl.tensor, positions: tl.tensor, caches: tl.tensor, layer: tl.tensor,
    window: tl.tensor, mixed: tl.tensor, weights: tl.tensor, LAYERS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """One head of a tile of tokens, over one share of their keys: few tokens would idle the GPU.

    `mixed` gets the share's unnormalised result, and `weights` its softmax's peak and sum.
    """
    tile, head, share = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, shares = tl.load(tiles + tile).to(tl.int32), tl.num_programs(2)
    count = tl.load(tiles + tile + 1).to(tl.int32) - first
    if count > 0:
        rows, lanes = tl.arange(0, TILE), tl.arange(0, PADDED)
        own, inside = (first + rows) * QUERIES + head, (lanes < SIZE)[None]
        real = (rows < count)[:, None] & inside
        asking = tl.load(queries + own[:, None] * SIZE + lanes[None], real, 0.0)
        start = tl.load(positions + first).to(tl.int32)
        slot = layer * 2 * KEYS + head // (QUERIES // KEYS)
        cache = _cache(caches, first) + slot * SIZE + lanes[None]
        peak, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
        result = tl.zeros([TILE, PADDED], tl.float32)
        at = tl.maximum(0, start + 1 - window) + share * _KEYS_AT_ONCE
        while at < start + count:
            places = at + tl.arange(0, _KEYS_AT_ONCE)
            known = (places < start + count)[:, None] & inside
            keys = cache + places.to(tl.int64)[:, None] * (LAYERS * 2 * KEYS * SIZE)
            values = tl.load(keys + KEYS * SIZE, known, 0.0)
            scores = tl.dot(asking, tl.trans(tl.load(keys, known, 0.0)), input_precision="tf32x3")
            back = (start + rows)[:, None] - places[None]
            scores = tl.where((back >= 0) & (back < window), scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            kept, added = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
            result = result * kept[:, None] + tl.dot(added, values, input_precision="tf32x3")
            peak, total = higher, total * kept + tl.sum(added, 1)
            at += shares * _KEYS_AT_ONCE
        own = own * shares + share
        tl.store(mixed + own[:, None] * SIZE + lanes[None], result, real)
        tl.store(weights + 2 * own, peak, rows < count)
        tl.store(weights + 2 * own + 1, total, rows < count)


@triton.jit(do_not_specialize=["shares"])
def join(
    mixed: tl.tensor, weights: tl.tensor, shares: tl.tensor, out: tl.tensor, TERMS: tl.constexpr,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A token's head to a program: the result of attention, from the shares of `attend`."""
    row, head = tl.program_id(0), tl.program_id(1)
    parts, lanes = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    own, real, inside = (row * QUERIES + head) * shares + parts, parts < shares, lanes < SIZE
    results = tl.load(mixed + own[:, None] * SIZE + lanes[None], real[:, None] & inside[None], 0.0)
    peaks, totals = (
        tl.load(weights + 2 * own, real, -1e30),
        tl.load(weights + 2 * own + 1, real, 0.0),
    )
    kept = tl.exp(peaks - tl.max(peaks))
    value = tl.sum(results * kept[:, None], 0) / tl.sum(totals * kept)
    _split(
        out + (row * TERMS * QUERIES + head) * SIZE + lanes, value, inside, TERMS, QUERIES * SIZE
    )
