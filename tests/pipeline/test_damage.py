"""Whatever happens to a state's files, and whenever, a row gets its own answer."""

import errno
import json
import os
import random
import shutil
from functools import partial
from pathlib import Path

import duckdb
import pytest

import batchgen
from batchgen import BatchgenError
from batchgen.cli.upkeep import _last_run
from batchgen.integrations.sql import registration
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from batchgen.job.file import load_job
from batchgen.pipeline.history import History
from batchgen.pipeline.progress import Options
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.quality.report.effort import effort
from batchgen.store import segments
from batchgen.store.answers import MERGE_AT, AnswerStore
from batchgen.tools.upkeep import read_status, sweep
from tests.io.support import answer, key
from tests.support.jobs import Project, echo
from tests.support.models import CHATML, write_model
from tests.support.saving import save_after_each_step
from tests.support.scripted import Replier

TEXTS = [f"row {n}" for n in range(6)]


def files(state):
    return sorted((state / "answers").glob("*.parquet"))


def flip(file, bit=400):
    """It keeps the file's times, as a failing disk would."""
    status, data = file.stat(), bytearray(file.read_bytes())
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def in_its_place(make):
    return lambda file: (file.unlink(), make(file))


DAMAGE = {
    "a flipped bit": flip,
    "emptied": lambda file: file.write_bytes(b""),
    "a dangling link": in_its_place(lambda file: file.symlink_to("nowhere")),
    "a link to itself": in_its_place(lambda file: file.symlink_to(file.name)),
    "a folder": in_its_place(Path.mkdir),
    "a pipe": in_its_place(os.mkfifo),
}
each_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


def once(condition, action):
    waiting = [action]
    return lambda summary: waiting and condition(summary) and waiting.pop()()


def publishing(summary):
    return summary.phase == "publishing"


@pytest.fixture
def job(project, monkeypatch):
    """Each of its rows gets a segment."""
    save_after_each_step(monkeypatch)
    return project.job(engine={"max_sequences": 1}).rows(TEXTS)


@each_damage
def test_damage_between_runs(job, damage, caplog):
    job.run()
    damage(broken := files(job.state)[2])
    assert read_status(load_job(job.file)).pending_prompts == 1
    job.output.unlink()
    assert job.run().generated == 1 and job.column("said") == TEXTS
    assert os.path.lexists(job.state / "damaged" / broken.name) and "damaged" in caplog.text


@pytest.mark.parametrize("damage", [*DAMAGE.values(), Path.unlink], ids=[*DAMAGE, "deleted"])
@pytest.mark.parametrize("moment", [lambda summary: summary.rows_done == 3, publishing])
def test_the_run_redoes_what_it_wrote_and_lost(job, damage, moment):
    summary = job.run(watch=once(moment, lambda: damage(files(job.state)[1])))
    assert (job.column("said"), job.column("_status")) == (TEXTS, ["ok"] * 6)
    assert (summary.generated, summary.remaining, summary.exit_code) == (7, 0, 0)


def test_no_flipped_bit_gets_through(tmp_path):
    store = AnswerStore(tmp_path)
    store.add([answer(text) for text in TEXTS])
    [file] = files(tmp_path)
    for bit in random.Random(0).sample(range(8 * file.stat().st_size), 60):
        reader = AnswerStore(tmp_path)
        assert len(reader.lookup([key(text) for text in TEXTS])) == 6
        flip(file, bit)
        assert reader.lookup([key(text) for text in TEXTS]) == {}
        flip(file, bit)


def test_a_reused_answer_that_is_lost_after_planning(job):
    job.rows(TEXTS[:2]).run()
    summary = job.rows(TEXTS).run(watch=once(publishing, lambda: flip(files(job.state)[0])))
    assert summary.generated == 5 and job.column("said") == TEXTS


def test_a_redone_row_leaves_the_other_new_rows_in_the_error_rate(job):
    job.rows([*TEXTS[:3], " moss" * 3000])
    summary = job.run(watch=once(publishing, lambda: flip(files(job.state)[-1])))
    assert (summary.error_rate, summary.exit_code) == (0.25, 3)


def test_a_disk_that_keeps_losing_answers_ends_the_run(job):
    with pytest.raises(BatchgenError, match="1 answers are missing.*Check its disk"):
        job.run(watch=lambda summary: publishing(summary) and flip(files(job.state)[-1]))
    assert not job.output.exists() and job.run().generated == 1


@pytest.mark.parametrize("during", [True, False])
def test_damage_does_not_bring_back_what_fresh_replaced(project, during):
    def damage():
        flip(files(project.state)[-1])

    project.rows(TEXTS).run(lambda prompt: '{"said": "stale"}')
    project.run(fresh=True, watch=once(publishing, damage if during else list))
    if not during:
        damage()
        project.output.unlink()
        project.run()
    assert project.column("said") == TEXTS


@pytest.mark.parametrize("step", ["latest_places", "rewrite"])
@pytest.mark.parametrize("tidy", ["compact", "retain"])
def test_tidying_never_gives_damage_a_new_checksum(tmp_path, monkeypatch, caplog, tidy, step):
    store, prompts = AnswerStore(tmp_path), [f"p{number}" for number in range(MERGE_AT + 1)]
    for prompt in prompts:
        store.add([answer(prompt), answer("again")])
    store.verify()
    victims, original = files(tmp_path)[:1], getattr(segments, step)

    def damaging(*arguments):
        while victims:
            flip(victims.pop())
        return original(*arguments)

    monkeypatch.setattr(f"batchgen.store.answers.{step}", damaging)
    store.compact() if tidy == "compact" else store.retain(store.read(segments.stored_keys))
    found = AnswerStore(tmp_path).lookup([key(prompt) for prompt in prompts])
    assert found == {key(prompt): answer(prompt) for prompt in prompts[1:]}
    assert len(list((tmp_path / "damaged").iterdir())) == 1 and "damaged" in caplog.text


@each_damage
def test_gc_passes_over_damage(job, damage):
    job.run()
    damage(files(job.state)[0])
    assert sweep(load_job(job.rows(TEXTS[:4]).file), drop=True).unused == 2
    assert job.run().generated == 1 and job.column("said") == TEXTS[:4]


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO])
def test_an_unreadable_segment_stays_where_it_is_and_its_rows_are_redone(job, monkeypatch, caplog, number):
    job.run()
    theirs, read_bytes = files(job.state)[0], Path.read_bytes

    def refuse(path):
        if path == theirs:
            raise OSError(number, os.strerror(number))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", refuse)
    assert job.rows(TEXTS[::-1]).run().generated == 1 and job.column("said") == TEXTS[::-1]
    assert theirs.exists() and caplog.text.count(f"Cannot read {theirs}: {os.strerror(number)}") == 1


def test_damage_with_nowhere_to_go_and_a_name_from_the_far_future(job):
    job.rows(["old"]).run()
    (job.state / "damaged").write_text("a file")
    (job.state / "answers" / f"{'9' * 20}-{'0' * 8}-{'0' * 16}.parquet").symlink_to("nowhere")
    assert job.rows(TEXTS).run().generated == 6 and job.column("said") == TEXTS


def test_generate_redoes_what_it_lost(tmp_path, tiny_model, monkeypatch):
    watch = once(publishing, lambda: flip(files(tmp_path)[0]))
    monkeypatch.setattr("batchgen.api.Options", partial(Options, watch=watch, start_engine=Replier(echo)))
    table = batchgen.generate({"text": ["a"]}, model=tiny_model, prompt="{{ text }}", state=tmp_path)
    assert table["result"].to_pylist() == ['{"said": "a"}'] and (tmp_path / "damaged").exists()


@each_damage
def test_a_sql_function_redoes_what_is_damaged_during_its_session(project, monkeypatch, damage):
    monkeypatch.setattr(registration, "_threads", AnsweringThreads(Replier(echo)))
    project.job(state=str(project.state)).rows(["a", "b"]).run()
    with duckdb.connect() as con:
        activity = batchgen.register(con, "f", project.file)
        assert con.sql("SELECT f('a').said").fetchall() == [("a",)]
        damage(files(project.state)[0])
        assert con.sql("SELECT f('b').said").fetchall() == [("b",)]
    assert activity.generated == 1 and (project.state / "damaged").exists()


WRONG = [None, True, -1, 1e300, 10**30, float("nan"), "x y", [], [1, "x"], {}, {"x": "y"}]


def misshapen(value):
    """`value` with one part replaced or removed, in every way. Of a list, only the first item is changed."""
    yield from WRONG
    if isinstance(value, dict):
        for name, item in value.items():
            yield {other: value[other] for other in value if other != name}
            yield from (value | {name: changed} for changed in misshapen(item))
    elif isinstance(value, list) and value:
        yield from ([changed, *value[1:]] for changed in misshapen(value[0]))


class TestNotes:
    @pytest.fixture
    def job(self, tmp_path):
        """Its state has a note of every kind."""
        model = write_model(tmp_path / "model", chat_template=CHATML + "{# strftime_now #}")
        job = Project(tmp_path, model).job(prompt="{{ fields(id, text) }}", schema=None, choices=["a", "b"])
        job.job(calibrate=True).rows(["x"]).run(fresh=True)
        store = AnswerStore(job.state)
        store.write_note(f"model {model}"[:120], {"revision": "abc"})
        store.write_note(next(job.state.glob("notes/fresh*")).stem.replace("%20", " "), {"since": 1})
        return job

    def notes(self, job):
        found = {file.stem.partition("%20")[0]: file for file in (job.state / "notes").iterdir()}
        assert set(found) == {"fields", "fresh", "model", "priors", "run", "runs", "today"}
        return found

    @pytest.mark.parametrize("kind", ["fields", "fresh", "model", "priors", "today"])
    def test_no_shape_of_a_note_stops_a_run(self, job, kind):
        file, expected = self.notes(job)[kind], job.column("result")
        shapes = list(misshapen(json.loads(file.read_text())))
        for shape in random.Random(0).sample(shapes, 8):
            file.write_text(json.dumps(shape))
            job.output.unlink()
            assert job.run().ok == 1 and job.column("result") == expected, shape

    @pytest.mark.parametrize("kind", ["run", "runs"])
    def test_no_shape_of_a_past_run_upsets_its_readers(self, job, kind):
        file, status = self.notes(job)[kind], read_status(load_job(job.file))
        with inspect_workspace(load_job(job.file)) as work:
            history, stamp = History(work.state.store, work.tables.sink), work.stamp()
            run_id, outcomes = history.last()["id"], set()
            for shape in misshapen(json.loads(file.read_text())):
                file.write_text(json.dumps(shape))
                summary, spent = batchgen.Summary(), effort(history.runs_behind(run_id))
                recalled = history.recall(stamp, summary)
                assert summary.rows == recalled and not (history.is_running() and recalled), shape
                assert _last_run(type(status)(**vars(status) | {"last_run": history.last()}))
                outcomes.add((recalled, spent is not None))
        assert outcomes == {(True, True), (False, True) if kind == "run" else (True, False)}

    @pytest.mark.parametrize(
        "damage",
        [*DAMAGE.values(), *(partial(Path.write_bytes, data=d) for d in (b"[]", b"\xff", b"[" * 100_000))],
    )
    def test_a_note_that_is_no_json_object_counts_as_absent(self, job, damage, cli):
        expected = job.column("result")
        for file in [*self.notes(job).values(), job.state / "format.json"]:
            (partial(flip, bit=0) if damage is flip else damage)(file)
        assert cli("status", job.file, "--json").json["last_run"] is None
        assert job.run().generated == 0 and job.column("result") == expected

    def test_gc_drops_nothing_while_it_lacks_the_priors_that_name_the_answers(self, job, caplog):
        self.notes(job)["priors"].unlink()
        assert sweep(load_job(job.file), drop=True).unused == 0 and "no priors" in caplog.text
        shutil.rmtree(job.output.parent / ".batchgen" / "job" / "notes")
        assert job.run().generated == 0
