"""The Triton product with a 4-bit matrix, alone and in a model."""

import pytest
import torch

from batchgen.engine.kernels import selfcheck
from batchgen.engine.kernels.packed import random_packed
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.triton import int4
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.loader import load_model
from batchgen.engine.settings import EngineSettings, Precision
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.support.gguf_files import Type, write_gguf
from tests.support.kernels import assert_close


@pytest.mark.parametrize(
    ("rows", "group", "reordered", "dtype"),
    [(33, 32, False, torch.float16), (130, 64, True, torch.bfloat16), (1, 128, False, torch.float16)],
    ids=str,
)
def test_products_are_those_of_the_unpacked_matrix(device, rows, group, reordered, dtype):
    """No size is a whole number of blocks, and the last group is short."""
    torch.manual_seed(0)
    weight, bias = random_packed(140, 160, group, reordered), torch.randn(140)
    x, kernels, reference = (
        torch.randn(rows, 160).to(dtype),
        TritonKernels(dtype, device),
        ReferenceKernels(dtype),
    )
    assert_close(
        kernels.packed_linear(weight, bias, None)(x.to(device)),
        reference.linear(weight.unpacked(), bias)(x),
        dtype,
    )
    gated = kernels.packed_linear(weight, None, "silu")
    assert_close(
        gated(x[:2].to(device)), reference.gated_linear(weight.unpacked(), None, "silu")(x[:2]), dtype
    )
    assert gated(x[:0].to(device)).shape == (0, 70)


@pytest.mark.slow
def test_a_model_stays_packed_only_if_the_product_passes_the_self_check(
    tiny_model, tmp_path, device, monkeypatch, caplog
):
    file = write_gguf(tiny_model, tmp_path / "a.gguf", Type.Q4_0)
    source, batch = find_model(ModelSpec(name=file), tmp_path).source, selfcheck.sample_batch([([0], 0, 5)])
    monkeypatch.setattr(
        "batchgen.engine.gpu.check.selfcheck.check_kernels", lambda *_: ()
    )  # tested elsewhere

    def load():
        model = load_model(
            source, EngineSettings(kernels="triton", device=str(device)), Precision("bfloat16")
        )
        with torch.inference_mode():
            return model.kernels, model.head(model.forward(batch, model.new_cache(1)), None)

    kernels, packed = load()
    assert kernels.name == "triton" and kernels.packed
    right = int4.Int4Linear.__call__
    monkeypatch.setattr(
        int4.Int4Linear, "__call__", lambda self, x: right(self, x) * (1 + (len(x) > 64) / 10)
    )
    kernels, unpacked = load()
    assert kernels.name == "reference" and "failed their self-check (4-bit products" in caplog.text
    assert selfcheck.relative_error(packed, unpacked) < selfcheck.TOLERANCES[torch.bfloat16]
