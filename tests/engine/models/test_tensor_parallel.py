"""Real processes over gloo, on loopback."""

import pytest
import torch

from batchgen.answering import engines
from batchgen.engine.loader import load_model
from batchgen.engine.settings import EngineSettings, Precision
from batchgen.errors import BatchgenError, JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.engine.models import zoo
from tests.engine.models.running import branching_prompts, load, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]


def sharded(folder, size):
    source = find_model(ModelSpec(name=folder), folder).source
    return load_model(source, EngineSettings(device="cpu", tensor_parallel=size), Precision("float32"))


@pytest.mark.parametrize(
    ("family", "size"), [("llama-biases", 2), ("llama2", 3), ("gemma2", 2), ("phi3", 2), ("qwen3.5-text", 2)]
)
def test_shards_give_the_unsharded_logits(tmp_path, family, size):
    folder, prompts = zoo.save(zoo.build(zoo.ZOO[family]), tmp_path), branching_prompts()
    whole, model = load(folder), sharded(folder, size)
    expected = run(whole, prompts)
    for crowded in (True, False):  # a second engine, with a cache of its own
        tokens, logits, _ = run(model, prompts, crowded=crowded)
        torch.testing.assert_close(logits, expected[1], atol=1e-4, rtol=0)
        assert tokens == expected[0]
    assert model._own.cache_bytes_per_token == whole.cache_bytes_per_token // 2


def test_a_job_survives_a_dead_shard_by_running_again(project, monkeypatch):
    monkeypatch.setattr(engines.PROCESS_ENGINES, "_loaded", {})
    project.job(model={"name": project.keys["model"], "dtype": "float32"}).rows(["heron", "moss"]).run(None)
    expected = project.table()
    project.job(engine={"tensor_parallel": 2, "device": "cpu"}).run(None, fresh=True)
    [model] = engines.PROCESS_ENGINES._loaded.values()
    model.followers[0].kill()
    with pytest.raises(BatchgenError, match="a shard of the model failed"):
        project.run(None, fresh=True)
    project.run(None, fresh=True)
    assert project.table() == expected


@pytest.mark.parametrize(("family", "size", "message"), [("qwen3", 3, "2 at most"), ("gpt2", 2, "fused")])
def test_what_cannot_be_sharded_is_refused(tmp_path, family, size, message):
    with pytest.raises(JobError, match=message):
        sharded(zoo.save(zoo.build(zoo.ZOO[family]), tmp_path), size)
