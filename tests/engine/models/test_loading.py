"""Shards, adapters, remote code, and all that is refused before any weight is read."""

import json
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchgen.engine.models import build
from batchgen.errors import JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from benchmarks.models import GPT2, SMOL, pinned
from tests.engine.models import zoo
from tests.engine.models.running import assert_matches, edit_config, load
from tests.support.jobs import ROOT
from tests.support.models import write_model

pytestmark = pytest.mark.xdist_group("transformers")


@pytest.mark.parametrize("family", ["llama2", "mixtral"])
def test_sharded_weights(tmp_path, family):
    reference = zoo.build(zoo.ZOO[family])
    folder = zoo.save(reference, tmp_path, max_shard_size="30KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches(load(folder), reference)
    shards[1].unlink()
    with pytest.raises(JobError, match=f"has no {shards[1].name}"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama2", {"target_modules": "all-linear"}),
        ("llama2", {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("phi3", {"target_modules": ["qkv_proj"], "use_rslora": True}),
        (
            "qwen3",
            {"target_modules": ["q_proj", "up_proj"], "use_dora": True, "alpha_pattern": {"up_proj": 3}},
        ),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_merged_as_peft_applies_it(tmp_path, family, options):
    import peft

    base = zoo.build(zoo.ZOO[family])
    folder = zoo.save(base, tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **options)).eval()
    with torch.no_grad():
        for weight in (each for each in adapted.parameters() if each.requires_grad):
            weight.add_(torch.randn_like(weight) / 10)
    adapted.save_pretrained(tmp_path / "adapter")

    assert_matches(load(folder, adapter=tmp_path / "adapter"), adapted)
    plain, merged = (
        find_model(ModelSpec(name=folder, adapter=x), folder) for x in (None, tmp_path / "adapter")
    )
    assert plain.identity != merged.identity


@pytest.mark.parametrize(
    ("settings", "tensor", "message"),
    [
        ({"peft_type": "IA3"}, "layers.0.mlp.up_proj", "only LoRA"),
        ({}, "layers.9.mlp.up_proj", "fits nothing in this model"),
        ({}, "layers.0.mlp.down_proj", "has the shape"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_model, tmp_path, settings, tensor, message):
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    pair = {"lora_A": torch.ones(2, 64), "lora_B": torch.ones(96, 2)}
    named = {f"base_model.model.model.{tensor}.{part}.weight": x for part, x in pair.items()}
    save_file(named, tmp_path / "adapter_model.safetensors")
    with pytest.raises(JobError, match=message):
        load(tiny_model, adapter=tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with `hqq`.*unquantized release"),
        ({"model_type": "mamba"}, "`mamba` is not supported.*cannot be paged"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "from_the_future"}, "does not know it"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not write"),
        ({"auto_map": {"AutoModelForCausalLM": "own.OwnModel"}}, "trust_remote_code: true"),
        ({"num_attention_heads": 0}, "makes no sense"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_no_weights_there(tmp_path, config, message):
    folder = write_model(tmp_path)
    (folder / "model.safetensors").unlink()
    edit_config(folder, **config)
    with pytest.raises(JobError, match=message):
        load(folder)


def test_a_model_too_big_is_refused_before_its_weights_are_fetched(tiny_model, monkeypatch):
    monkeypatch.setattr(build, "free_memory", lambda: 150_000)
    monkeypatch.setattr(build, "open_weights", lambda source: pytest.fail("the weights were fetched"))
    with pytest.raises(JobError, match="Set `model.quantize: int8`, or use a machine with more memory"):
        load(tiny_model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update({"model.layers.0.extra.weight": torch.ones(2)}), "which no `llama` model has"),
        (lambda x: x.pop("model.norm.weight"), "no tensor `norm.weight`"),
        (lambda x: x.update({"model.norm.weight": torch.ones(3)}), "config.json implies"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(tmp_path, change, message):
    file = write_model(tmp_path) / "model.safetensors"
    weights = {name: x.clone() for name, x in load_file(file).items()}
    change(weights)
    save_file(weights, file)
    with pytest.raises(JobError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_attn_factor_multiplies_the_gain_of_yarn(tmp_path, family):
    specimen, yarn = zoo.ZOO[family], {"factor": 4.0, "original_max_position_embeddings": 256}
    settings = specimen.settings | zoo.rope("yarn", **yarn, attention_factor=1.0)
    reference = zoo.build(replace(specimen, settings=settings))
    folder = zoo.save(reference, tmp_path)
    edit_config(folder, **zoo.rope("yarn", **yarn, attn_factor=0.8782488562869419))  # 1 / (1 + 0.1 ln 4)
    assert_matches(load(folder), reference)


def test_remote_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    import transformers.dynamic_module_utils

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    reference = zoo.build(zoo.ZOO["llama2"])
    folder, mark = zoo.save(reference, tmp_path / "model"), tmp_path / "it-ran"
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaForCausalLM\n"
        f"pathlib.Path({str(mark)!r}).touch()\nclass OwnModel(LlamaForCausalLM): pass\n"
    )
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.OwnModel"})
    with pytest.raises(JobError, match="trust_remote_code"):
        load(folder)
    assert not mark.exists()
    assert_matches(load(folder, trust_remote_code=True), reference)
    assert mark.exists()


@pytest.mark.slow
def test_a_pinned_revision_loads_offline_and_an_uncached_model_says_why_not(smol, project, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.job(model=pinned(SMOL)).rows(["hello"])
    assert json.loads(project.command("run", "--json").stdout)["revision"] == smol.name
    refused = project.job(model="nobody/nothing").command("run")
    assert refused.returncode == 2 and "HF_HUB_OFFLINE is set" in refused.stderr


@pytest.mark.slow
def test_the_fused_path_never_imports_transformers(project):
    script = "import sys, batchgen; batchgen.run(sys.argv[1]); sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, project.rows(["a"]).file]).returncode == 0


@pytest.mark.slow
def test_gpt2_on_its_real_weights(tmp_path, project):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    checkpoint = find_model(ModelSpec(**pinned(GPT2)), ROOT).checkpoint
    checkpoint.weight_files()
    folder = checkpoint.folder
    texts = [
        f"The lighthouse was built in 1871 from granite. It is {end}" for end in ("very", "now a", "open")
    ]
    prompts = AutoTokenizer.from_pretrained(folder)(texts).input_ids
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_matches(load(folder), reference, prompts, tolerance=5e-3)
    summary = project.job(model=pinned(GPT2)).rows(texts).run(None)
    assert summary.ok + summary.truncated == 3


def test_a_moved_folder_is_the_same_model(tiny_model, tmp_path):
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    (moved / "vocab.json").write_text("{}")  # which is not read where there is a tokenizer.json
    assert len({find_model(ModelSpec(name=each), ROOT).identity for each in (tiny_model, moved)}) == 1


@pytest.mark.slow
def test_a_gated_model_is_asked_for_with_the_usual_token_and_a_refusal_is_explained(project, tmp_path):
    tokens = []

    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            if "someone/gated" in self.path:
                tokens.append(self.headers["Authorization"])
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_TOKEN": "hf_test",
            "HF_HOME": str(tmp_path),
        }
        done = project.job(model="someone/gated").rows(["a"]).command("plan", env=own)
        hub.shutdown()
    assert done.returncode == 2 and "is gated. Accept its terms" in done.stderr
    assert set(tokens) == {"Bearer hf_test"}
