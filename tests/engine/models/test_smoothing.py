"""`quantize: int8` on tiny random models with outlier channels, as trained ones have."""

import pytest
import torch

from batchgen.engine.kernels.builds import WITH_INT8_ATTENTION, usable_builds
from batchgen.engine.models import build
from tests.engine.models import zoo
from tests.engine.models.running import branching_prompts, expected_logits, load, run

pytestmark = pytest.mark.xdist_group("transformers")


def with_outliers(family):
    """Two channels of every norm grow, and the matrices after it make up for that."""
    reference = zoo.build(zoo.ZOO[family])
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            if name.endswith(("layernorm.weight", "model.norm.weight")):
                weight[[3, 17]] *= 64
            elif any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate", "up_proj", "lm_head")):
                weight[..., [3, 17]] /= 64
    return reference


def error(model, reference):
    prompts = branching_prompts()
    tokens, logits, _ = run(model, prompts)
    expected = expected_logits(reference, prompts, tokens)
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float32"])
@pytest.mark.parametrize("family", ["llama2", "mixtral"])
def test_outlier_channels_cost_little(tmp_path, family, dtype, monkeypatch):
    reference = with_outliers(family)
    folder = zoo.save(reference, tmp_path)
    smoothed = error(load(folder, dtype=dtype, quantize="int8"), reference)
    monkeypatch.setattr(build, "build_smoothed", lambda assemble, kernels: assemble(kernels))
    assert smoothed < 0.1 and 2 * smoothed < error(load(folder, dtype=dtype, quantize="int8"), reference)


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5", "qwen3-next", "gpt2", "gpt-oss"])
def test_every_path_loads_and_stays_close(tmp_path, family):
    reference = zoo.build(zoo.ZOO[family])
    assert error(load(zoo.save(reference, tmp_path), dtype="auto", quantize="int8"), reference) < 0.2


def test_a_model_gets_the_same_factors_on_any_number_of_threads(tmp_path):
    folder, before, logits = zoo.save(with_outliers("llama2"), tmp_path), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            logits.append(run(load(folder, dtype="auto", quantize="int8"), branching_prompts())[1])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*logits)


@pytest.mark.skipif(usable_builds()[-1] not in WITH_INT8_ATTENTION, reason="no 8-bit attention here")
@pytest.mark.parametrize(("key_bias", "cached_in_bytes"), [(0, True), (300, False)])
def test_the_cache_has_8_bits_unless_the_keys_are_too_large(tmp_path, key_bias, cached_in_bytes):
    """As in Qwen2.5's first layer, where a bias dwarfs the rest of a key."""
    reference = zoo.build(zoo.ZOO["qwen2"])
    with torch.no_grad():
        reference.model.layers[0].self_attn.k_proj.bias[reference.model.layers[0].self_attn.head_dim - 1] += (
            key_bias
        )
    folder = zoo.save(reference, tmp_path)
    model, wide = (load(folder, dtype="auto", quantize=quantize) for quantize in ("int8", None))
    assert (model.kernels.cached == torch.int8) == cached_in_bytes
    assert (model.cache_bytes_per_token < wide.cache_bytes_per_token) == cached_in_bytes
