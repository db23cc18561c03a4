"""The native product with a 4-bit matrix, on every build that this machine can run."""

import pytest
import torch

from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.packed import GROUPS, Packed, pack, random_packed, stack
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import relative_error


@pytest.fixture(params=usable_builds())
def build(request, two_threads):
    torch.manual_seed(0)
    return request.param


def whole_numbers(rows, depth):
    """Inputs that rounding leaves as they are, in any order of their channels."""
    return torch.where(torch.rand(rows, depth) < 0.5, 127, torch.randint(-127, 128, (rows, depth))).float()


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("group", GROUPS)
def test_products_are_those_of_the_matrix_to_half_of_a_level(build, group, reordered):
    """Only groups under 128 are moved onto levels. A level's step is itself rounded, which adds 8/256."""
    weight, bias, x = random_packed(70, 352, group, reordered), torch.randn(70), whole_numbers(13, 352)
    linear = NativeKernels(build, torch.float32).packed_linear(weight, bias, None)
    in_use, exact = (linear(torch.eye(352)) - bias).T, weight.unpacked()
    errors = (in_use - exact)[:, weight.order if reordered else slice(None)].abs()
    ends = torch.stack([weight.lows, weight.lows + 15 * weight.scales])
    for error, own in zip(errors.split(128, 1), ends.split(128 // group, 2), strict=True):
        level = (own.amax((0, 2)) - own.amin((0, 2))) / 255 * (group < 128)
        assert (error.amax(1) <= (0.5 + 8 / 256) * level + 1e-6).all()
    assert relative_error(linear(x), x @ in_use.T + bias) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gated_product_of_any_inputs_is_close_and_the_same_in_any_batch(build, dtype):
    weight, bias, x = random_packed(2 * 40, 160, 32), torch.randn(80), torch.randn(301, 160).to(dtype)
    linear = NativeKernels(build, dtype).packed_linear(weight, bias, "silu")
    actual = linear(x)
    expected = ReferenceKernels(torch.float32).gated_linear(weight.unpacked(), bias, "silu")(x.float())
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(torch.cat([linear(part) for part in x.split([1, 2, 0, 3, 4, 5, 286])]), actual)


@pytest.mark.parametrize("group", GROUPS)
def test_the_largest_sums_do_not_overflow(build, group):
    values = torch.tensor([[15], [0]], dtype=torch.uint8).expand(2, 256)
    scales = torch.ones(2, 256 // group)
    weight, x = pack(values, scales, -3 * scales, group), torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    actual = NativeKernels(build, torch.float32).packed_linear(weight, None, None)(x)
    torch.testing.assert_close(actual, 256 * torch.tensor([[12.0, -3], [-12, 3]]))


def test_an_outlier_coarsens_only_its_own_slab(build):
    weight, x = random_packed(16, 256, 128), torch.randn(4, 256)
    weight.scales[:, 0] = weight.lows[:, 0] = 0
    x[:, 5] = 1e4
    actual = NativeKernels(build, torch.float32).packed_linear(weight, None, None)(x)
    assert relative_error(actual, x @ weight.unpacked().T) < 0.02


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(build, value):
    x = torch.randn(3, 160)
    x[0], x[1, 150] = 0, value
    out = NativeKernels(build, torch.float32).packed_linear(random_packed(16, 160, 64), None, None)(x)
    assert not out[0].any() and out[1].isnan().all() and out[2].isfinite().all()


def test_only_matrices_that_are_packed_alike_stay_packed_in_a_stack():
    plain, other, reordered = (
        random_packed(8, 128, 32),
        random_packed(8, 128, 64),
        random_packed(8, 128, 32, True),
    )
    again = random_packed(8, 128, 32, True, seed=1)
    for parts in ([plain, plain], [reordered, reordered]):
        assert isinstance(both := stack(parts), Packed)
        assert torch.equal(both.unpacked(), parts[0].unpacked().repeat(2, 1))
    for first, second in ((plain, other), (plain, reordered), (reordered, again)):
        expected = torch.cat([first.unpacked(), second.unpacked()])
        assert torch.equal(stack([first, second]), expected)
        assert torch.equal(stack([first, second.unpacked()]), expected)


def test_a_range_of_inputs_stays_packed_if_it_can_be_made_of_groups():
    weight = random_packed(8, 352, 128)
    for start, stop in ((0, 160), (160, 352), (192, 320)):
        assert torch.equal(weight.with_inputs(start, stop).unpacked(), weight.unpacked()[:, start:stop])
    assert weight.with_inputs(0, 176) is None and random_packed(8, 64, 32, True).with_inputs(0, 32) is None
