"""No work is lost, none is repeated, and no stale answer is reused."""

import errno
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import duckdb
import pytest

from batchgen import BatchgenError, JobError, Unfinished
from batchgen.job.file import load_job
from batchgen.model import checkpoint
from batchgen.store.answers import AnswerStore
from batchgen.tools.upkeep import read_status, sweep
from tests.support.jobs import echo, obj
from tests.support.models import CHATML, write_model
from tests.support.saving import save_after_each_step
from tests.support.scripted import ScriptedModel

TEXTS = [f"row {n:02}" for n in range(12)]


@pytest.fixture
def slow_job(project):
    """Its rows finish one after another."""
    return project.job(engine={"max_sequences": 1}).rows(TEXTS)


def when(rows_done, action):
    """A watcher that acts once, in the middle of generation."""
    waiting = [action]

    def watch(summary):
        if waiting and summary.phase == "generating" and summary.rows_done >= rows_done:
            waiting.pop()()

    return watch


def interrupt():
    raise KeyboardInterrupt


def test_only_new_prompts_are_generated(project):
    project.rows(["a", "b", "c", "d"]).run()
    summary = project.rows(["d", "new", "a", "changed c", "a"]).run()
    assert (summary.generated, summary.reused) == (2, 3)
    assert project.column("said") == ["d", "new", "a", "changed c", "a"]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "{{ text }}."},
        {"system": "Reply."},
        {"examples": [{"input": {"text": "x"}, "output": {"said": "x"}}]},
        {"schema": obj(said={"type": "string", "maxLength": 61})},
        {"max_tokens": 50},
        {"temperature": 0.1},
        {"seed": 1},
        {"chat": False},
        {"confidence": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_that_decides_answers_reuses_none(project, change):
    project.rows(["a", "b"]).run()
    assert project.job(**change).run(reply=None).generated == 2


@pytest.mark.parametrize("change", [{"keep": ["id"]}, {"prefix": "p"}, {"engine": {"max_batch_tokens": 9}}])
def test_other_changes_reuse_all(project, change):
    project.rows(["a", "b"]).run()
    assert project.job(**change).run().reused == 2 and project.engine.starts == 0
    assert project.table().column_names[1] == {"keep": "said"}.get(next(iter(change)), "text")


def test_an_edited_schema_file_is_noticed(project):
    for kind in ("boolean", "integer"):
        (project.folder / "schema.json").write_text(json.dumps(obj(value={"type": kind})))
        assert project.job(schema="schema.json").rows(["a"]).run().generated == 1


def test_a_model_is_known_by_its_content_and_precision(project):
    folder = write_model(project.folder / "model")
    project.job(model="model").rows(["a"]).run()
    shutil.copytree(folder, project.folder / "moved")
    assert project.job(model="moved").run().generated == 0
    for precision in ({"dtype": "bfloat16"}, {"quantize": "int8"}):
        assert project.job(model={"name": "model", **precision}).run().generated == 1
    for change in ({"seed": 1}, {"chat_template": CHATML + " "}):
        write_model(folder, **change)
        assert project.job(model="model").run(reply=None).generated == 1


def test_nothing_to_do_touches_nothing_and_a_lost_output_comes_back(project):
    first = project.rows(["a", None, "a"]).run()
    written = project.output.stat().st_mtime_ns
    again = project.run()
    assert (again.rows, again.ok, again.skipped, again.generated, again.reused) == (3, 2, 1, 0, 2)
    assert project.output.stat().st_mtime_ns == written and again.output == first.output
    project.output.unlink()
    assert project.run().reused == 2 and project.engine.starts == 0
    assert project.column("said") == ["a", None, "a"]


def test_fresh_ignores_the_store_and_its_answers_win(project):
    project.rows(["a"]).run()
    assert project.run(lambda prompt: '{"said": "later"}', fresh=True).generated == 1
    project.rows(["a", "b"]).run()
    assert project.column("said") == ["later", "b"]


def test_an_interrupted_run_keeps_its_answers_and_the_previous_output(slow_job):
    slow_job.rows(["old"]).run()
    with pytest.raises(KeyboardInterrupt):
        slow_job.rows(TEXTS).run(watch=when(5, interrupt))
    assert slow_job.column("said") == ["old"]
    found = read_status(load_job(slow_job.file))
    assert (found.answered_rows, found.rows, found.pending_prompts, found.running) == (5, 12, 7, False)
    assert slow_job.run().generated == 7 and slow_job.column("said") == TEXTS


def test_answers_are_saved_while_the_run_goes_on(slow_job, monkeypatch):
    save_after_each_step(monkeypatch)
    seen = []
    slow_job.run(watch=when(9, lambda: seen.append(read_status(load_job(slow_job.file)))))
    assert (seen[0].answered_rows, seen[0].running) == (9, True)
    assert AnswerStore(slow_job.state).stats().segments == 1  # compacted


def test_max_time_stops_cleanly(slow_job, monkeypatch):
    def an_hour_passes():
        monkeypatch.setattr("batchgen.summary.Summary.elapsed", 3601)

    with pytest.raises(Unfinished, match="8 prompts left"):
        slow_job.run(max_time=3600, watch=when(4, an_hour_passes))
    assert not slow_job.output.exists()
    assert slow_job.run().generated == 8


def test_a_second_run_is_turned_away_with_the_holders_name(slow_job):
    seen = []
    slow_job.run(watch=when(1, lambda: seen.append(slow_job.command("run"))))
    assert seen[0].returncode == 75 and f"process {os.getpid()}" in seen[0].stderr


def test_a_passing_failure_is_tried_again_by_the_next_run(project):
    project.job(engine={"kv_cache": 20_000}, schema=obj(wet={"type": "boolean"}), system="")
    project.rows(["a", " moss" * 100]).run(reply=None)
    assert project.column("_status") == ["ok", "error"] and "KV cache" in project.column("_error")[1]
    assert project.run(reply=None).exit_code == 3
    assert project.job(engine=None).run(reply=None).generated == 1 and project.column("_status") == [
        "ok",
        "ok",
    ]


def test_a_lasting_failure_is_stored_until_retry_errors(project):
    schema = obj(a={"type": "integer"}, b={"type": "integer"}) | {
        "not": {"properties": {"a": {"multipleOf": 7}}, "required": ["b"]}
    }
    project.job(schema=schema).rows(["x"])
    first = project.run(lambda prompt: '{"a": 14, "b": 1}')
    assert (first.errors, first.retries, first.exit_code) == (1, 3, 3)
    again = project.rows(["x", "x"]).run()
    assert (again.errors, again.generated, again.exit_code) == (2, 0, 0)
    assert project.run(lambda prompt: '{"a": 15, "b": 1}', retry_errors=True).ok == 2


def test_running_out_of_memory_shrinks_the_batch(project, monkeypatch):
    forward = ScriptedModel.forward

    def cramped(self, batch, cache):
        if len(batch.tokens) > 16:
            raise MemoryError
        return forward(self, batch, cache)

    monkeypatch.setattr(ScriptedModel, "forward", cramped)
    project.rows(TEXTS).run()
    assert project.column("said") == TEXTS


def test_a_damaged_segment_is_set_aside_and_its_rows_redone(project, caplog):
    project.rows(["a", "b"]).run()
    [segment] = (project.state / "answers").iterdir()
    project.rows(["a", "b", "c"]).run()
    segment.write_bytes(segment.read_bytes()[:-40])
    assert project.rows(["c", "b", "a"]).run().generated == 2
    assert project.column("said") == ["c", "b", "a"] and "damaged" in caplog.text


def test_an_input_that_changes_during_the_run_loses_nothing(slow_job):
    with pytest.raises(BatchgenError, match="changed"):
        slow_job.run(watch=when(3, lambda: slow_job.rows([*TEXTS[::-1], "more"])))
    assert not slow_job.output.exists()
    assert slow_job.run().generated == 1


@pytest.mark.parametrize("phase", ["generating", "publishing"])
def test_a_full_disk_is_named_and_loses_nothing(slow_job, monkeypatch, phase):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def watch(summary):
        if summary.phase == phase and summary.rows_done >= 6:
            monkeypatch.setattr(os, "fsync", full)

    slow_job.rows(["old"]).run()
    save_after_each_step(monkeypatch)
    with pytest.raises(BatchgenError, match="(?i)space|full") as caught:
        slow_job.rows(TEXTS).run(watch=watch)
    monkeypatch.undo()
    assert caught.value.exit_code == 1 and slow_job.column("said") == ["old"]
    assert slow_job.run().generated == {"generating": 6, "publishing": 0}[phase]


def test_an_unwritable_output_is_found_before_any_work(project):
    (project.folder / "taken").write_text("a file, where a folder is needed")
    with pytest.raises(BatchgenError, match="taken"):
        project.job(output="taken/answers.parquet", state="state").rows(["a"]).run()
    assert project.engine.starts == 0


def test_a_newer_store_is_refused(project):
    project.rows(["a"]).run()
    (project.state / "format.json").write_text('{"format": 99}')
    with pytest.raises(JobError, match="format 99"):
        project.run()


def test_gc_drops_only_what_the_job_no_longer_uses(project):
    project.rows(["a", "b", "c"]).run()
    job = load_job(project.rows(["a", "c"]).file)
    assert sweep(job, drop=False).unused == sweep(job, drop=True).unused == 1
    assert sweep(job, drop=False).unused == 0
    assert project.rows(["a", "b", "c"]).run().generated == 1


def test_days_share_one_state_above_their_parameter(project):
    project.job(output="out/{{ params.day }}/answers.parquet", params={"day": "mon"}).rows(["a"]).run()
    summary = project.job(params={"day": "tue"}).run()
    assert (summary.reused, summary.state) == (1, str(project.state))
    assert (project.folder / "out/tue/answers.parquet").exists()


def test_a_folder_input_leaves_out_the_jobs_own_files(project):
    project.job(input="**/*.parquet").rows(["a"]).run()
    assert project.run(fresh=True).rows == 1


def test_merging_into_the_database_that_the_job_reads_while_others_write(slow_job):
    database = str(slow_job.folder / "shop.duckdb")
    with duckdb.connect(database) as con:
        con.execute(
            "CREATE TABLE notes AS SELECT i AS id, 'note ' || i AS text, i % 2 AS day FROM range(6) t(i)"
        )
    query = {"database": "shop.duckdb", "query": "SELECT id, text FROM notes WHERE day = $day ORDER BY id"}
    slow_job.job(input=query, key="id", output={"database": "shop.duckdb", "table": "said", "mode": "merge"})

    def another_writer():
        code = f"import duckdb; duckdb.connect({database!r}).execute('CREATE TABLE other AS SELECT 1')"
        subprocess.run([sys.executable, "-c", code], check=True)

    slow_job.job(params={"day": 0}).run(echo, watch=when(1, another_writer))
    slow_job.job(params={"day": 1}).run()
    with duckdb.connect(database) as con:
        assert con.sql("SELECT said FROM said, other ORDER BY id").fetchall() == [
            (f"note {n}",) for n in range(6)
        ]


@pytest.mark.parametrize("again", [True, False])
def test_a_stopped_fresh_run_is_taken_up_where_it_stopped(slow_job, again):
    slow_job.run(lambda prompt: '{"said": "stale"}')
    with pytest.raises(KeyboardInterrupt):
        slow_job.run(fresh=True, watch=when(5, interrupt))
    assert slow_job.run(fresh=again).generated == 7 and slow_job.column("said") == TEXTS
    assert slow_job.run(fresh=True).generated == 12


@pytest.mark.parametrize("moved", ["own/model", "own/adapter"])
def test_a_job_keeps_its_first_revision_and_says_when_there_is_a_newer(
    project, tiny_model, monkeypatch, caplog, moved
):
    heads = {"own/model": "first", "own/adapter": "first"}

    def small_files(name, revision, patterns):
        folder = project.folder / "hub" / name / (revision or heads[name])
        shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
        (folder / "adapter_config.json").write_text("{}")
        return folder

    monkeypatch.setattr(checkpoint, "_snapshot", small_files)
    monkeypatch.setattr("huggingface_hub.model_info", lambda name, timeout: SimpleNamespace(sha=heads[name]))
    project.job(model={"name": "own/model", "adapter": "own/adapter"}).rows(["a"]).run()
    heads[moved] = "second"
    assert project.rows(["a", "b"]).run().generated == 1
    assert f"{moved} has a newer revision" in caplog.text
    assert project.run(fresh=True).generated == 2 and project.run().generated == 0


class TestOneDatabase:
    @pytest.fixture
    def shop(self, project):
        def sql(query):
            with duckdb.connect(project.folder / "shop.duckdb") as db:
                return db.execute(query).fetchall()

        sql("CREATE TABLE t AS SELECT range AS id, 'row ' || range AS text, 'old' AS note FROM range(3)")
        project.sql, table = sql, {"database": "shop.duckdb", "table": "t"}
        return project.job(input=table, output=table | {"mode": "merge"}, key="id")

    def test_merging_in_place_keeps_what_others_write_meanwhile_and_can_be_repeated(self, shop):
        def reply(prompt):
            shop.sql("UPDATE t SET note = 'new'; DELETE FROM t WHERE id = 0")
            return echo(prompt)

        shop.run(reply)
        shop.sql("INSERT INTO t (id, text) VALUES (7, 'late')")
        assert shop.run().generated == 1
        rows = [(1, "new", "row 1"), (2, "new", "row 2"), (7, None, "late")]
        assert shop.sql("SELECT id, note, said FROM t ORDER BY id") == rows
        with pytest.raises(JobError, match="clashes with the input's column `note`"):
            shop.job(schema=obj(note={"type": "string"})).run()

    def test_replacing_the_input_is_refused(self, shop):
        with pytest.raises(JobError, match="mode: merge"):
            shop.job(output=shop.keys["input"]).run()

    def test_an_unchanged_table_is_not_read_again(self, shop):
        shop.job(output={"database": "shop.duckdb", "table": "answers"}).run()
        phases = set()
        assert shop.run(watch=lambda summary: phases.add(summary.phase)).ok == 3 and phases == {"done"}
        shop.sql("UPDATE t SET text = 'other' WHERE id = 1")
        assert shop.run().generated == 1
