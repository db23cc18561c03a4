"""Every native build that this machine can run, against the torch reference."""

import pytest
import torch

from batchgen.engine.kernels.builds import WITH_INT8_ATTENTION, usable_builds
from batchgen.engine.kernels.int8 import NativeInt8Kernels
from batchgen.engine.kernels.interface import DeltaRule, Heads
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import attention_inputs, relative_error, sample_batch
from tests.support.kernels import (
    NATIVE_CASES,
    assert_close,
    check_attention,
    check_rowwise,
    ragged_steps,
    variant,
)


@pytest.fixture(params=NATIVE_CASES, ids=str)
def pair(request, two_threads):
    torch.manual_seed(0)
    native = NativeKernels(*request.param)
    return native, ReferenceKernels(native.dtype)


BYTE_CASES = [case for case in NATIVE_CASES if case[0] in WITH_INT8_ATTENTION and case[1] != torch.int16]


@pytest.fixture(
    params=[*((*case, False) for case in NATIVE_CASES), *((*case, True) for case in BYTE_CASES)], ids=str
)
def attending(request, two_threads):
    """A pair, for each type of cache too."""
    torch.manual_seed(0)
    *case, in_bytes = request.param
    native = NativeInt8Kernels(*case).with_byte_cache() if in_bytes else NativeKernels(*case)
    return native, ReferenceKernels(native.dtype)


def attended(kernels, heads, qkv, rotation, chunks):
    """One sequence's results, when its tokens come in those ranges."""
    layer, results = kernels.attention(heads, 10), []
    for start, stop in chunks:
        batch, queries = sample_batch([(list(range(10)), start, stop)]), torch.arange(stop - start).int()
        results.append(layer(qkv[start:stop], rotation[start:stop], batch, queries))
    return torch.cat(results)


def test_the_native_kernels_are_built():
    assert usable_builds()


@pytest.mark.parametrize("width", [2, 30, 576])
def test_norm_and_activation(pair, width):
    check_rowwise(pair, width)


@pytest.mark.parametrize(
    "shape", [(9, 3, 64), (4, 4, 128), (8, 1, 32), (7, 1, 80), (2, 1, 256), (4, 2, 96), (2, 2, 6)], ids=str
)
def test_attention_on_ragged_batches_with_poisoned_pages(attending, shape):
    check_attention(attending, Heads(*shape, scale=shape[2] ** -0.5), rotary_dim=shape[2])


@pytest.mark.parametrize(
    ("features", "rotary_dim"),
    [
        ("window=1", 40),
        ("window=21", 40),
        ("window=64", 0),
        ("window=100 sinks", 40),
        ("softcap", 10),
        ("norm", 36),
        ("window=70 softcap norm sinks", 0),
    ],
)
def test_attention_variants(attending, features, rotary_dim):
    check_attention(attending, variant(features), rotary_dim)


def test_attention_gives_the_same_bits_however_a_prompt_is_cut(attending):
    kernels, heads = attending[0], Heads(3, 1, 64, 0.5)
    inputs = attention_inputs(heads, 150, kernels.dtype)
    inputs[0][:, : 3 * 64] *= 12  # so that peaks are raised
    whole = attended(kernels, heads, *inputs, [(0, 150)])
    assert torch.equal(attended(kernels, heads, *inputs, [(0, 67), (67, 68), (68, 149), (149, 150)]), whole)


def test_a_query_gets_the_same_bits_in_any_company_and_beside_any_stale_slots(attending):
    kernels, heads = attending[0], variant("window=100 sinks")
    clean, stale = (kernels.attention(heads, 90) for _ in range(2))
    for name in ("keys", "values"):
        getattr(clean, name).zero_()
        getattr(stale, name).view(torch.uint8).random_(256)
    for batch in ragged_steps(0, budgets=[300]):
        inputs, every = (
            attention_inputs(heads, len(batch.tokens), kernels.dtype),
            torch.arange(len(batch.tokens)).int(),
        )
        some = every[torch.rand(len(every)) < 0.4]
        assert torch.equal(stale(*inputs, batch, some), clean(*inputs, batch, every)[some])


def test_a_heavy_first_token_with_a_small_value_leaves_the_others_their_precision(attending):
    """Trained models put most of their attention on such a token."""
    heads = Heads(1, 1, 64, 0.125)
    qkv, rotation = attention_inputs(heads, 60, attending[0].dtype)
    qkv[:, 0], qkv[0, 64], qkv[0, 128:] = 8, 8, qkv[0, 128:] / 1000
    rotation[:, :32], rotation[:, 32:] = 1, 0
    assert relative_error(*(attended(each, heads, qkv, rotation, [(0, 60)]) for each in attending)) < 0.08


@pytest.mark.parametrize("column", [3, 64 + 3, 128 + 3], ids=["query", "key", "value"])
def test_attention_does_not_hide_an_overflow(attending, column):
    heads = Heads(1, 1, 64, 0.125)
    qkv, rotation = attention_inputs(heads, 70, attending[0].dtype)
    qkv[69 if column < 64 else 5, column] = torch.nan
    assert not attended(attending[0], heads, qkv, rotation, [(0, 70)])[69].isfinite().all()


@pytest.mark.parametrize("dims", [(16, 24), (128, 128)], ids=str)
def test_recurrence_on_spans_that_fork_and_go_on(pair, dims):
    (key_dim, value_dim), heads = dims, 4
    channels = 4 * key_dim + heads * value_dim
    weights = torch.randn(4, channels) / 2, torch.rand(heads), torch.randn(heads), torch.rand(value_dim) + 0.5
    layers = [each.recurrence(DeltaRule(2, heads, key_dim, value_dim, *weights, 1e-6), 3) for each in pair]
    for layer in layers:
        layer.states.fill_(torch.nan)
    for spans in (
        [(0, 70, -1, 0), (70, 70, 0, 1), (70, 72, 1, 2)],
        [(0, 1, 0, 0), (1, 9, 2, 2), (9, 11, -1, 1)],
    ):
        x = torch.randn(spans[-1][1], channels + heads * (value_dim + 2)).to(pair[0].dtype)
        assert_close(*(layer(x, torch.tensor(spans, dtype=torch.int32)) for layer in layers), x.dtype, 5)
