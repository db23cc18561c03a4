"""Each Triton kernel against the reference."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from batchgen.engine.kernels.interface import Heads
from batchgen.engine.kernels.mixture import SeparateExperts, Stack
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import TOLERANCES, relative_error, sample_batch, typical_rule
from batchgen.engine.kernels.triton import experts as grouped
from batchgen.engine.kernels.triton import recurrence
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.kernels.triton.plan import plan_attention
from batchgen.engine.kernels.triton.sampling import pick_tokens
from batchgen.engine.kernels.triton.waves import in_waves
from batchgen.engine.request import Sampling
from batchgen.engine.sampler import sample
from tests.support.kernels import check_attention, check_rowwise, ragged_steps, variant


def pair_of(dtype, device):
    torch.manual_seed(0)
    return TritonKernels(dtype, device), ReferenceKernels(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [30, 2500])
def test_norm_and_activation(device, dtype, width):
    check_rowwise(pair_of(dtype, device), width, rows=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((6, 2, 64), torch.bfloat16),
        ((4, 1, 128), torch.float16),
        ((7, 1, 80), torch.float16),
        ((2, 1, 256), torch.bfloat16),
        ((1, 1, 512), torch.float16),
    ],
    ids=str,
)
def test_attention_on_ragged_batches_with_poisoned_pages(device, shape, dtype):
    steps = ragged_steps(sum(shape), requests=5, budgets=[90])
    check_attention(pair_of(dtype, device), Heads(*shape, scale=shape[2] ** -0.5), shape[2], steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "rotary_dim"), [("window=21 sinks", 40), ("softcap norm", 10), ("window=70 softcap", 0)]
)
def test_attention_variants(device, features, rotary_dim):
    steps = ragged_steps(rotary_dim, requests=4, budgets=[90])
    check_attention(pair_of(torch.float16, device), variant(features), rotary_dim, steps)


def groups_with_prefixes():
    """Two passages under one system message, with several questions each, and a row that shares nothing."""
    system, passages = [0, 1, 2, 3], ([4, 5, 6, 7, 8], [9, 10, 11, 12])
    prompts = [([*system, *passages[0]], 0, 144), ([*system, *passages[1]], 64, 128), ([13], 0, 5)]
    own = iter(range(14, 90))
    questions = [
        ([*system, *passage, next(own)], start, start + size)
        for passage, start in zip(passages, (144, 128), strict=True)
        for size in (1, 1, 3, 1, 1)
    ]
    return [sample_batch(prompts), sample_batch([*questions, ([13], 5, 6)])]


def key_ranges(batch, wanted_tiles=1):
    """For each tile: its tokens, and the first and last of its keys."""
    return [
        (tokens, start, stop) for _, tokens, _, start, stop, _ in plan_attention(batch, wanted_tiles).tiles
    ]


def test_each_groups_prefix_is_read_once_and_merged(device):
    steps = groups_with_prefixes()
    shared = [each for each in key_ranges(steps[1]) if each[0] > 3]
    assert shared == [(14, 0, 64), (7, 64, 144), (7, 64, 128)]
    check_attention(pair_of(torch.float16, device), Heads(2, 1, 64, 0.125), 0, steps)


def test_a_prefix_is_not_shared_between_chunks_that_fill_their_own_tiles():
    batch = sample_batch([([0, 1, 2, 3, 4], 48, 80), ([0, 1, 2, 5, 6], 48, 80)])
    assert key_ranges(batch) == [(32, 0, 80), (32, 0, 80)]


@pytest.mark.slow
def test_a_long_context_is_split_when_the_batch_is_small(device):
    table = list(range(50))
    steps = [sample_batch([(table, 0, 790)]), sample_batch([(table, 790, 791)])]
    assert len(key_ranges(steps[1])) == 1 and len(key_ranges(steps[1], wanted_tiles=8)) == 4
    check_attention(pair_of(torch.float16, device), Heads(1, 1, 64, 0.125), 0, steps)


def test_a_page_beyond_two_billion_values_is_addressed_rightly(device):
    """On a CPU, the pages that are never touched take no memory."""
    kernels, reference = pair_of(torch.float16, device)
    heads, far = Heads(1, 1, 64, 0.125), 2**31 // (16 * 64) + 1
    qkv, results = torch.randn(20, 3 * 64).half(), []
    for each, pages in ((kernels, [far, 1]), (reference, [0, 1])):
        batch = sample_batch([(pages, 0, 20)])
        layer = each.attention(heads, max(pages) + 1)
        results.append(layer(qkv.to(each.device), None, batch, batch.choosers.to(each.device)).cpu())
    torch.testing.assert_close(*results, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("seed", range(20))
def test_spans_in_waves_leave_the_states_that_they_would_in_order(seed):
    rng = random.Random(seed)
    spans = [(n, n + rng.randrange(9), rng.randrange(-1, 9), rng.randrange(9)) for n in range(40)]

    def outcome(order):
        slots, seen = {}, {}
        for first, _, source, target in order:
            slots[target] = seen[first] = (first, slots.get(source))
        return slots, seen

    waves = [wave[1 : 1 + wave[0, 0]].tolist() for wave in in_waves(np.array(spans, np.int32))]
    assert outcome(span for wave in waves for span in rng.sample(wave, len(wave))) == outcome(spans)


def test_sequences_that_only_read_one_snapshot_are_one_launch():
    assert in_waves(np.array([(n, n + 1, 0, n) for n in range(1, 500)], np.int32)).shape == (1, 500, 4)


def test_recurrence_on_spans_that_fork_and_replace_poisoned_slots(device, monkeypatch):
    dims, dtype = (12, 24, 2), torch.float16
    monkeypatch.setattr(recurrence, "_LANES", 2)  # so that a program takes several spans
    pair, rule = pair_of(dtype, device), typical_rule(*dims)
    layers = [each.recurrence(rule, 4) for each in pair]
    for layer in layers:
        layer.states.fill_(torch.nan)
        layer.past.fill_(torch.nan)
    for spans in (
        [(0, 18, -1, 0), (18, 18, 0, 1), (18, 20, 1, 2), (20, 21, -1, 3), (21, 21, 3, 1)],
        [(0, 1, 0, 0), (1, 17, 2, 2), (17, 19, 1, 3)],
    ):
        x = torch.randn(spans[-1][1], rule.convolution.shape[1] + rule.value_heads * (dims[1] + 2)).to(dtype)
        listed = torch.tensor(spans, dtype=torch.int32)
        actual, expected = layers[0](x.to(device), listed.to(device)).cpu(), layers[1](x, listed)
        assert relative_error(actual, expected) < TOLERANCES[dtype]


def test_recurrence_on_one_token_repeated_stays_close_with_the_tensor_cores_rounding(device, monkeypatch):
    """Equal keys, written at full strength and never fading, are the worst case for a block's inverse."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    exact = InterpreterBuilder.create_dot

    def in_tf32(self, left, right, total, precision, *rest):
        if precision.name != "IEEE":
            left, right = (
                TensorHandle((x.data.view(np.int32) & -(1 << 13)).view(np.float32), x.dtype)
                for x in (left, right)
            )
        return exact(self, left, right, total, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", in_tf32)
    pair, rule = pair_of(torch.float16, device), typical_rule()
    x = torch.randn(1, rule.convolution.shape[1] + 2 * 130).half().repeat(48, 1)
    x[:, -4:-2], x[:, -2:] = 9, -9
    spans = torch.tensor([(0, 48, -1, 0)], dtype=torch.int32)
    results = [each.recurrence(rule, 1)(x.to(each.device), spans.to(each.device)).cpu() for each in pair]
    assert relative_error(*results) < TOLERANCES[torch.float16]


@pytest.mark.parametrize(
    ("experts", "tokens", "biased", "dtype"),
    [(5, 1, False, torch.bfloat16), (4, 90, True, torch.float16)],
    ids=str,
)
def test_grouped_experts_under_lopsided_routing(device, monkeypatch, experts, tokens, biased, dtype):
    monkeypatch.setattr(grouped, "_BLOCK_EXPERTS", 4)  # so that the search for a tile's expert goes round
    kernels, reference = pair_of(dtype, device)
    hidden, inner = 72, 70
    up, down = (  # stored [inputs, outputs], as gpt-oss has them
        Stack(
            torch.randn(experts, inputs, outputs).mT * inputs**-0.5,
            torch.randn(experts, outputs) if biased else None,
        )
        for outputs, inputs in ((2 * inner, hidden), (hidden, inner))
    )
    scores = torch.rand(tokens, experts)
    scores[:, -1], scores[:, 1] = 2, -1  # every token takes the last, and none the second
    shares, chosen = scores.topk(2)
    inputs, gate = (
        (torch.randn(tokens, hidden).to(dtype), chosen, shares),
        partial(reference.gate, activation="silu"),
    )
    actual = kernels.mixture(up, gate, down)(*(x.to(device) for x in inputs))
    expected = SeparateExperts(up.linears(reference), gate, down.linears(reference))(*inputs)
    assert relative_error(actual.cpu(), expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("tokens", [None, [1, 4100]])
def test_logits_that_would_tie_in_bfloat16_stay_apart(device, tokens):
    weight = torch.zeros(4101, 8)
    weight[1, 0], weight[4100, :2] = 16, torch.tensor([16, 0.03125])
    for kernels in pair_of(torch.bfloat16, device):
        hidden = torch.ones(1, 8, dtype=torch.bfloat16, device=kernels.device)
        logits = kernels.output_head(weight)(hidden, tokens and torch.tensor(tokens, device=kernels.device))
        assert logits[0].topk(2).values.tolist() == [16.03125, 16]


@pytest.mark.parametrize("width", [70, 5000])
def test_masked_sampling_picks_what_the_host_picks(device, width):
    random = np.random.default_rng(width)
    samplings = [
        Sampling(),
        Sampling(0.8),
        Sampling(1.0, top_k=3),
        Sampling(1.5, 0.7),
        Sampling(1.0, 0.9, 20),
    ]
    logits = np.round(random.normal(size=(len(samplings), width)) * 4).astype(np.float32)  # many ties
    bits = (random.random((2, width + -width % 32)) < 0.4) & (np.arange(width + -width % 32) < width)
    masks, rows = np.packbits(bits, axis=1, bitorder="little").view(np.int32), np.arange(len(samplings)) % 2
    uniforms = random.random(len(samplings))
    settings = [(s.temperature, s.top_p, s.top_k or 0, u) for s, u in zip(samplings, uniforms, strict=True)]
    arrays = (logits, masks, rows.astype(np.int32), np.array(settings, np.float32))
    out = torch.empty(len(samplings), 2, device=device)

    pick_tokens(*(torch.from_numpy(array).to(device) for array in arrays), out)

    for row, (token, probability) in enumerate(out.tolist()):
        allowed = bits[rows[row]].nonzero()[0]
        own, sampling = logits[row, allowed], samplings[row]
        index = sample(own, sampling, uniforms[row]) if sampling.temperature else own.argmax()
        assert token == allowed[index]
        assert probability == pytest.approx(float(torch.tensor(own).softmax(0)[index]), rel=1e-3)


def test_a_row_of_nan_has_no_probability(device):
    ints, out = torch.tensor([[-1]], dtype=torch.int32, device=device), torch.empty(1, 2, device=device)
    pick_tokens(torch.full((1, 40), torch.nan, device=device), ints, ints[0] * 0, out.new_zeros(1, 4), out)
    assert out[0, 1].isnan()
