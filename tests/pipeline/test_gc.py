"""`gc` beside others who use the state."""

import gc
import logging
import threading
from functools import partial

import duckdb
import pytest

import batchgen
from batchgen import Unfinished
from batchgen.integrations.sql import registration
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.store.answers import AnswerStore
from batchgen.tools.upkeep import sweep
from tests.support.jobs import echo
from tests.support.scripted import Replier


@pytest.fixture
def days(project):
    """Monday has run."""
    project.job(prompt="{{ params.day }} {{ text }}", output="out/{{ params.day }}.parquet")
    project.job(params={"day": "mon"}).rows(["a", "b"]).run()
    project.monday = load_job(project.file)
    return project.job(params={"day": "tue"})


def refused(job):
    with pytest.raises(Unfinished, match="is in use.*nothing was dropped.*other parameters"):
        sweep(job, drop=True)
    return sweep(job, drop=False).unused


def test_a_live_run_loses_nothing(days, cli):
    seen = []
    summary = days.run(watch=lambda run: run.phase == "publishing" and seen.append(refused(days.monday)))
    assert (seen[0], summary.generated, summary.ok) == (2, 2, 2)
    for flags in ([], ["--yes"]):
        done = cli("gc", days.file, "--param=day=mon", *flags)
        assert "2 of the 4 answers" in done.stdout and "other parameters" in done.stderr
    assert AnswerStore(days.state).stats().answers == 2


def test_nor_does_generate(days, monkeypatch):
    seen = []

    def watch(run):
        seen.extend([refused(days.monday)] if run.phase == "publishing" else [])

    monkeypatch.setattr("batchgen.api.Options", partial(Options, watch=watch, start_engine=Replier(echo)))
    batchgen.generate({"text": ["c"]}, model=days.keys["model"], prompt="{{ text }}", state=days.state)
    assert seen[0] == 1 and sweep(days.monday, drop=True).unused == 1


def test_nor_a_sql_function_for_as_long_as_it_lives(days, monkeypatch):
    monkeypatch.setattr(registration, "_threads", AnsweringThreads(Replier(echo)))
    with duckdb.connect() as con:
        batchgen.register(con, "f", days.job(state=str(days.state)).file)
        assert con.sql("SELECT f('c').said").fetchall() == [("tue c",)]
        assert refused(days.monday) == 1
    del con
    gc.collect()
    assert sweep(days.monday, drop=True).unused == 1


def test_a_run_that_starts_during_gc_waits_for_it(days):
    waiting, phases = threading.Event(), set()
    run = threading.Thread(target=days.run, kwargs={"watch": lambda summary: phases.add(summary.phase)})
    handler = logging.Handler()
    handler.emit = lambda record: "Waiting for `batchgen gc`" in record.getMessage() and waiting.set()
    logging.getLogger("batchgen").addHandler(handler)
    logging.getLogger("batchgen").setLevel(logging.INFO)
    with AnswerStore(days.state).out_of_use():
        run.start()
        assert waiting.wait(60) and not phases
    run.join()
    assert "done" in phases
