"""Which of a model's files reach a worker that shares no disk with the driver."""

import shutil

import pytest

from batchgen.cluster.folders import Arrival, Folder
from batchgen.cluster.setup import WorkerSetup
from batchgen.job.file import load_job
from batchgen.model.language_model import find_model
from tests.support.gguf_files import write_small_gguf


def send(folder):
    arrival = Arrival(folder)
    for chunk in folder.chunks():
        arrival.write(*chunk)
    arrival.finish()


def test_the_older_files_of_a_tokenizer_are_sent(tmp_path):
    needed = {"config.json", "vocab.json", "merges.txt", "tokenizer.model"}
    for name in (*needed, "notes.txt"):
        (tmp_path / name).write_text(name)
    send(folder := Folder.of(tmp_path))
    assert {file.name for file in folder.cached.iterdir()} == needed


@pytest.mark.parametrize("model", ["models/small/a.gguf", {"name": "models", "file": "small/a.gguf"}])
def test_a_gguf_file_is_sent_alone(project, tmp_path, model):
    (tmp_path / "models" / "small").mkdir(parents=True)
    write_small_gguf(tmp_path / "models" / "small" / "a.gguf")
    (tmp_path / "models" / "small" / "other.gguf").write_text("another")
    job = load_job(project.job(model=model).file)
    own = find_model(job.model, job.base)
    setup = WorkerSetup.of(job, own, None, None)
    (folder,) = setup.folders.values()
    send(folder)
    shutil.rmtree(tmp_path / "models")
    assert [file.name for file in folder.cached.iterdir()] == ["a.gguf"]
    assert setup.find_model().identity == own.identity
