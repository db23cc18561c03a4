"""Each Triton kernel against the reference."""

import numpy as np
import pytest
import torch

from batchgen.engine.kernels.interface import Heads
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import sample_batch
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.kernels.triton.plan import plan_attention
from batchgen.engine.kernels.triton.sampling import pick_tokens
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
