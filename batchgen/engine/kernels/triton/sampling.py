"""Applies each row's grammar mask to its logits and picks a token, by the rule of `sampler.sample`.

Nothing is sorted. Top-k and top-p are each a cut-off, found by bisection over the logits' bits, and a
number of the tokens that tie with it, which are kept lowest id first.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.triton.launch import launch, power_of_two

SETTINGS = 4  # float32 values for each row: temperature, top-p, top-k or 0, and a uniform number

_SETTINGS = tl.constexpr(SETTINGS)
_LOWEST = tl.constexpr(-(2**31))
_LARGEST_BLOCK = 4096


def pick_tokens(logits: Tensor, masks: Tensor, mask_rows: Tensor, settings: Tensor, out: Tensor) -> None:
    """`out` is float32 [rows, 2]: the token, and its probability among the allowed at a temperature of 1.

    The probability is NaN where no allowed logit is finite.
    `masks` is int32 [distinct masks, words], and `mask_rows` says which of them each row has.
    """
    rows, width = logits.shape
    assert width < 2**24  # float32 must hold a token exactly
    if missing := triton.cdiv(width, 32) - masks.shape[1]:  # a draft model's head may be padded otherwise
        masks = functional.pad(masks, (0, missing)).contiguous()
    block = min(power_of_two(width), _LARGEST_BLOCK)
    arguments = (logits.contiguous(), masks, mask_rows, settings, out)
    launch(_pick, (rows,), *arguments, WIDTH=width, BLOCK=block, num_warps=8)


@triton.jit(do_not_specialize_on_alignment=["mask_rows", "settings", "out"])
def _pick(logits, masks, mask_rows, settings, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    mask = masks + tl.load(mask_rows + row).to(tl.int64) * ((WIDTH + 31) // 32)

    # Even where every logit is NaN or -inf, the token is one that the mask allows.
    peak, token, mass = (
        tl.full([], float("-inf"), tl.float32),
        tl.full([], WIDTH, tl.int32),
        tl.zeros([], tl.float32),
    )
    for start in range(0, WIDTH, BLOCK):
        ids, allowed, x = _block(logits, mask, start, WIDTH, BLOCK)
        top = tl.max(x)
        best = tl.min(tl.where(allowed & (x == top), ids, WIDTH))
        token = tl.where((top > peak) | (token == WIDTH), best, token)
        base = _finite(tl.maximum(peak, top))
        mass = mass * tl.exp(_finite(peak) - base) + tl.sum(tl.exp(tl.minimum(x, base) - base))
        peak = tl.maximum(peak, top)

    temperature = tl.load(settings + row * _SETTINGS)
    probability = 1 / tl.maximum(mass, 1.0)
    if (temperature > 0) & (_finite(peak) == peak):
        token = _sample(logits, mask, settings + row * _SETTINGS, peak, token, WIDTH, BLOCK)
        probability *= tl.exp(tl.load(logits + token) - peak)
    tl.store(out + row * 2, token.to(tl.float32))
    tl.store(out + row * 2 + 1, tl.where(_finite(peak) == peak, probability, float("nan")))


@triton.jit
def _sample(logits, mask, settings, peak, likeliest, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    heat, top_p, top_k = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    # A token is kept if its rank is above `cut`, or if it is one of the first `ties` whose rank is `cut`.
    cut, ties = tl.full([], _LOWEST, tl.int32), tl.zeros([], tl.float32)
    if top_k > 0:
        cut, ties = _cut(logits, mask, peak, heat, top_k, False, WIDTH, BLOCK)
    above, tied, weight = _tally(logits, mask, peak, heat, cut, True, WIDTH, BLOCK)
    mass = above + tl.minimum(ties, tied) * weight
    if top_p < 1:
        nucleus, nucleus_ties = _cut(logits, mask, peak, heat, top_p * mass, True, WIDTH, BLOCK)
        if (nucleus > cut) | ((nucleus == cut) & (nucleus_ties < ties)):
            cut, ties = nucleus, nucleus_ties
        above, tied, weight = _tally(logits, mask, peak, heat, cut, True, WIDTH, BLOCK)
        mass = above + tl.minimum(ties, tied) * weight

    # The last kept token whose predecessors weigh no more than the target, so rounding cannot leave none.
    target, token = tl.load(settings + 3) * mass, likeliest
    before, tied_before = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        ids, _, x = _block(logits, mask, start, WIDTH, BLOCK)
        is_tie = (_rank(x) == cut).to(tl.float32)
        kept = (_rank(x) > cut) | ((is_tie > 0) & (tied_before + tl.cumsum(is_tie, 0) <= ties))
        weights = tl.where(kept, tl.exp((x - peak) / heat), 0.0)
        reached = (weights > 0) & (before + (tl.cumsum(weights, 0) - weights) <= target)
        last = tl.max(tl.where(reached, ids, -1))
        token = tl.where(last >= 0, last, token)
        before, tied_before = before + tl.sum(weights), tied_before + tl.sum(is_tie)
    return token


@triton.jit
def _cut(logits, mask, peak, heat, limit, WEIGHED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The lowest rank with less than `limit` above it, and how many of its ties it takes to reach `limit`."""
    low, high = tl.full([], _LOWEST, tl.int64), _rank(peak).to(tl.int64)
    while low < high:
        middle = (low + high) >> 1
        above, _, _ = _tally(logits, mask, peak, heat, middle.to(tl.int32), WEIGHED, WIDTH, BLOCK)
        low, high = tl.where(above < limit, low, middle + 1), tl.where(above < limit, middle, high)
    cut = high.to(tl.int32)
    above, _, weight = _tally(logits, mask, peak, heat, cut, WEIGHED, WIDTH, BLOCK)
    return cut, tl.maximum(tl.ceil((limit - above) / tl.maximum(weight, 1e-30)), 1.0)


@triton.jit
def _tally(logits, mask, peak, heat, cut, WEIGHED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the tokens above `cut`, the number of those at it, and the weight of one of these."""
    above, tied = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    each = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        _, allowed, x = _block(logits, mask, start, WIDTH, BLOCK)
        weights = tl.exp((x - peak) / heat) if WEIGHED else allowed.to(tl.float32)
        rank = _rank(x)
        above += tl.where(rank > cut, weights, 0.0)
        tied += (rank == cut).to(tl.float32)
        each = tl.maximum(each, tl.where(rank == cut, weights, 0.0))
    return tl.sum(above), tl.sum(tied), tl.max(each)


@triton.jit
def _block(logits, mask, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Token ids, whether each is allowed, and their logits, with -inf for NaN and for those that are not."""
    ids = start + tl.arange(0, BLOCK)
    allowed = (tl.load(mask + (ids >> 5), ids < WIDTH, 0) >> (ids & 31)) & 1 == 1
    x = tl.load(logits + ids, ids < WIDTH, 0.0)
    return ids, allowed, tl.where(allowed & (x == x), x, float("-inf"))


@triton.jit
def _rank(x):
    """An integer that orders as the float does."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _finite(x):
    return tl.minimum(tl.maximum(x, -1e30), 1e30)
