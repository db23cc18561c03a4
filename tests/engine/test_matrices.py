"""The native matrix products, in every build that this machine can run."""

import pytest
import torch

from batchgen.engine.kernels.int8 import NativeInt8Kernels
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.onednn import OneDnnLinear, has_onednn_bf16
from tests.support.kernels import NATIVE_CASES, assert_close


@pytest.fixture(params=NATIVE_CASES, ids=str)
def kernels(request, two_threads):
    torch.manual_seed(0)
    return NativeKernels(*request.param)


@pytest.mark.parametrize(
    "shape", [(1, 2, 1), (7, 30, 65), (200, 64, 130), (13, 1700, 40), (0, 8, 8)], ids=str
)
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_products_match_float64(kernels, shape, stored):
    rows, depth, columns = shape
    x = torch.randn(rows, depth).to(kernels.dtype)
    weight, bias = (torch.randn(columns, depth) / depth**0.5).to(stored), torch.randn(columns)
    tolerance = {torch.float32: 2e-5, torch.int16: 1.5e-3, torch.bfloat16: 4e-2}[kernels.operands]
    for offset in (None, bias):
        expected = x.double() @ weight.double().T + (0 if offset is None else offset)
        actual = kernels.linear(weight, offset)(x)
        assert actual.dtype == kernels.dtype and actual.is_contiguous()
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shape", [(7, 30, 33), (100, 1700, 70)], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("kind", [NativeKernels, NativeInt8Kernels])
def test_a_gated_product_is_the_product_and_then_the_gate(kernels, shape, activation, kind):
    (rows, depth, pairs), own = shape, kind(kernels.library.build, kernels.operands)
    x = torch.randn(rows, depth).to(own.dtype)
    weight, bias = (torch.randn(2 * pairs, depth) / depth**0.5).bfloat16(), torch.randn(2 * pairs)
    expected = own.gate(own.linear(weight, bias)(x), activation)
    assert_close(own.gated_linear(weight, bias, activation)(x), expected, own.dtype)


@pytest.mark.parametrize("depth", [2, 6, 64, 768, 770, 14336])
def test_the_worst_rows_overflow_no_sum(kernels, depth):
    """Each row meets itself and its opposite: flat ones, single peaks, zeros, and sizes far from 1."""
    peak = torch.eye(3, depth)
    shapes = torch.cat([torch.ones(1, depth), torch.randn(1, depth).sign(), torch.randn(1, depth), peak])
    x = torch.cat([shapes * size for size in (1, -1, 0, 1e-9, 1e9)]).bfloat16()
    actual, wide = kernels.linear(x, None)(x.to(kernels.dtype)).double(), x.double()
    lengths = wide.norm(dim=1)
    assert ((actual - wide @ wide.T).abs() <= 5e-3 * lengths[:, None] * lengths).all()


def test_products_are_no_worse_than_in_bfloat16_beside_outlier_channels(kernels):
    x, weight = torch.randn(40, 4096), torch.randn(50, 4096).bfloat16()
    x[:, 7] *= 200
    weight[:, 7] /= 200
    exact, rounded = x @ weight.float().T, (x.bfloat16().float() @ weight.float().T).bfloat16()
    actual = kernels.linear(weight, None)(x.to(kernels.dtype))
    roundings = 2 if kernels.library.build == "avx512_zen" else 1  # to bf16, and then to int16
    assert (actual - exact).norm() < 1.05 * roundings**0.5 * (rounded - exact).norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [NativeKernels, NativeInt8Kernels])
def test_an_overflow_shows_in_its_own_row_alone(kernels, bad, kind):
    x = torch.randn(3, 900).to(kernels.dtype)
    x[1, 800] = bad
    finite = kind(kernels.library.build, kernels.operands).linear(torch.randn(20, 900), None)(x).isfinite()
    assert finite[::2].all() and not finite[1].any()


@pytest.mark.skipif(not has_onednn_bf16(), reason="torch has no bf16 products for this processor")
def test_the_products_for_amx_are_right_and_the_same_in_any_batch():
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((37, 64), (50, 64), (50,)))
    linear = OneDnnLinear(weight, bias)
    assert_close(linear(x).float(), x.float() @ weight.float().T + bias, torch.bfloat16)
    assert torch.equal(linear(x[:1]), linear(x)[:1])


def test_a_row_comes_out_the_same_in_any_batch(kernels):
    linear, x = (
        kernels.linear(torch.randn(150, 896).bfloat16(), None),
        torch.randn(211, 896).to(kernels.dtype),
    )
    whole = linear(x)
    for start, stop in [(0, 1), (5, 7), (100, 133), (3, 211)]:
        assert torch.equal(linear(x[start:stop].clone()), whole[start:stop])


def test_a_restricted_head_gives_the_full_heads_bits(kernels):
    head, x = kernels.output_head(torch.randn(333, 64).bfloat16()), torch.randn(9, 64).to(kernels.dtype)
    tokens = torch.tensor([0, 5, 63, 64, 200, 332])
    assert torch.equal(head(x, tokens), head(x, None)[:, tokens])


@pytest.mark.parametrize(
    "shape", [(1, 2, 1), (7, 30, 65), (200, 64, 330), (13, 1700, 40), (0, 8, 8)], ids=str
)
def test_int8_matches_its_reference(kernels, shape):
    rows, depth, columns = shape
    x = torch.randn(rows, depth).to(kernels.dtype)
    x[:1] = 0
    weight, bias = torch.randn(columns, depth) / depth**0.5, torch.randn(columns)
    factors = 2.0 ** torch.randint(-1, 2, (depth,))
    native = NativeInt8Kernels(kernels.library.build, kernels.operands, lambda weight: factors)
    reference = native.reference()
    # A value on the edge between two levels may round either way, which moves one row's or column's sums.
    for make in (lambda each: each.linear(weight, bias)(x), lambda each: each.output_head(weight)(x, None)):
        actual, expected = make(native), make(reference)
        torch.testing.assert_close(actual, expected, atol=6e-2, rtol=1e-2)
        assert (~torch.isclose(actual, expected, atol=1e-4, rtol=0)).sum() <= actual.numel() / 3


def test_int8_survives_outlier_channels_and_is_the_same_in_any_batch(kernels):
    x, weight = torch.randn(211, 576), torch.randn(150, 576).bfloat16()
    x[:, 7] *= 60
    weight[:, 7] /= 60
    x = x.to(kernels.dtype)
    linear = NativeInt8Kernels(kernels.library.build, kernels.dtype).linear(weight, None)
    whole, exact = linear(x), x.float() @ weight.float().T
    assert (whole - exact).norm() / exact.norm() < 0.04  # unrotated, it would be over 0.1
    for start, stop in [(0, 1), (100, 133)]:
        assert torch.equal(linear(x[start:stop].clone()), whole[start:stop])


@pytest.mark.parametrize("at_the_limit", [1, 2, 4, 16, 64])
def test_int8_sums_do_not_saturate(kernels, at_the_limit):
    """Rotated, so many neighbouring channels of every 64 are at the limit, and the rest are zero."""
    x = torch.zeros(2, 4096, dtype=kernels.dtype)
    x[0, ::at_the_limit], x[1, ::at_the_limit] = 1, -1
    actual = NativeInt8Kernels(kernels.library.build, kernels.operands).linear(x, None)(x)
    torch.testing.assert_close(actual.float(), x.float() @ x.float().T, atol=0, rtol=0.02)
