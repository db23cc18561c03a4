"""GGUF files that the `gguf` package wrote, against the models that they were written from."""

import io
import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.models import build
from batchgen.engine.models.packed_size import packed_size
from batchgen.engine.models.quantized.gguf_blocks import packed_blocks
from batchgen.errors import JobError
from batchgen.job.sections import ModelSpec
from batchgen.model import checkpoint, gguf_file
from batchgen.model.gguf_tokenizer import gguf_tokenizer
from batchgen.model.language_model import find_model
from tests.engine.models import zoo
from tests.engine.models.running import assert_matches, load
from tests.support.gguf_files import Type, write_gguf, write_small_gguf
from tests.support.packed import assert_nearly_the_same, count_weights, spy_on

pytestmark = pytest.mark.xdist_group("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 96}
# A file does not say these, so they are as in the published models.
GEMMA3 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "query_pre_attn_scalar": 16,
    "rope_parameters": zoo.GEMMA3["rope_parameters"]
    | {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}},
}


def specimen(family, **settings):
    return replace(zoo.ZOO[family], settings=zoo.ZOO[family].settings | SIZES | settings)


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("llama2", Type.BF16, {}),
        ("llama3", Type.Q4_0, {}),
        ("llama-biases", Type.Q5_1, {}),
        ("qwen2", Type.F16, {"use_sliding_window": False}),
        ("qwen3", Type.Q8_0, {}),
        ("qwen3-moe", Type.Q4_1, {"norm_topk_prob": True}),
        ("gemma3-text", Type.Q8_0, GEMMA3),
    ],
)
def test_logits_are_those_of_the_model_with_its_weights_rounded(tmp_path, family, kind, settings):
    reference = zoo.build(specimen(family, **settings))

    def add_divisors(writer):
        plain = 1e3 ** -(torch.arange(0, 16, 2) / 16)
        writer.add_tensor("rope_freqs.weight", (plain / reference.model.rotary_emb.inv_freq).numpy())

    change = add_divisors if family == "llama3" else None
    file = write_gguf(zoo.save(reference, tmp_path), tmp_path / "model.gguf", kind, change)
    for weight in (each.data for each in reference.parameters() if each.dim() > 1):
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    assert_matches(load(file), reference)


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q4_1, Type.Q4_K])
def test_4_bit_blocks_stay_packed_with_the_values_that_the_library_gives(kind):
    length = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(256, size=(5, 3, length), dtype=np.uint8)
    blocks[..., 1:4:2] &= 0xB7  # so that its float16 are finite and small
    rows = blocks.reshape(5, -1)
    torch.testing.assert_close(
        packed_blocks(rows, kind).unpacked(), torch.from_numpy(gguf.dequantize(rows, kind))
    )


@pytest.mark.parametrize(
    ("wider", "count"), [((), 8), (("v_proj", "down_proj"), 6), (("k_proj", "up_proj"), 8)], ids=str
)
def test_a_4_bit_file_runs_packed_beside_its_wider_matrices(tmp_path, wider, count):
    folder = zoo.save(zoo.build(specimen("llama-biases", num_key_value_heads=2)), tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf", Type.Q4_0, others=dict.fromkeys(wider, Type.Q8_0))
    with spy_on(NativeKernels, "packed_linear") as packed:
        assert_nearly_the_same(model := load(file, dtype="auto"), load(file))
    assert packed.call_count == count
    assert count_weights(packed) == packed_size(model.config, model.config.quantization, 1)[0]


def test_transformers_reads_the_same_model_from_the_file(tmp_path):
    from transformers import AutoModelForCausalLM

    folder = zoo.save(zoo.build(specimen("llama2", num_key_value_heads=2)), tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf", Type.Q4_0)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    assert_matches(load(file), reference)


def test_a_job_gives_the_same_table_from_the_file_as_from_the_folder(project, tiny_model, tmp_path):
    project.rows(["moss", "a <|im_end|> heron é"]).run(None)
    expected = project.table()
    write_gguf(tiny_model, tmp_path / "tiny.gguf", Type.BF16)
    assert project.job(model="tiny.gguf").run(None).generated == 2
    assert project.table() == expected
    assert project.job(model={"name": ".", "file": "tiny.gguf"}).run(None).generated == 0


def test_sentencepiece_joins_the_pair_with_the_best_score_first():
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<s>", "<b>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    own = {"model": "llama", "tokens": tokens, "bos_token_id": 0}
    own |= {"token_type": [3, 4, *[6] * 256, *[1] * len(pieces)], "scores": [*[0] * 258, *pieces.values()]}
    definition, settings = gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in own.items()})
    encoded = Tokenizer.from_str(definition).encode("abc ab!<b>")
    assert [tokens[n] for n in encoded.ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0x21>", "<b>"]
    assert settings["bos_token"] == "<s>"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.add_string("general.architecture", "mamba"), "its architecture is `mamba`"),
        (lambda x: x.add_uint16("split.count", 2), "llama-gguf-split --merge"),
        (lambda x: x.add_tokenizer_pre("new"), "splits words as `new`"),
        (lambda x: x.add_rope_dimension_count(8), "only part of each head"),
        (lambda x: x.add_tensor("blk.0.ffn_up.scale", np.ones(1, np.float32)), "`blk.0.ffn_up.scale`"),
        (lambda x: x.add_tensor("blk.0.ffn_up.bias", np.ones(96, np.int8)), "of the type I8"),
        (lambda x: x.kv_data[0].pop("tokenizer.ggml.model"), "header of a.gguf has no"),
    ],
)
def test_what_is_not_supported_is_refused_from_the_header(tmp_path, change, message):
    with pytest.raises(JobError, match=message):
        find_model(ModelSpec(name=write_small_gguf(tmp_path / "a.gguf", change)), tmp_path)


@pytest.mark.parametrize("kept", [0, 3, 2000, -100])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kept):
    file = write_small_gguf(tmp_path / "a.gguf")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(JobError, match="cannot read a.gguf as GGUF.*Download it again"):
        load(file)


def test_a_file_on_the_hub_is_known_from_its_start_and_fetched_only_if_it_fits(tmp_path, monkeypatch):
    content, snapshot, fetched = write_small_gguf(tmp_path / "a.gguf").read_bytes(), tmp_path / "abc123", []

    class Remote(io.BytesIO):
        size = len(content)

    def download(name, revision, patterns, **options):
        if "a.gguf" in patterns:
            snapshot.mkdir()
            fetched.append((snapshot / "a.gguf").write_bytes(content))
        return snapshot

    monkeypatch.setattr(checkpoint, "_snapshot", download)
    monkeypatch.setattr("huggingface_hub.HfFileSystem.open", lambda *_: Remote(content))
    monkeypatch.setattr(gguf_file, "HEADER_BYTES", len(content) // 8)
    model = find_model(ModelSpec(name="someone/tiny", file="a.gguf"), tmp_path)
    assert model.identity == "someone/tiny@abc123/a.gguf"
    assert json.loads(model.checkpoint.text("config.json"))["num_hidden_layers"] == 2
    kernels = load(tmp_path / "a.gguf").kernels
    with monkeypatch.context() as patch, pytest.raises(JobError, match="once they are unpacked from gguf"):
        patch.setattr(build, "free_memory", lambda: 2 * len(content))
        build.build_model(model.source, kernels)
    assert not fetched
    build.build_model(model.source, kernels)
    assert fetched == [len(content)]
