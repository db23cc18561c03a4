"""Whole quantized checkpoints on both paths. The formats' arithmetic is held to their libraries elsewhere."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.models import build
from batchgen.engine.models.layers import LayerLoader
from batchgen.engine.models.packed_size import packed_size
from batchgen.engine.models.shard import Shard
from batchgen.errors import JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.engine.models import zoo
from tests.engine.models.running import assert_matches, branching_prompts, edit_config, load, run
from tests.support.models import write_model
from tests.support.packed import assert_nearly_the_same, count_weights, spy_on

pytestmark = pytest.mark.xdist_group("transformers")

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}
INT4 = {"type": "int", "num_bits": 4, "group_size": 128}


def in_blocks(weight):
    blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    parts = {"weight": values.reshape(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
    return parts, (values.float() * scales).reshape(weight.shape)


def by_tensor(weight):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.ones(())}, values.float() * scale


def as_gptq(weight, size=16, reordered=True):
    """Matrices of one width get the same order, as those with the same input do from GPTQ."""
    outputs, inputs = weight.shape
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
    groups = (order if reordered else torch.arange(inputs)) // size
    scales = (weight.abs().max() / 7 * (1 + torch.rand(outputs, -(-inputs // size)))).half()
    values = (weight / scales[:, groups]).round()
    words = ((values.long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()
    zeros = torch.full((scales.shape[1], outputs // 8), 0x77777777, dtype=torch.int32)
    parts = {"qweight": words.T, "qzeros": zeros, "scales": scales.T, "g_idx": groups.int()}
    return parts, values * scales[:, groups]


def quantize(family, folder, quantizer, settings, **sizes):
    """Writes the checkpoint, and gives the model that it stands for."""
    specimen = zoo.ZOO[family]
    model = zoo.build(replace(specimen, settings=specimen.settings | {"hidden_size": 64} | sizes))
    file = zoo.save(model, folder) / "model.safetensors"
    packed, rounded = {}, {name: tensor.float() for name, tensor in load_file(file).items()}
    for name, tensor in rounded.items():
        module = name.removesuffix(".weight")
        if module.endswith(("_proj", "w1", "w2", "w3", "_qkvz")) and "vis" not in name and tensor.dim() == 2:
            parts, rounded[name] = quantizer(tensor)
            packed |= {f"{module}.{part}": each.contiguous() for part, each in parts.items()}
        else:
            packed[name] = tensor.bfloat16()
    save_file(rounded, file, {"format": "pt"})
    reference = type(model).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    for weight in reference.parameters():
        weight.data = weight.data.clone()  # it may be a view of the file
    save_file(packed, file, {"format": "pt"})
    if settings:
        edit_config(folder, quantization_config=settings)
    return reference


def change_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "quantizer", "settings"),
    [
        ("llama2", as_gptq, GPTQ),
        ("phi3", in_blocks, FP8),
        ("ministral3", by_tensor, {"quant_method": "fp8", "weight_block_size": None}),
        ("mixtral", as_gptq, GPTQ),
        ("qwen3-next", in_blocks, FP8),
        ("qwen3.5-moe", in_blocks, FP8),
        ("qwen3-vl", as_gptq, GPTQ),
    ],
)
def test_logits_are_those_of_the_unpacked_model(tmp_path, family, quantizer, settings):
    reference = quantize(family, tmp_path, quantizer, settings)
    assert_matches(load(tmp_path), reference)


def quantize_to_stay_packed(family, folder, reordered=True, inner=192, size=64):
    quantizer = partial(as_gptq, size=size, reordered=reordered)
    settings = GPTQ | {"group_size": size, "desc_act": reordered}
    return quantize(family, folder, quantizer, settings, intermediate_size=inner)


@pytest.mark.parametrize(("family", "count"), [("llama-biases", 8), ("phi3", 8), ("qwen3.5", 9)])
def test_4_bit_matrices_stay_packed_unless_float32_is_asked_for(tmp_path, family, count):
    reference = quantize_to_stay_packed(family, tmp_path)
    with spy_on(NativeKernels, "packed_linear") as packed:
        exact = load(tmp_path)
        assert not packed.called
        model = load(tmp_path, dtype="auto")
        assert packed.call_count == count
    assert_matches(exact, reference)
    assert_nearly_the_same(model, exact)
    crowded, alone = (run(model, branching_prompts(), crowded=x)[1] for x in (True, False))
    assert torch.equal(crowded, alone)


@pytest.mark.parametrize(
    ("reordered", "inner", "group"), [(False, 192, 64), (False, 160, 64), (True, 192, 32)]
)
def test_the_shards_of_a_packed_block_add_up_to_the_whole_and_take_what_was_foreseen(
    tmp_path, reordered, inner, group
):
    """Half of 160 is no whole number of groups."""
    quantize_to_stay_packed("llama-biases", tmp_path, reordered, inner, group)
    edit_config(tmp_path, num_hidden_layers=1)
    source = find_model(ModelSpec(name=tmp_path), tmp_path).source
    kernels, x = NativeKernels(usable_builds()[-1], torch.float32), torch.randn(9, 64)

    def mlp(size):
        weights = build.open_weights(source)
        with spy_on(NativeKernels, "packed_linear") as packed:
            layers = [
                LayerLoader(source.config, weights, kernels, Shard(n, size)).layer(0) for n in range(size)
            ]
        assert count_weights(packed) == packed_size(source.config, source.config.quantization, size)[0]
        return sum(layer.down(layer.gate_up(x)) for layer in layers)

    whole, parts = mlp(1), mlp(2)
    assert (parts - whole).norm() < 0.03 * whole.norm()


def test_transformers_unpacks_blocks_of_fp8_to_the_same_model(tmp_path):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    quantize("qwen3-moe", tmp_path, in_blocks, FP8)
    options = {
        "quantization_config": FineGrainedFP8Config(dequantize=True),
        "experts_implementation": "eager",
    }
    assert_matches(
        load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, **options)
    )


@pytest.mark.parametrize("family", ["llama2", "granite"])
def test_fp8_that_only_hf_quant_config_names_gets_its_scales(tmp_path, family):
    reference = quantize(family, tmp_path, by_tensor, None)
    with pytest.raises(JobError, match="is part of a quantized matrix"):
        load(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_matches(load(tmp_path), reference)


@pytest.mark.parametrize("family", ["llama2", "granite"])
def test_int8_takes_the_unpacked_weights(tmp_path, family):
    quantize_to_stay_packed(family, tmp_path)
    with spy_on(NativeKernels, "packed_linear") as packed:
        models = load(tmp_path), load(tmp_path, dtype="auto", quantize="int8")
    exact, rounded = (run(model, branching_prompts())[1][:, 0] for model in models)
    assert not packed.called
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("family", ["llama2", "granite"])
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("scales", None, "its `scales` is missing"),
        ("qzeros", None, "its `qzeros` is missing"),
        ("scales", torch.ones(3, 80), "do not fit"),
        ("scales", torch.full((4, 80), torch.nan), "not all finite"),
        ("g_idx", torch.full((64,), 4), "does not give each input a group"),
        ("pre_quant_scale", torch.ones(64), "the weights hold `.*pre_quant_scale`"),
    ],
)
def test_a_matrix_whose_parts_are_wrong_is_refused(tmp_path, family, part, value, message):
    quantize(family, tmp_path, as_gptq, GPTQ)
    name = f"model.layers.1.mlp.up_proj.{part}"
    change_weights(tmp_path, lambda x: x.pop(name) if value is None else x.update({name: value}))
    with pytest.raises(JobError, match=message):
        load(tmp_path)


def compressed(format="pack-quantized", weights=INT4, **more):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_in_4bit": True}, "`bitsandbytes`"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo: NVFP4"),
        ({"quant_method": "awq", "version": "GEMV"}, "version: gemv"),
        (GPTQ | {"bits": 3}, "bits: 3"),
        (GPTQ | {"dynamic": {"-:gate": {}, "+:down": {"bits": 3}}}, "bits: 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format: marlin"),
        (compressed("nvfp4-pack-quantized"), "format: nvfp4"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
    ],
)
def test_what_is_not_supported_is_refused_with_no_weights_there(tmp_path, settings, message):
    (write_model(tmp_path, quantization_config=settings) / "model.safetensors").unlink()
    with pytest.raises(JobError, match=f"quantized with .*{message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "advice"),
    [
        ("llama", GPTQ, "gptq.*free. Set `model.quantize: int8`"),
        ("granite", GPTQ, "gptq.*free. Use a"),
        ("llama", compressed("int-quantized"), "compressed-tensors"),
    ],
)
def test_the_unpacked_size_is_what_must_fit(tmp_path, monkeypatch, family, settings, advice):
    write_model(tmp_path, model_type=family, quantization_config=settings)
    monkeypatch.setattr(build, "free_memory", lambda: 150_000)
    monkeypatch.setattr(build, "open_weights", lambda source: pytest.fail("the weights were fetched"))
    with pytest.raises(JobError, match=f"once they are unpacked from {advice}"):
        load(tmp_path, dtype="auto")


def test_a_model_that_fits_only_packed_is_not_refused(tmp_path, monkeypatch):
    quantize_to_stay_packed("llama2", tmp_path)
    source = find_model(ModelSpec(name=tmp_path), tmp_path).source
    weights, wide = source.config.num_parameters, NativeKernels(usable_builds()[-1], torch.float32)
    monkeypatch.setattr(build, "free_memory", lambda: 3 * weights)
    build.check_size(source, wide)
    with pytest.raises(JobError, match="once they are unpacked"):
        build.check_size(build.with_plain_weights(source), wide)
    monkeypatch.setattr(build, "free_memory", lambda: weights // 2)
    with pytest.raises(JobError, match="GB, and this machine has"):
        build.check_size(source, wide)
