"""A whole recurrent layer in one kernel: the convolution, the gated delta rule, the norm and the gate.

The arithmetic is that of `reference_recurrence`, a block of tokens at a time. A program keeps one value
head's state for the length of a span, so a state is read once and written once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.interface import DeltaRule
from batchgen.engine.kernels.triton.launch import launch, power_of_two, sigmoid
from batchgen.engine.kernels.triton.waves import in_waves

_TOKENS = tl.constexpr(16)  # in a block: the least that a product on the tensor cores can have
_DOUBLINGS = tl.constexpr(4)
_LANES = 64  # programs for each head, which take a wave's spans in turn


class TritonRecurrence:
    def __init__(self, rule: DeltaRule, num_slots: int, device: torch.device) -> None:
        heads, self._taps = rule.value_heads, len(rule.convolution)
        self.rule = rule
        self.states = torch.empty(num_slots, heads, rule.value_dim, rule.key_dim, device=device)
        # Each value head has its own copy of its key head's past inputs, so that none waits for another.
        channels = 2 * rule.key_dim + rule.value_dim
        self.past = torch.empty(num_slots, heads, self._taps - 1, channels, device=device)
        weights = (rule.convolution, rule.decay_rate, rule.decay_bias, rule.norm)
        self._weights = [x.to(device, copy=True).contiguous() for x in weights]

    def __call__(self, x: Tensor, spans: Tensor) -> Tensor:
        """A planned batch's `spans` are `in_waves` already. Any others are read back to be sorted."""
        rule, x = self.rule, x.contiguous()
        waves = spans if spans.dim() == 3 else torch.from_numpy(in_waves(spans.cpu().numpy())).to(x.device)
        out = x.new_zeros(len(x), rule.value_heads * rule.value_dim)  # a graph's padding is in no span
        for wave in waves:
            launch(
                *(delta_rule, (rule.value_heads, min(len(wave) - 1, _LANES))),
                *(x, wave, self.states, self.past, *self._weights, out, rule.epsilon),
                KEY_HEADS=rule.key_heads,
                HEADS=rule.value_heads,
                KEY_DIM=rule.key_dim,
                VALUE_DIM=rule.value_dim,
                TAPS=self._taps,
                BLOCK_KEY=max(16, power_of_two(rule.key_dim)),
                BLOCK_VALUE=max(16, power_of_two(rule.value_dim)),
                num_warps=8,
                num_stages=1,
            )
        return out


@triton.jit
def delta_rule(
    x,
    wave,
    states,
    past,
    convolution,
    decay_rate,
    decay_bias,
    norm,
    out,
    epsilon,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
):
    """A slot of -1 is a state of zeros that is never written. Blocks are [channels, tokens]."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    GATED: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = GATED + 2 * HEADS
    OWN: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    SHAPE: tl.constexpr = (WIDTH, CHANNELS, OWN, TAPS)
    head = tl.program_id(0)
    key_dims, value_dims = tl.arange(0, BLOCK_KEY)[:, None], tl.arange(0, BLOCK_VALUE)[:, None]
    is_key, is_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
    # Each is the channels in a row of `x`, the same in a row of `past`, and which of them exist.
    queries = (head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims, key_dims, is_key)
    keys = (queries[0] + KEYS, key_dims + KEY_DIM, is_key)
    values = (2 * KEYS + head * VALUE_DIM + value_dims, value_dims + 2 * KEY_DIM, is_value)
    cells = value_dims * KEY_DIM + tl.arange(0, BLOCK_KEY)[None, :]
    is_cell = is_value & (tl.arange(0, BLOCK_KEY)[None, :] < KEY_DIM)

    for number in range(tl.program_id(1), tl.load(wave), tl.num_programs(1)):
        span = wave + 4 * (1 + number)
        first, length = tl.load(span).to(tl.int64), tl.load(span + 1) - tl.load(span)
        source = tl.load(span + 2).to(tl.int64) * HEADS + head
        target = tl.load(span + 3).to(tl.int64) * HEADS + head
        rows = x + first * WIDTH
        known = (rows, length, past + source * (TAPS - 1) * OWN, tl.where(source >= 0, -TAPS, 0))
        place = source * VALUE_DIM * KEY_DIM + cells
        state = tl.load(states + place, is_cell & (place >= 0), 0.0)

        for start in range(0, length, _TOKENS):
            tokens = start + tl.arange(0, _TOKENS)
            is_token, row = tokens < length, rows + tokens.to(tl.int64) * WIDTH
            q = _unit(_convolved(known, tokens, queries, convolution, SHAPE)) * KEY_DIM**-0.5
            k = _unit(_convolved(known, tokens, keys, convolution, SHAPE))
            v = _convolved(known, tokens, values, convolution, SHAPE)
            # Past the span's end, nothing is written and nothing fades.
            strength = sigmoid(tl.load(row + GATED + head, is_token, 0.0).to(tl.float32))
            pace = tl.load(row + GATED + HEADS + head, is_token, 0.0).to(tl.float32)
            fading = tl.load(decay_rate + head) * _softplus(pace + tl.load(decay_bias + head))
            strength, fading = tl.where(is_token, strength, 0.0), tl.where(is_token, fading, 0.0)
            result, state = _block(state, q, k, v, strength, fading)

            inside = is_value & is_token[None, :]
            gate = tl.load(row[None, :] + HEADS * VALUE_DIM + values[0], inside, 0.0).to(tl.float32)
            result *= tl.rsqrt(tl.sum(result * result, 0) / VALUE_DIM + epsilon)[None, :]
            result *= tl.load(norm + value_dims, is_value, 0.0) * gate * sigmoid(gate)
            tl.store(
                out + ((first + tokens[None, :]) * HEADS + head) * VALUE_DIM + value_dims, result, inside
            )

        if target >= 0:
            own = past + target * (TAPS - 1) * OWN
            _remember(known, queries, own, SHAPE)
            _remember(known, keys, own, SHAPE)
            _remember(known, values, own, SHAPE)
            tl.store(states + target * VALUE_DIM * KEY_DIM + cells, state, is_cell)


@triton.jit
def _block(state, q, k, v, strength, fading):
    """Square matrices are [earlier token, later token]."""
    earlier, later = tl.arange(0, _TOKENS)[:, None], tl.arange(0, _TOKENS)[None, :]
    steps = tl.where(earlier < later, fading[None, :], 0.0)
    between = tl.where(earlier <= later, tl.exp(-tl.cumsum(steps, 1)), 0.0)
    kept = tl.exp(-tl.cumsum(fading, 0))[None, :]
    by_token = tl.trans(k)

    # The inverse of 1 + overlap, from that of its diagonal blocks of 1, 2, 4 and 8 tokens. A series in
    # its powers would be as short, but cancels badly where keys repeat.
    overlap = tl.where(earlier < later, strength[None, :] * between * tl.dot(by_token, k), 0.0)
    inverse = (earlier == later).to(tl.float32) - tl.where(earlier ^ later == 1, overlap, 0.0)
    for level in tl.static_range(1, _DOUBLINGS):
        corner = tl.where((earlier ^ later) >> level == 1, overlap, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision="ieee"), inverse, input_precision="ieee")

    corrections = tl.dot(strength[None, :] * (v - kept * tl.dot(state, k)), inverse)
    result = tl.dot(corrections, between * tl.dot(by_token, q), kept * tl.dot(state, q))
    remaining = tl.exp(-tl.sum(steps, 1))[None, :]
    return result, tl.dot(corrections * remaining, by_token, state * tl.exp(-tl.sum(fading)))


@triton.jit
def _convolved(known, tokens, part, convolution, SHAPE: tl.constexpr):
    CHANNELS: tl.constexpr = SHAPE[1]
    TAPS: tl.constexpr = SHAPE[3]
    channels, _, exists = part
    total = tl.zeros([channels.shape[0], _TOKENS], tl.float32)
    for tap in range(TAPS):
        weights = tl.load(convolution + tap * CHANNELS + channels, exists, 0.0)
        total += weights * _inputs(known, tokens[None, :] + (tap + 1 - TAPS), part, SHAPE)
    return total * sigmoid(total)


@triton.jit
def _inputs(known, tokens, part, SHAPE: tl.constexpr):
    """Of a span's tokens. Negative ones came before it."""
    WIDTH: tl.constexpr = SHAPE[0]
    OWN: tl.constexpr = SHAPE[2]
    TAPS: tl.constexpr = SHAPE[3]
    rows, length, past, earliest = known
    channels, own, exists = part
    new = tl.load(
        rows + tokens.to(tl.int64) * WIDTH + channels, exists & (tokens >= 0) & (tokens < length), 0.0
    )
    old = tl.load(past + (tokens + (TAPS - 1)) * OWN + own, exists & (tokens < 0) & (tokens >= earliest), 0.0)
    return new.to(tl.float32) + old


@triton.jit
def _remember(known, part, target, SHAPE: tl.constexpr):
    OWN: tl.constexpr = SHAPE[2]
    TAPS: tl.constexpr = SHAPE[3]
    for tap in range(TAPS - 1):
        inputs = _inputs(known, tl.zeros([1, 1], tl.int32) + known[1] + (tap + 1 - TAPS), part, SHAPE)
        tl.debug_barrier()  # the target may be the source, which every thread must have read by now
        tl.store(target + tap * OWN + part[1], inputs, part[2])


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)[None, :]


@triton.jit
def _softplus(x):
    """Where 1 + small would round the most of `small` away, a series stands in for the logarithm."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))
