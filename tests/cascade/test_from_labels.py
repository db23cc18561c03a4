"""All tables and labels in these tests are model-written."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.cascade import from_labels
from batchgen.errors import JobError
from benchmarks.teachers import TOPICS, messages
from tests.support.embedder import WordEmbedder
from tests.support.jobs import obj


def labels(kind="easy", rows=400):
    texts, topics = zip(*messages(kind, rows, seed=1), strict=True)
    return {"text": list(texts), "gold_result": list(topics)}


@pytest.fixture
def taught(cascaded):
    pq.write_table(pa.table(labels()), cascaded.project.folder / "labels.parquet")
    return cascaded.job(model=None, labels="labels.parquet", cascade={"teacher": "labels"})


def test_the_student_answers_every_row_with_no_model_and_no_torch(taught):
    taught.rows(messages("easy", 200), messages("easy", 2, seed=1), [(None, None)])
    code = (
        "import sys, batchgen; batchgen.run(sys.argv[1]); print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, taught.project.file], text=True) == "set()\n"
    summary = taught.run()
    assert (summary.by_student, summary.by_label, summary.skipped, summary.generated) == (200, 2, 1, 0)
    low, high = summary.cascade["interval"]
    assert 0.9 < low < summary.cascade["accuracy"] <= high and taught.agreement() > 0.95
    assert summary.cascade["held_out_rows"] == 400


def test_held_out_accuracy_is_not_that_of_the_training_rows(taught, monkeypatch):
    embedder = WordEmbedder(monkeypatch, taught.project.folder / "embedder")
    pq.write_table(pa.table(labels("hard")), taught.project.folder / "labels.parquet")
    report = taught.job(embedder=embedder.name).table("hard").run().cascade
    assert report["interval"][0] < taught.agreement() < report["interval"][1] < 0.75


def test_it_is_trained_once_for_the_same_labels(taught, monkeypatch):
    taught.table("easy", 50).run()
    before = taught.cells()
    with monkeypatch.context() as patch:
        patch.delattr(from_labels, "train")
        taught.table("easy", 80).run()
    assert taught.cells()[:50] == before
    changed = labels() | {"gold_result": ["returns"] * 400}
    pq.write_table(pa.table(changed), taught.project.folder / "labels.parquet")
    taught.run()
    assert set(taught.cells()) == {("returns", "student")}


def test_every_command_works_without_a_model(taught, cli):
    truth = dict(messages("easy", 60))
    file = taught.project.rows(list(truth), gold_result=list(truth.values())).file
    assert (
        cli("plan", file, "--estimate", "--json").json["rows"] == 60
        and "no model" in cli("plan", file).stdout
    )
    assert cli("preview", file, "--json").json["rows"][0]["answer"]["_source"] == "student"
    assert cli("status", file, "--json").json["answered_rows"] == 0
    assert "400 held-out labels" in cli("run", file).output
    assert cli("status", file, "--json").json["answered_rows"] == 60
    assert cli("eval", file, "--json").json["accuracy"] > 0.9
    cli("report", file, "--html", page := taught.project.folder / "page.html")
    assert "held-out" in page.read_text()
    cli("gc", file, "--yes")


def test_a_rejected_answer_gives_way_to_the_next_likeliest():
    keys = {"prompt": "{{ text }}", "choices": TOPICS, "labels": pa.table(labels()), "confidence": True}
    data = {"text": [text for text, _ in messages("easy", 40)]}

    def run(check):
        return batchgen.generate(data, cascade={"teacher": "labels"}, check=check, **keys)

    table = run(lambda answer, row: answer != "billing")
    assert set(table["result"].to_pylist()) == set(TOPICS) - {"billing"}
    assert min(each["result"] for each in table["_confidence"].to_pylist()) < 0.2
    assert set(run(lambda answer, row: "never")["_error"].to_pylist()) == {"the answer was rejected: never"}


def test_each_field_learns_from_the_rows_that_have_it(monkeypatch, tmp_path):
    known = labels()
    texts, topics = known["text"], known["gold_result"]
    table = {"text": texts, "gold_topic": topics[:200] + [None] * 200}
    keys = {"prompt": "{{ text }}", "schema": obj(topic={"enum": TOPICS}, paid={"type": "boolean"})}
    keys["embedder"] = WordEmbedder(monkeypatch, tmp_path / "embedder").name

    def run():
        return batchgen.generate(
            {"text": texts}, labels=pa.table(table), cascade={"teacher": "labels"}, **keys
        )

    with pytest.raises(JobError, match="no row has a label for `paid`"):
        run()
    table["gold_paid"] = [None] * 200 + [topic == "billing" for topic in topics[200:]]
    rows = run().to_pylist()
    assert (
        sum((r["topic"], r["paid"]) == (t, t == "billing") for r, t in zip(rows, topics, strict=True)) > 360
    )


@pytest.mark.parametrize("texts", [["a"], ["", "雨"]])
def test_the_fewest_labels_still_give_answers(texts):
    table = pa.table({"text": texts, "gold_result": ["billing"] * len(texts)})
    keys = {"prompt": "{{ text }}", "choices": TOPICS, "cascade": {"teacher": "labels"}}
    output = batchgen.generate({"text": [" ", "other"]}, labels=table, **keys)
    assert output["result"].to_pylist() == ["billing"] * 2


def test_a_document_that_cannot_be_read_fails_its_row(taught):
    (folder := taught.project.folder / "documents").mkdir()
    (folder / "a.txt").write_text(next(messages("easy", 1))[0])
    (folder / "b.pdf").write_text("no PDF")
    taught.job(input={"path": "documents", "format": "documents"}).run()
    assert taught.cells("_status") == [("ok",), ("error",)]
