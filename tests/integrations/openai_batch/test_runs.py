"""Whole files: how they are read, planned, resumed and published."""

import gc
import gzip
import json
import shutil

import pytest
from filelock import FileLock

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.integrations.openai_batch import lines, questions
from batchgen.questions.question import Question
from tests.integrations.openai_batch.batches import request, schema_format
from tests.support.jobs import ROOT
from tests.support.scripted import last_user_turn

TEXTS = ["café\u2028😀", "two"]
FILE = "".join(json.dumps(request(text, text), ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.encode("utf-16-be"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.replace("\n", "\n\ufeff").encode(),
        ("\n" + FILE.replace("\n", " \n\t\n") + "\x1a").encode(),
        FILE.strip().encode(),
    ],
    ids=["BOM", "UTF-16", "unmarked UTF-16", "CRLF", "CR", "joined files", "blank lines", "no last newline"],
)
def test_ordinary_files_are_read(batch, data):
    batch.input.write_bytes(data)
    batch.run()
    assert batch.texts() == [line["custom_id"] for line in batch.lines()] == TEXTS


def test_a_compressed_file(batch):
    batch.input = batch.input.with_suffix(".jsonl.gz")
    batch.input.write_bytes(gzip.compress(FILE.encode()))
    batch.run()
    assert batch.texts() == TEXTS

    batch.input.write_bytes(batch.input.read_bytes()[:-30])
    with pytest.raises(JobError, match="Check that the file is complete"):
        batch.run()


def test_damaged_and_endless_lines_spoil_no_others(batch, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 500)
    batch.input.write_bytes(b'{"custom_id": "caf\xe9"}\n' + b"Z" * 2000 + b"\n" + FILE.encode())
    batch.run()
    damaged, endless, *answered = batch.results()
    assert "UTF-8" in damaged.message and "longer than the limit" in endless.message
    assert [result.choices[0].message.content for result in answered] == TEXTS


@pytest.mark.parametrize(
    "text", ["id,text\n1,a\n", json.dumps([request("a")]), json.dumps(request("a"), indent=1)]
)
def test_a_file_with_no_request_leaves_the_output_alone(batch, text):
    batch.write(request("a")).run()
    with pytest.raises(JobError, match="holds no request that can be run. Line 1: "):
        batch.write(text).run()
    assert batch.texts() == ["hello"]


def test_an_empty_file_gives_an_empty_output(batch):
    batch.model = None
    summary = batch.write("").run()
    assert (batch.lines(), summary.rows, summary.exit_code) == ([], 0, 0)


def test_the_first_request_names_the_model(batch):
    model, batch.model = batch.model, None
    batch.write("{", request("a", model=model), request("b", model="other"), request("c", model=None)).run()
    _, a, b, c = batch.results()
    assert (a.model, b.code, c.model) == (model, "mismatched_model", model)

    with pytest.raises(JobError, match="in.jsonl names: there is no model folder.*pass --model"):
        batch.write(request("a", model="./missing")).run()
    with pytest.raises(JobError, match="names no `model`. Pass --model"):
        batch.write(request("a", model=None)).run()


def test_wrong_arguments(batch):
    with pytest.raises(JobError, match="does not exist"):
        batch.run()
    batch.write(request("a"))
    with pytest.raises(JobError, match="--set prompt does not apply"):
        batch.run("prompt=x")
    with pytest.raises(JobError, match="Did you mean `threads`"):
        batch.run("engine.thread=1")
    batch.output = batch.input.with_name("results.parquet")
    with pytest.raises(JobError, match="End its name in .jsonl"):
        batch.run()
    batch.output = batch.input.with_name("link.jsonl")
    batch.output.symlink_to(batch.input)
    with pytest.raises(JobError, match="is the input"):
        batch.run()


def test_prompts_run_in_prefix_order_whatever_their_options(batch):
    texts = ["b 2", "a 2", "b 1", "a 1"]
    batch.write(*(request(text, text, max_tokens=9 + number) for number, text in enumerate(texts)))
    batch.run("engine.max_sequences=1")
    assert list(map(last_user_turn, batch.engine.prompts)) == sorted(texts)
    assert batch.texts() == texts


def test_options_that_differ_on_every_line_are_not_all_kept(batch):
    def alive():
        gc.collect()
        return sum(type(each) is Question for each in gc.get_objects())

    count, before, seen = 4 * questions.KEPT, alive(), {}
    batch.write(*(request(str(n), f"{n}.x", max_tokens=9 + n, stop=[".", f"{n}!"]) for n in range(count)))
    batch.run(watch=lambda summary: summary.phase in seen or seen.update({summary.phase: alive()}))
    assert batch.texts() == list(map(str, range(count)))
    assert seen["publishing"] - before <= questions.KEPT + 1


def test_a_stopped_run_resumes_and_the_old_output_stands_until_then(batch):
    def interrupt(summary):
        if summary.generated >= 10:
            raise KeyboardInterrupt

    batch.write(request("old")).run()
    texts = [f"row {number}" for number in range(300)]
    batch.write(*(request(text, text) for text in texts))
    with pytest.raises(KeyboardInterrupt):
        batch.run("engine.max_sequences=1", watch=interrupt)
    with pytest.raises(Unfinished, match="time limit"):
        batch.run(max_time=0)
    assert batch.texts() == ["hello"]

    summary = batch.run()
    assert (summary.reused, summary.generated, batch.texts()) == (10, 290, texts)
    assert [path.name for path in batch.output.parent.iterdir() if path.is_file()] == ["results.jsonl"]


def test_only_changed_requests_are_answered_and_judged_again(batch):
    assert batch.write(request("a", "1"), request("b", logprobs=True)).run().exit_code == 3
    written = batch.output.stat().st_mtime_ns
    summary = batch.run()
    assert (summary.exit_code, summary.errors, batch.engine.starts) == (0, 1, 0)
    assert batch.output.stat().st_mtime_ns == written

    summary = batch.write(request("c", "2"), request("a", "1"), request("b", logprobs=True)).run()
    assert (summary.generated, summary.errors, summary.exit_code) == (1, 1, 0)
    assert batch.run(retry_errors=True).exit_code == 3
    assert batch.run("max_error_rate=0.5", fresh=True).generated == 2


def test_an_input_that_changes_while_it_is_read_is_not_published(batch):
    def append(summary):
        if summary.phase == "planning" and not summary.rows:
            batch.write(request("a"), request("b"))

    with pytest.raises(BatchgenError, match="changed during the run"):
        batch.write(request("a")).run(watch=append)
    assert not batch.output.exists()


def test_the_command_reports_like_run(batch):
    batch.write(request("a", max_tokens=4), "{")
    with FileLock(batch.output.parent / ".batchgen" / "results.jsonl.lock"):
        held = batch.command("--model", batch.model)
    assert held.returncode == 75 and "is in use" in held.stderr

    result = batch.command("--model", batch.model, "--json", "--set", "engine.threads=1")
    summary = json.loads(result.stdout)
    assert result.returncode == summary["exit_code"] == 3
    assert (summary["rows"], summary["generated"], summary["errors"]) == (2, 1, 1)
    assert summary["output"] == str(batch.output)
    assert "in.jsonl, line 2: The line is not valid JSON" in result.stderr


@pytest.mark.slow
def test_the_example_with_a_real_model(batch, smol):
    shutil.copy(ROOT / "examples" / "openai_batch" / "requests.jsonl", batch.input)
    result = batch.command("--model", smol, "--quiet")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

    tower, colosseum, any_json, free_text, _ = batch.texts()
    assert json.loads(tower)["city"] == "Paris"
    assert set(json.loads(colosseum)) == {"city", "country"}
    assert isinstance(json.loads(any_json), dict)
    assert "Tokyo" in free_text and "." not in free_text
    assert len({choice.message.content for choice in batch.results()[-1].choices}) == 2


@pytest.mark.parametrize("again", [True, False])
def test_a_stopped_fresh_run_goes_on_where_it_stopped(batch, again):
    def stop(summary):
        if summary.rows_done == 2:
            raise KeyboardInterrupt

    batch.write(*(request(text, text) for text in "abcde")).run(reply=lambda prompt: "stale")
    with pytest.raises(KeyboardInterrupt):
        batch.run("engine.max_sequences=1", fresh=True, watch=stop)
    assert batch.run(fresh=again).generated == 3 and batch.texts() == list("abcde")
    assert batch.run(fresh=True).generated == 5


def test_an_adjusted_answer_says_so_and_is_no_failure(batch):
    summary = batch.write(request("a", "97.7", response_format=schema_format({"type": "integer"}))).run()
    assert (summary.truncated, summary.exit_code) == (1, 0)
    [choice] = batch.results()[0].choices
    assert (choice.message.content, choice.finish_reason) == ("98", "stop")
    assert "the model wrote 97.7" in choice.adjustment
