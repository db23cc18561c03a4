"""Every native build that this machine can run, against the torch reference."""

import pytest
import torch

from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.kernels.interface import DeltaRule, Heads
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels
from tests.support.kernels import NATIVE_CASES, assert_close, check_attention, check_rowwise, variant


@pytest.fixture(params=NATIVE_CASES, ids=str)
def pair(request, two_threads):
    torch.manual_seed(0)
    native = NativeKernels(*request.param)
    return native, ReferenceKernels(native.dtype)


def test_the_native_kernels_are_built():
    assert usable_builds()


@pytest.mark.parametrize("width", [2, 30, 576])
def test_norm_and_activation(pair, width):
    check_rowwise(pair, width)


@pytest.mark.parametrize(
    "shape", [(9, 3, 64), (4, 4, 128), (8, 1, 32), (7, 1, 80), (2, 1, 256), (4, 2, 96), (2, 2, 6)], ids=str
)
def test_attention_on_ragged_batches_with_poisoned_pages(pair, shape):
    check_attention(pair, Heads(*shape, scale=shape[2] ** -0.5), rotary_dim=shape[2])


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
def test_attention_variants(pair, features, rotary_dim):
    check_attention(pair, variant(features), rotary_dim)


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
