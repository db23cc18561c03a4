"""Flash attention over the tiles of a plan, and the merge of their parts. Logarithms are to base 2."""

import triton
import triton.language as tl

from batchgen.engine.kernels.triton.launch import LOG2_E, dot, tanh
from batchgen.engine.kernels.triton.plan import TILE_FIELDS

_FIELDS = tl.constexpr(TILE_FIELDS)
# The log-sum-exp of no keys at all. It is finite so that two of them can be subtracted.
_NOTHING = tl.constexpr(-1e30)


@triton.jit
def attend(
    queries,
    keys,
    values,
    positions,
    page_tables,
    tiles,
    parts,
    part_values,
    part_logs,
    scale,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """One program takes one tile and one key head. Its rows are the tile's tokens times that head's group."""
    GROUP: tl.constexpr = QUERY_HEADS // KEY_HEADS
    tile, key_head = tiles + tl.program_id(0) * _FIELDS, tl.program_id(1)
    first_token, num_rows = tl.load(tile), tl.load(tile + 1) * GROUP  # a tile of padding has no rows
    table, start, stop = page_tables + tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    dims = tl.arange(0, BLOCK_DIM)[None, :]

    for first_row in range(0, num_rows, BLOCK_ROWS):
        is_row = first_row + tl.arange(0, BLOCK_ROWS) < num_rows
        rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), num_rows - 1)
        tokens, heads = first_token + rows // GROUP, key_head * GROUP + rows % GROUP
        position = tl.load(positions + tokens)
        query_at = (tokens.to(tl.int64) * QUERY_HEADS + heads) * DIM
        query = tl.load(queries + query_at[:, None] + dims, dims < DIM, 0.0)

        low, high = start, tl.minimum(stop, tl.max(position) + 1)
        if WINDOW is not None:
            low = tl.maximum(start, tl.min(position) - WINDOW + 1)
        peak = tl.full([BLOCK_ROWS], _NOTHING, tl.float32)
        mass = tl.zeros([BLOCK_ROWS], tl.float32)
        total = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
        for first_key in range(low, high, BLOCK_KEYS):
            key = first_key + tl.arange(0, BLOCK_KEYS)
            is_key = key < high
            page = tl.load(table + key // PAGE, is_key, 0).to(tl.int64)
            at = (((page * PAGE + key % PAGE) * KEY_HEADS + key_head) * DIM)[:, None] + dims
            # A slot past the end may hold NaN, which a weight of zero would not hide. So it is not loaded.
            loaded = is_key[:, None] & (dims < DIM)

            scores = dot(query, tl.trans(tl.load(keys + at, loaded, 0.0)), None)
            if SOFTCAP is not None:
                scores = tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * LOG2_E)
            else:
                scores *= scale * LOG2_E
            distance = position[:, None] - key[None, :]
            visible = is_key[None, :] & (distance >= 0)
            if WINDOW is not None:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
            value = tl.load(values + at, loaded, 0.0)
            total = dot(weights.to(value.dtype), value, total * fade[:, None])

        mass = tl.where(mass == 0, 1.0, mass)
        part = (tl.load(parts + tokens) + tl.load(tile + 5)).to(tl.int64) * QUERY_HEADS + heads
        tl.store(part_logs + part, peak + tl.log2(mass), is_row)
        stored = is_row[:, None] & (dims < DIM)
        tl.store(part_values + part[:, None] * DIM + dims, total / mass[:, None], stored)


@triton.jit
def merge(
    part_values,
    part_logs,
    parts,
    wanted,
    sinks,
    out,
    QUERY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Row `i` of `out` is for the token `wanted[i]`. A token of padding has no parts, and gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(wanted + row)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    is_head = heads < QUERY_HEADS
    inside = is_head[:, None] & (dims < DIM)

    # A sink is a part whose value is zero. Without one, this first part fades to nothing.
    peak = tl.full([BLOCK_HEADS], _NOTHING, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + heads, is_head, 0.0) * LOG2_E)
    mass = tl.full([BLOCK_HEADS], 1.0, tl.float32)
    total = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for part in range(tl.load(parts + token), tl.load(parts + token + 1)):
        at = heads.to(tl.int64) + tl.cast(part, tl.int64) * QUERY_HEADS
        log = tl.load(part_logs + at, is_head, 0.0)
        new_peak = tl.maximum(peak, log)
        weight, fade = tl.exp2(log - new_peak), tl.exp2(peak - new_peak)
        value = tl.load(part_values + at[:, None] * DIM + dims, inside, 0.0)
        total = total * fade[:, None] + value * weight[:, None]
        peak, mass = new_peak, mass * fade + weight
    tl.store(out + (row * QUERY_HEADS + heads)[:, None] * DIM + dims, total / mass[:, None], inside)
