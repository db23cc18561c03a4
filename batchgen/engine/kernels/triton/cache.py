"""The kernels that fill the cache, which is [pages, PAGE_SIZE, key heads, dim] as the reference's is."""

import triton
import triton.language as tl


@triton.jit
def rotate_and_store(
    qkv,
    rotation,
    slots,
    query_norm,
    key_norm,
    queries,
    keys,
    values,
    epsilon,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """One program takes one token's key head, with its value head and its group of query heads."""
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    GROUP: tl.constexpr = QUERY_HEADS // KEY_HEADS
    row = qkv + token * (QUERY_HEADS + 2 * KEY_HEADS) * DIM
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = dims < DIM

    members = tl.arange(0, BLOCK_GROUP)[:, None]
    heads, present = (key_head * GROUP + members) * DIM, (members < GROUP) & inside
    query = _prepared(row + heads, dims, present, query_norm, rotation, token, epsilon, DIM, ROTARY)
    tl.store(queries + token * QUERY_HEADS * DIM + heads + dims, query, present)

    slot = tl.load(slots + token).to(tl.int64)
    place = (slot * KEY_HEADS + key_head) * DIM + dims
    kept = inside & (place >= 0)  # the slot of padding is -1
    head = row + (QUERY_HEADS + key_head) * DIM
    tl.store(
        keys + place, _prepared(head, dims, inside, key_norm, rotation, token, epsilon, DIM, ROTARY), kept
    )
    tl.store(values + place, tl.load(head + KEY_HEADS * DIM + dims, inside), kept)


@triton.jit
def _prepared(heads, dims, present, norm, rotation, token, epsilon, DIM: tl.constexpr, ROTARY: tl.constexpr):
    x = tl.load(heads + dims, present, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
        x *= scale * tl.load(norm + dims, dims < DIM, 0.0)
    if rotation is not None:
        HALF: tl.constexpr = ROTARY // 2
        turned, lower = dims < ROTARY, dims < HALF
        opposite = tl.where(lower, dims + HALF, dims - HALF)
        partner = tl.load(heads + opposite, present & turned, 0.0).to(tl.float32)
        if norm is not None:
            partner *= scale * tl.load(norm + opposite, turned, 0.0)
        angle = rotation + token * ROTARY + tl.where(lower, dims, opposite)
        sine = tl.load(angle + HALF, turned, 0.0)
        x = x * tl.load(angle, turned, 1.0) + partner * tl.where(lower, -sine, sine)
    return x


@triton.jit
def copy_pages(keys, values, copies, WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    """`copies` is `AttentionPlan.copies`, and WIDTH is the number of values in a slot."""
    copy = copies + tl.program_id(0) * (1 + PAGE)
    slots = tl.arange(0, PAGE)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    pages = tl.load(copy + 1 + slots).to(tl.int64)
    source = (pages * PAGE + slots) * WIDTH + columns
    target = (tl.load(copy).to(tl.int64) * PAGE + slots) * WIDTH + columns
    copied = (pages >= 0) & (columns < WIDTH)
    tl.store(keys + target, tl.load(keys + source, copied), copied)
    tl.store(values + target, tl.load(values + source, copied), copied)
