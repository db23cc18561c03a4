"""An answer is stored under the identity of the files that gave it, whenever those are replaced."""

import json
import shutil

import duckdb
import pytest
import torch
from safetensors.torch import save_file

import batchgen
from batchgen import BatchgenError
from batchgen.job.file import load_job
from batchgen.model.language_model import find_model
from batchgen.store.answers import AnswerStore
from tests.cluster.support import InProcess, run_on
from tests.support.jobs import Project
from tests.support.models import CHATML, tokenizer_json, write_model
from tests.support.saving import save_after_each_step

WEIGHTS = "model/model.safetensors"
FILES = [WEIGHTS, "model/config.json", "model/tokenizer.json", "model/tokenizer_config.json"]
FILES += ["adapter/adapter_model.safetensors", "adapter/adapter_config.json"]
CHANGED = "changed while it was in use"


def write_version(folder, number):
    """Every file differs from those of the other version."""
    template = CHATML + " " * number
    write_model(
        folder / "model", seed=number, adds_bos=bool(number), chat_template=template, rope_theta=9 + number
    )
    (folder / "adapter").mkdir()
    generator, name = torch.Generator().manual_seed(number), "model.layers.0.self_attn.q_proj.lora_"
    shapes = {f"{name}A.weight": (2, 64), f"{name}B.weight": (64, 2)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter/adapter_model.safetensors")
    (folder / "adapter/adapter_config.json").write_text(json.dumps({"lora_alpha": 1 + number}))


@pytest.fixture
def job(tmp_path):
    write_version(tmp_path, 0)
    write_version(tmp_path / "next", 1)
    job = Project(tmp_path, "model").job(schema=None, max_tokens=4, max_error_rate=1)
    job.replace = lambda file: (tmp_path / "next" / file).replace(tmp_path / file)
    job.overwrite = lambda file: shutil.copyfile(tmp_path / "next" / file, tmp_path / file)
    job.job(model={"name": "model", "adapter": "adapter"}, engine={"max_sequences": 1})
    return job.rows(["the oak", "a heron", "moss", "tide tables"])


def once(condition, action):
    waiting = [action]
    return lambda summary: waiting and condition(summary) and waiting.pop()()


def loading(summary):
    return summary.phase == "loading"


def stored(job):
    return AnswerStore(job.state).stats().answers


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("how", ["replace", "overwrite"])
def test_a_change_before_the_weights_load_stops_the_run(job, how, file):
    with pytest.raises(BatchgenError, match=f"{file} {CHANGED}") as caught:
        job.run(None, watch=once(loading, lambda: getattr(job, how)(file)))
    assert (caught.value.exit_code, stored(job)) == (1, 0)


@pytest.mark.parametrize("change", ["replace", "truncate", "delete"])
def test_so_does_a_change_while_they_load(job, monkeypatch, change):
    from batchgen.engine import loader

    load, path = loader.load_model, job.folder / WEIGHTS
    changes = {"replace": lambda: job.replace(WEIGHTS), "truncate": lambda: path.write_bytes(b"0")}
    monkeypatch.setattr(
        loader, "load_model", lambda *given: (changes.get(change, path.unlink)(), load(*given))[1]
    )
    with pytest.raises(BatchgenError, match=CHANGED):
        job.run(None)
    assert stored(job) == 0


def test_the_tokenizer_and_template_in_use_are_those_of_the_identity(job):
    loaded = load_job(job.file)
    model = find_model(loaded.model, loaded.base)
    for file in FILES:
        job.replace(file)
    assert (model.chat_template, model.tokenizer.definition) == (CHATML, tokenizer_json())
    assert model.source.adapter.settings == {"lora_alpha": 1}
    assert find_model(loaded.model, loaded.base).identity != model.identity


def test_files_that_are_replaced_whole_after_loading_change_nothing(job):
    job.run(None)
    expected = job.column("result")
    watch = once(lambda summary: summary.rows_done == 1, lambda: [job.replace(file) for file in FILES])
    assert job.run(None, fresh=True, watch=watch).generated == 4 and job.column("result") == expected
    assert job.run(None).generated == 4 and job.column("result") != expected


def test_loaded_weights_that_are_overwritten_stop_the_run(job, monkeypatch):
    save_after_each_step(monkeypatch)
    shutil.copytree(job.folder / "model", job.folder / "copy")
    with pytest.raises(BatchgenError, match=CHANGED):
        job.run(None, watch=once(lambda summary: summary.rows_done == 2, lambda: job.overwrite(WEIGHTS)))
    # The copy has the same identity, and must not be given the weights that are still in memory.
    assert job.job(model={"name": "copy", "adapter": "adapter"}).run(None).generated == 2
    resumed = job.column("result")
    shutil.copytree(job.folder / "copy", job.folder / "third")
    job.job(model={"name": "third", "adapter": "adapter"}).run(None, fresh=True)
    assert job.column("result") == resumed


def test_a_sql_function_says_to_register_it_again(job):
    with duckdb.connect() as con:
        batchgen.register(con, "f", job.job(state=str(job.state)).file)
        job.replace(WEIGHTS)
        with pytest.raises(duckdb.Error, match="register the function again"):
            con.sql("SELECT f('a')").fetchall()
        assert stored(job) == 0
        activity = batchgen.register(con, "f", job.file)
        con.sql("SELECT f('a')").fetchall()
    assert activity.generated == stored(job) == 1


@pytest.mark.parametrize("file", [WEIGHTS, FILES[3], FILES[4]])
@pytest.mark.parametrize("moment", ["planned", "lacks", "load"])
def test_a_cluster_stops_too(job, moment, file):
    change = once(lambda now: now == moment, lambda: job.replace(file))
    backend = InProcess(lambda process, method, arguments: change(method))
    with pytest.raises(BatchgenError, match="changed while it was"):
        run_on(job, backend, 1, watch=lambda summary: loading(summary) and change("planned"))
    assert stored(job) == 0
