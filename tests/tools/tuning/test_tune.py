"""`batchgen tune` from end to end, on a tiny random model that can learn which word a row ends with."""

import json
import re
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen import JobError, Unfinished
from batchgen.job.file import load_job
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.tools.tuning import TuningOptions, tune_job
from batchgen.tools.tuning.split import split_labels
from tests.support.embedder import WordEmbedder
from tests.support.jobs import obj
from tests.support.models import CHATML, write_model

pytestmark = pytest.mark.xdist_group("transformers")

COLOURS = ["red", "green", "blue"]
QUICK = {"epochs": 1, "rank": 2}
EXAMPLES = [{"input": {"text": "moss green"}, "output": {"colour": "green"}}]


def labelled(count, start=0):
    rows = range(start, start + count)
    return {
        "text": [f"row {n} {COLOURS[n % 3]}" for n in rows],
        "gold_colour": [COLOURS[n % 3] for n in rows],
    }


def label(project, count=24, **columns):
    pq.write_table(pa.table(columns or labelled(count)), project.folder / "labels.parquet")
    return project


@pytest.fixture
def job(project):
    project.rows(**labelled(30, start=1000))
    return label(project.job(schema=obj(colour={"enum": COLOURS}), labels="labels.parquet"))


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapters" / "new"


def files(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def splits_of(project, **options):
    with inspect_workspace(load_job(project.file)) as work:
        return split_labels(work.prompters, TuningOptions(**options), 0)


def texts(rows):
    return {row.cells["text"] for row in rows}


def test_it_learns_and_its_scores_are_those_of_run_and_eval(job, adapter, cli):
    label(job, 90)
    arguments = ["tune", job.file, "--adapter", adapter, "--epochs", 6, "--held-out", 0.25]
    result = cli(*arguments, "--learning-rate", 0.005, "--json")
    tuned, [split] = result.json, splits_of(job, held_out=0.25)
    assert (tuned["trained_rows"], tuned["held_out_rows"]) == (len(split.training), len(split.held_out))
    assert tuned["before"] < 0.6 < 0.9 < tuned["after"]
    assert (tuned["adapter"], tuned["helped"]) == (str(adapter), True)
    assert "Training on" in result.stderr
    assert [each.name for each in adapter.parent.iterdir()] == ["new"]
    assert not job.output.parent.exists()

    saved = files(adapter)
    again = cli(*arguments, "--learning-rate", 0.005, "--json")
    assert again.json == tuned | {"new_steps": 0, "loss": None, "training_seconds": 0, "seconds_left": None}
    assert f"{tuned['after']:.3f} after" in cli(*arguments, "--learning-rate", 0.005).stdout
    assert files(adapter) == saved

    held = sorted(texts(split.held_out))
    job.job(labels=None).rows(held, gold_colour=[text.split()[-1] for text in held])
    for name, settings in {"before": [], "after": ["--set", f"model.adapter={adapter}"]}.items():
        assert "tuned with other" not in cli("run", job.file, *settings).stderr
        assert cli("eval", job.file, *settings, "--json").json["accuracy"] == tuned[name]


def test_calls_that_run_out_of_time_end_with_the_same_adapter(job, adapter, tmp_path, cli):
    label(job, 12)
    whole = batchgen.tune(job.file, tmp_path / "whole", **QUICK)
    arguments = [
        "tune",
        job.file,
        "--adapter",
        adapter,
        "--epochs",
        1,
        "--rank",
        2,
        "--max-time",
        0,
        "--json",
    ]
    assert "run again" in cli(*arguments, exit_code=75).json["error"]
    for _ in range(12):
        assert not adapter.exists()
        try:
            result = batchgen.tune(job.file, adapter, max_time=0, **QUICK)
            break
        except Unfinished:
            continue
    assert (result.after, result.new_steps) == (whole.after, 0)
    assert files(adapter) == files(tmp_path / "whole")

    batchgen.tune(job.file, adapter, seed=1, **QUICK)
    assert (
        files(adapter)["adapter_model.safetensors"] != files(tmp_path / "whole")["adapter_model.safetensors"]
    )


@pytest.mark.slow
def test_it_resumes_after_a_kill(job, adapter, tmp_path):
    program = (
        "import os, sys; from batchgen.job.file import load_job; from batchgen.tools.tuning import *\n"
        "from batchgen.tools.tuning import tuner; tuner.CHECKPOINT_SECONDS = 0\n"
        "tune_job(load_job(sys.argv[1]), sys.argv[2], TuningOptions(epochs=1, rank=2),"
        " watch=lambda result: result.steps_done == 3 and os.kill(os.getpid(), 9))"
    )
    killed = subprocess.run([sys.executable, "-c", program, job.file, adapter], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert not adapter.exists()
    resumed = batchgen.tune(job.file, adapter, **QUICK)
    assert 0 < resumed.new_steps < resumed.steps
    batchgen.tune(job.file, tmp_path / "whole", **QUICK)
    assert files(adapter) == files(tmp_path / "whole")


@pytest.mark.parametrize("change", ["labels", "job", "options"])
def test_a_checkpoint_of_something_else_is_not_resumed(job, adapter, change, caplog):
    with pytest.raises(Unfinished, match="after 1 of"):
        batchgen.tune(job.file, adapter, max_time=0, held_out=0, **QUICK)
    label(job, **labelled(24) | {"gold_colour": ["red"] * 24} if change == "labels" else {})
    job.job(prompt="Say: {{ text }}" if change == "job" else "{{ text }}")
    result = batchgen.tune(job.file, adapter, held_out=0, **QUICK | {"rank": 3 if change == "options" else 2})
    assert result.new_steps == result.steps
    assert (result.trained_rows, result.before, result.helped) == (24, None, None)
    assert "starts over" in caplog.text


def test_a_folder_with_anything_else_is_never_replaced(job, adapter):
    adapter.mkdir(parents=True)
    batchgen.tune(job.file, adapter, held_out=0, **QUICK)
    for name in ("notes.txt", "adapter_model.safetensors"):
        (adapter / name).write_text("mine")
        before = files(adapter)
        with pytest.raises(JobError, match="will not be replaced"):
            batchgen.tune(job.file, adapter, epochs=2)
        assert files(adapter) == before
        (adapter / "notes.txt").unlink(missing_ok=True)
    with pytest.raises(JobError, match="is a file"):
        batchgen.tune(job.file, job.file)


def test_a_second_process_is_turned_away(job, adapter):
    def watch(result):
        if result.phase == "before":
            batchgen.tune(job.file, adapter, **QUICK)

    with pytest.raises(Unfinished, match="in use"):
        tune_job(load_job(job.file), adapter, TuningOptions(**QUICK), watch=watch)


def test_it_says_when_tuning_did_not_help(job, adapter, cli):
    result = cli("tune", job.file, "--adapter", adapter, "--epochs", 1, "--learning-rate", 1e-9)
    assert "Tuning did not help" in result.stderr
    assert "To use it" not in result.stdout


def test_more_labels_and_another_order_keep_the_split(job):
    [few] = splits_of(label(job, 100))
    [many] = splits_of(label(job, **{name: cells[::-1] for name, cells in labelled(300).items()}))
    assert texts(few.held_out) < texts(many.held_out)
    assert texts(few.training) < texts(many.training)
    assert 15 < len(many.held_out) < 45
    [first] = splits_of(job, limit=20)
    assert texts([*first.training, *first.held_out]) == set(labelled(300)["text"][-20:])


def test_held_out_rows_are_neither_labelled_nor_shown(job, adapter, monkeypatch, tmp_path):
    embedder = WordEmbedder(monkeypatch, tmp_path / "embedder")
    job.job(labels={"input": "labels.parquet", "nearest": 2}, embedder=embedder.name)
    [split] = splits_of(job, held_out=0.4)
    held = list(split.prompter.prompts([row.cells for row in split.held_out]))
    assert [each.label for each in held] == [None] * len(split.held_out)
    for text in [*(each.outcome.text for each in held), *(each.prompt.text for each in split.prompts())]:
        *shown, own = [content for role, content in json.loads(text) if role == "user"]
        assert len(shown) == 2
        assert set(shown) <= texts(split.training) - {own}
    assert batchgen.tune(job.file, adapter, **QUICK).after is not None


def test_a_row_that_the_job_shows_as_an_example_is_not_held_out(job):
    [split] = splits_of(job)
    shown = texts(split.held_out)
    job.job(examples=[{"input": {"text": text}, "output": {"colour": text.split()[-1]}} for text in shown])
    [split] = splits_of(job)
    assert shown <= texts(split.training) and len(split.held_out) == 2


def test_a_folder_of_labels(job, adapter, caplog):
    (folder := job.folder / "labels").mkdir()
    for start in (0, 6):
        pq.write_table(pa.table(labelled(6, start)), folder / f"from {start}.parquet")
    pq.write_table(pa.table({"text": ["long " * 9000], "gold_colour": ["red"]}), folder / "last.parquet")
    assert batchgen.tune(job.job(labels="labels").file, adapter, held_out=0, **QUICK).trained_rows == 12
    assert re.search(r"see row 1 of \S*last.parquet", caplog.text)


def test_without_examples_it_trains_what_the_bare_job_would_and_run_notices(job, adapter, tmp_path, cli):
    batchgen.tune(job.file, tmp_path / "bare", **QUICK)
    job.job(examples=EXAMPLES)
    said = cli("tune", job.file, "--adapter", adapter, "--no-examples", "--epochs", 1, "--rank", 2).output
    assert "held-out rows" in said
    assert (
        files(adapter)["adapter_model.safetensors"] == files(tmp_path / "bare")["adapter_model.safetensors"]
    )
    run = ["run", job.file, "--set", f"model.adapter={adapter}"]
    assert "tuned with other `examples`" in cli(*run).stderr
    assert "tuned with other" not in cli(*run, "--set", "examples=[]").stderr


def test_the_job_may_name_the_adapter_that_is_to_be_made(job, adapter, tmp_path, caplog):
    job.job(model={"name": job.keys["model"], "adapter": "adapters/new", "quantize": "int8"})
    batchgen.tune(job.file, adapter, **QUICK)
    assert "left out" not in caplog.text
    batchgen.tune(job.file, tmp_path / "second", **QUICK)
    assert "left out" in caplog.text
    assert files(tmp_path / "second") == files(adapter)
    assert batchgen.run(job.file).ok == 30


def test_one_adapter_serves_all_questions(job, adapter, caplog):
    questions = {
        "colour": {"prompt": "Which?", "choices": COLOURS},
        "size": {
            "prompt": "How big?",
            "schema": obj(n={"type": ["integer", "null"], "minimum": 0, "maximum": 9}),
        },
        "other": {"prompt": "Good?", "choices": ["yes", "no"]},
    }
    label(job.job(schema=None, questions=questions, samples=2), **labelled(20), gold_n=[1, None] * 10)
    result = batchgen.tune(job.file, adapter, **QUICK)
    assert list(result.fields) == ["colour.result", "size.n"]
    assert result.trained_rows + result.held_out_rows == 20
    assert "`other` has no labels" in caplog.text


def test_conversations_and_free_text(job, adapter, caplog):
    chats = [[{"role": "user", "content": text}] for text in labelled(14)["text"]]
    job.job(schema=None, prompt=None, messages="chat", max_tokens=4).rows(chat=chats)
    label(job, chat=chats, gold=["the quick brown fox jumps over", *labelled(13)["gold_colour"]])
    result = batchgen.tune(job.file, adapter, held_out=0, **QUICK)
    assert result.trained_rows == 13
    assert "longer than `max_tokens` allows: see row 1." in caplog.text


def test_another_jobs_output_and_labels_by_key(job, adapter):
    job.job(labels=None, key="id").rows(labelled(20)["text"])
    job.run(lambda prompt: json.dumps({"colour": prompt.rpartition("<|im_end|>")[0].split()[-1]}))
    pq.write_table(job.table().drop_columns("text"), job.folder / "large.parquet")
    job.job(labels={"input": "large.parquet", "prefix": ""}, calibrate=True)
    result = batchgen.tune(job.file, adapter, **QUICK)
    assert result.trained_rows + result.held_out_rows == 20
    assert result.after is not None


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({"labels": None}, [], "labels: is missing"),
        ({"split": "text"}, [], "`labels` needs whole rows"),
        ({"split": "text", "labels": None}, [], "--set split=null"),
        ({}, ["--limit", 9], "at least 10 different rows"),
        ({}, ["--held-out", 10], "`held_out` should be less than or equal to 0.5"),
        ({}, ["--epochs", 0], "`epochs` should be greater than 0"),
        ({"model": {"name": "served", "server": "http://127.0.0.1:9/v1"}}, [], "served model cannot"),
        ({}, ["--adapter", "s3://bucket/adapter"], "local or mounted folder"),
        ({}, ["--set", "model.long_context=true"], "long_context"),
        ({"schema": obj(colour={"type": "string"}, n={"type": "integer"})}, [], "every field, and has 0"),
        ({"prompt": "{{ text * 900 }}"}, [], "Nothing is left to train on"),
    ],
)
def test_refusals(job, adapter, cli, keys, arguments, message):
    assert message in cli("tune", job.job(**keys).file, "--adapter", adapter, *arguments, exit_code=2).stderr
    assert not adapter.parent.exists()


def test_thinking_is_refused(job, adapter, tmp_path):
    job.job(model=str(write_model(tmp_path / "thinker", chat_template=CHATML + "{# </think> #}")), thinking=8)
    with pytest.raises(JobError, match="thinking: cannot be tuned"):
        batchgen.tune(job.file, adapter)


def test_without_peft_it_gives_the_line_to_install_it(job, adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(JobError, match=r"pip install 'batchgen\[learn\]'"):
        batchgen.tune(job.file, adapter)


def test_a_quantized_checkpoint_is_refused(job, adapter, tmp_path):
    job.job(model=str(write_model(tmp_path / "fp8", quantization_config={"quant_method": "fp8"})))
    with pytest.raises(JobError, match="model: a quantized checkpoint"):
        batchgen.tune(job.file, adapter)


@pytest.mark.parametrize(
    "form",
    [
        {"schema": obj(colour={"type": "string", "x-quote": "text"})},
        {"schema": None, "choices": {"column": "among"}},
    ],
)
def test_answers_that_are_drawn_from_the_row(job, adapter, form):
    rows = labelled(14) | {"among": [COLOURS] * 14}
    result = batchgen.tune(label(job.job(**form).rows(**rows), **rows).file, adapter, **QUICK)
    assert result.trained_rows + result.held_out_rows == 14
    assert result.after is not None


@pytest.mark.parametrize("cascade", [{"agreement": 0.9}, {"teacher": "labels"}])
def test_a_cascade_has_no_part_in_the_adapter_or_its_scores(job, adapter, tmp_path, cascade):
    batchgen.tune(label(job, 12).file, tmp_path / "plain", **QUICK)
    batchgen.tune(job.job(cascade=cascade).file, adapter, **QUICK)
    assert files(adapter) == files(tmp_path / "plain")


def test_a_cascade_with_no_model_is_refused(job, adapter):
    with pytest.raises(JobError, match="model: is missing"):
        batchgen.tune(job.job(model=None, cascade={"teacher": "labels"}).file, adapter)
