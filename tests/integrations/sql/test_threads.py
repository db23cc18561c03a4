"""Calls from several threads, and stopping them."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.store.answers import AnswerStore
from tests.support.jobs import echo

PATIENCE = 60  # seconds; only a failing test waits this long


def test_duckdbs_threads_share_one_engine_and_each_prompt(con, model, project, monkeypatch):
    texts = [f"row {n * 7 % 40}" for n in range(120)]
    for part in range(4):
        table = pa.table({"text": texts[part * 30 : part * 30 + 30]})
        pq.write_table(table, project.folder / f"part-{part}.parquet")
    activity = batchgen.register(con, "f", project.file)
    callers, overlap = set(), threading.Event()

    def watch():
        callers.add(threading.get_ident())
        if len(callers) > 1:
            overlap.set()

    activity.watch = watch
    model.start = lambda *given: overlap.wait(PATIENCE) and model(*given)

    rows = con.sql(f"SELECT f(text).said FROM '{project.folder}/part-*.parquet'").fetchall()

    assert [text for (text,) in rows] == texts
    assert (activity.generated, model.starts) == (40, 1)


def test_many_small_calls_at_once_get_their_own_answers(con, model, project):
    activity = batchgen.register(con, "f", project.job(state="state", engine={"max_sequences": 3}).file)

    def ask(first):
        texts = [str((first + n) % 30) for n in range(1 + first % 5)]
        rows = con.cursor().execute("SELECT f(x).said FROM unnest(?) t(x)", [texts]).fetchall()
        return [text for (text,) in rows] == texts

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(ask, range(60)))
    assert activity.generated == AnswerStore(project.folder / "state").stats().answers == 30


def on_the_main_thread(con, query):
    con.execute("SET threads = 1")
    con.execute(query).fetchall()


def on_another_thread(con, query):
    """As when one of DuckDB's threads makes the call: KeyboardInterrupt reaches only the main one."""
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            future = pool.submit(on_the_main_thread, con, query)
            future.exception(PATIENCE)
        future.result(PATIENCE)


@pytest.mark.parametrize("execute", [on_the_main_thread, on_another_thread])
def test_ctrl_c_stops_in_the_middle_of_a_step_and_keeps_what_was_finished(con, model, project, execute):
    activity = batchgen.register(con, "f", project.job(state="state", engine={"max_sequences": 1}).file)
    released, timed_out = threading.Event(), []

    def reply(prompt):
        if "row 3" in prompt and not released.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            timed_out.append(not released.wait(PATIENCE))
        return echo(prompt)

    model.reply = reply
    query = "SELECT f('row ' || range).said FROM range(8)"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises((duckdb.Error, RuntimeError)):
            execute(con, query)
        assert not timed_out, "the query waited for the engine"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)

    assert AnswerStore(project.folder / "state").stats().answers == 3
    assert con.execute(query).fetchall() == [(f"row {n}",) for n in range(8)]
    assert activity.generated == 8


def test_a_fault_in_a_step_fails_the_query_and_leaves_the_engine_usable(con, model, project):
    batchgen.register(con, "f", project.file)
    model.reply = lambda prompt: 1 / 0
    with pytest.raises(duckdb.Error, match="ZeroDivisionError"):
        con.sql("SELECT f('a')").fetchall()
    model.reply = echo
    assert con.sql("SELECT f('a').said").fetchall() == [("a",)]
