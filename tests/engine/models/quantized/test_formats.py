"""Each format's arithmetic, on a matrix that its own library packed and unpacked; see record.py."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from batchgen.engine.models.quantized.scaled import Scaled
from batchgen.engine.models.quantized.settings import Quantization, read_quantization
from batchgen.engine.models.weights import open_tensors
from batchgen.errors import JobError
from tests.engine.models.quantized.record import CASES


def recorded(name):
    file = Path(__file__).parent / "fixtures" / f"{name}.safetensors"
    with safe_open(file, "pt") as opened:
        settings = json.loads(opened.metadata()["quantization_config"])
    return file, read_quantization({"model_type": "llama", "quantization_config": settings})


@pytest.mark.parametrize("name", CASES)
def test_a_matrix_unpacks_to_what_its_own_library_gives(name):
    file, quantization = recorded(name)
    tensors = open_tensors([file], quantization)
    assert set(tensors) == {"up_proj.weight", "expected"}
    torch.testing.assert_close(tensors.read("up_proj.weight"), tensors.read("expected"), atol=0, rtol=1e-6)


@pytest.mark.parametrize("name", ["awq", "gptq-4", "gptq-v2", "packed-4", "packed-4-asymmetric"])
def test_a_4_bit_matrix_stays_packed_with_the_values_that_its_own_library_gives(name):
    file, quantization = recorded(name)
    tensors = open_tensors([file], quantization)
    packed = tensors.read_packed("up_proj.weight")
    assert (packed.order is not None) == (name == "gptq-4")
    torch.testing.assert_close(packed.unpacked(), tensors.read("expected"), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("size", "groups", "stays"),
    [
        (16, torch.arange(96) // 16, False),
        (64, (torch.arange(96) < 64).int(), False),  # only the last group may be short
        (64, (torch.arange(96) % 3 == 0).int(), True),
        (32, torch.arange(96) % 2, False),
        (96, None, True),
    ],
)
def test_groups_that_are_small_or_uneven_do_not_stay_packed(size, groups, stays):
    scales, values = torch.rand(8, -(-96 // size)), torch.randint(16, (8, 96), dtype=torch.uint8)
    settings = Quantization("gptq", blocks=frozenset([(1, size)]))
    matrix = Scaled.checked(values, scales, 9 * torch.rand_like(scales), groups, settings, 4)
    assert (matrix.packed() is not None) == stays
    if stays:
        torch.testing.assert_close(matrix.packed().unpacked(), matrix.unpacked())


@pytest.mark.parametrize("name", ["packed-4-asymmetric", "int8-asymmetric"])
def test_asymmetric_values_are_not_read_without_their_zero_points(tmp_path, name):
    file, quantization = recorded(name)
    save_file({key: x for key, x in load_file(file).items() if "zero" not in key}, tmp_path / "weights")
    with pytest.raises(JobError, match="its `weight_zero_point` is missing"):
        open_tensors([tmp_path / "weights"], quantization).read("up_proj.weight")


def test_each_of_a_stack_of_experts_gets_its_own_scales(tmp_path):
    parts = load_file(recorded("fp8-block")[0])
    values, scales, expected = parts["up_proj.weight"], parts["up_proj.weight_scale"], parts["expected"]
    stacks = {
        "experts.up_proj": values.repeat(2, 1, 1),
        "experts.up_proj_scale_inv": torch.stack([scales, 2 * scales]),
    }
    save_file(stacks, tmp_path / "weights")
    tensors = open_tensors([tmp_path / "weights"], Quantization("fp8", blocks=frozenset([(24, 24)])))
    torch.testing.assert_close(tensors.read("experts.up_proj"), torch.stack([expected, 2 * expected]))
