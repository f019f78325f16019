"""Triton kernels of the tuned path. They round where transformers does, to stay as close to it as they can.

The cache is [slot, key head, head_dim] for each layer. A sequence's slots lie in pages, named by its page list.
"""

import triton
import triton.language as tl

# A tile is a run of one tree's nodes that attend together. It is six integers: its first row and how many it has,
# its tree's first row and how many rows from there it may see, the cached tokens, and where the page list starts.
TILE_FIELDS = 6


@triton.jit
def add_and_norm(residual, added, gains, out, epsilon, width: tl.constexpr, block: tl.constexpr):
    """residual += added, and out = its RMS norm. One program for each row."""
    columns = tl.arange(0, block)
    inside, at = columns < width, tl.program_id(0) * width + columns
    kind = residual.dtype.element_ty
    row = (tl.load(residual + at, inside, 0).to(tl.float32) + tl.load(added + at, inside, 0).to(tl.float32)).to(kind)
    tl.store(residual + at, row, inside)
    wide = row.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / width + epsilon)).to(kind).to(tl.float32)
    tl.store(out + at, (normed * tl.load(gains + columns, inside, 0).to(tl.float32)).to(kind), inside)


@triton.jit
def gate(gate_up, out, width: tl.constexpr, block: tl.constexpr):
    """out = SiLU(first half) * second half. Programs: row, block of columns."""
    row, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    kind = out.dtype.element_ty
    gates = tl.load(gate_up + row * 2 * width + columns, inside, 0).to(tl.float32)
    ups = tl.load(gate_up + (row * 2 + 1) * width + columns, inside, 0).to(tl.float32)
    tl.store(out + row * width + columns, ((gates * tl.sigmoid(gates)).to(kind).to(tl.float32) * ups).to(kind), inside)


@triton.jit
def rotate_and_store(
    qkv, turns, slots, keys, values,
    heads: tl.constexpr, kv_heads: tl.constexpr, head_dim: tl.constexpr,
    head_block: tl.constexpr, half_block: tl.constexpr,
):  # fmt: skip
    """Rotates a row's queries in place, and stores its rotated keys and its values. One program for each row."""
    row, half = tl.program_id(0), head_dim // 2
    head, pair = tl.arange(0, head_block)[:, None], tl.arange(0, half_block)[None, :]
    paired = pair < half
    kind = qkv.dtype.element_ty
    cosines = tl.load(turns + row * head_dim + pair, paired, 0).to(tl.float32)
    sines = tl.load(turns + row * head_dim + half + pair, paired, 0).to(tl.float32)
    place = head * head_dim + pair
    slot = tl.load(slots + row).to(tl.int64) * kv_heads * head_dim + place
    for part in tl.static_range(3):
        source = (
            qkv
            + (row * (heads + 2 * kv_heads) + (0 if part == 0 else heads + (part - 1) * kv_heads)) * head_dim
            + place
        )
        inside = paired & (head < (heads if part == 0 else kv_heads))
        x, y = tl.load(source, inside, 0).to(tl.float32), tl.load(source + half, inside, 0).to(tl.float32)
        if part < 2:
            x, y = x * cosines - y * sines, y * cosines + x * sines
        if part == 0:
            target = source
        elif part == 1:
            target = keys + slot
        else:
            target = values + slot
        tl.store(target, x.to(kind), inside)
        tl.store(target + half, y.to(kind), inside)


@triton.jit
def attend(
    qkv, keys, values, tiles, page_lists, enters, exits, parts, weights, scale,
    heads: tl.constexpr, kv_heads: tl.constexpr, head_dim: tl.constexpr, splits: tl.constexpr,
    tile_rows: tl.constexpr, page: tl.constexpr, dim_block: tl.constexpr,
):  # fmt: skip
    """One share of a tile's attention. Programs: tile, head, share of the pages.

    There is no mask. A walk of the tree enters and exits each node, and a node sees those that it is entered within.
    `parts` gets the share's result and `weights` the logarithm of its part of the softmax, for `join`.
    """
    tile, head, split = tiles + tl.program_id(0) * 6, tl.program_id(1), tl.program_id(2)
    tree_row, past = tl.load(tile + 2), tl.load(tile + 4)
    rows = tl.load(tile) + tl.arange(0, tile_rows)
    real = tl.arange(0, tile_rows) < tl.load(tile + 1)
    end, page_list = past + tl.load(tile + 3), page_lists + tl.load(tile + 5)
    dims = tl.arange(0, dim_block)[None, :]
    inside = real[:, None] & (dims < head_dim)
    queries = tl.load(qkv + (rows[:, None] * (heads + 2 * kv_heads) + head) * head_dim + dims, inside, 0)
    entered = tl.load(enters + rows, real, 0)[:, None]

    peak = tl.full([tile_rows], -1e30, tl.float32)
    total = tl.zeros([tile_rows], tl.float32)
    result = tl.zeros([tile_rows, dim_block], tl.float32)
    for index in range(split, tl.cdiv(end, page), splits):
        places = index * page + tl.arange(0, page)
        slots = tl.load(page_list + index).to(tl.int64) * page + tl.arange(0, page)
        at = (slots[:, None] * kv_heads + head // (heads // kv_heads)) * head_dim + dims
        filled = (places < end)[:, None] & (dims < head_dim)
        in_tree, node = (places >= past) & (places < end), tree_row + places - past
        above = (tl.load(enters + node, in_tree, 0)[None, :] <= entered) & (
            entered < tl.load(exits + node, in_tree, 0)[None, :]
        )
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, filled, 0)), input_precision="ieee") * scale
        scores = tl.where((places < past)[None, :] | above, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fading, shares = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        added = tl.dot(shares.to(queries.dtype), tl.load(values + at, filled, 0), input_precision="ieee")
        peak, total, result = higher, total * fading + tl.sum(shares, 1), result * fading[:, None] + added

    out, total = (rows * heads + head) * splits + split, tl.maximum(total, 1e-30)
    tl.store(parts + out[:, None] * head_dim + dims, result / total[:, None], inside)
    tl.store(weights + out, peak + tl.log(total), real)


@triton.jit
def join(
    parts,
    weights,
    out,
    count,
    head_dim: tl.constexpr,
    splits: tl.constexpr,
    dim_block: tl.constexpr,
    group: tl.constexpr,
):
    """Adds up the shares that `attend` left, for `count` heads of rows. One program for each group of them."""
    heads, dims = tl.program_id(0) * group + tl.arange(0, group)[:, None], tl.arange(0, dim_block)[None, :]
    shares, inside = heads * splits + tl.arange(0, splits)[None, :], (heads < count) & (dims < head_dim)
    logarithms = tl.load(weights + shares, heads < count, 0)
    factors = tl.exp(logarithms - tl.max(logarithms, 1)[:, None])
    results = tl.load(parts + shares[:, :, None] * head_dim + dims[:, None, :], inside[:, None, :], 0)
    joined = tl.sum(results * factors[:, :, None], 1) / tl.sum(factors, 1)[:, None]
    tl.store(out + heads * head_dim + dims, joined.to(out.dtype.element_ty), inside)
