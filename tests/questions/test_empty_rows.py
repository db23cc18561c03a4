"""Rows whose cells say nothing are counted, and skipped only when the job says so."""

import json

import duckdb
import pytest

import batchgen
from batchgen.cli.run import describe

TEXTS = ["Leeds", "", " \t\n", "\xa0\u3000", None]


def test_they_are_asked_counted_and_warned_of(project, caplog):
    summary = project.rows(TEXTS).run()
    assert (summary.empty, summary.skipped, summary.ok, summary["empty"]) == (3, 1, 4, 3)
    assert "In 3 rows" in caplog.text and "`skip_empty: true`" in caplog.text
    again = project.run()  # which reads no row
    assert again.empty == 3 and "3 of them had only empty cells" in describe(again)


def test_plan_counts_them(project, cli):
    done = cli("plan", project.rows(TEXTS).file, "--json")
    assert (done.json["empty"], done.json["skipped"]) == (3, 1) and "skip_empty" in done.stderr
    assert "Empty, but asked" in cli("plan", project.file).stdout
    done = cli("plan", project.file, "--json", "--set=skip_empty=true")
    assert (done.json["empty"], done.json["skipped"]) == (0, 4) and "skip_empty" not in done.stderr


def test_skipping_them_keeps_the_other_answers(project, caplog):
    project.rows(TEXTS).run()
    caplog.clear()
    summary = project.job(skip_empty=True).run()
    assert (summary.generated, summary.empty, summary.skipped, caplog.text) == (0, 0, 4, "")
    assert project.column("said") == ["Leeds", None, None, None, None]
    assert "only white space" in project.column("_error")[1]


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"prompt": "{{ a }} {{ b }}"}, 1),
        ({"prompt": "{{ a }}", "samples": 2, "temperature": 1}, 4),
        ({"prompt": "{{ number }} {{ flag }}"}, 0),
        ({"prompt": "{{ tags }} {{ data }}"}, 2),
        ({"prompt": "No column."}, 0),
        (
            {
                "prompt": None,
                "schema": None,
                "questions": {"p": {"prompt": "{{a}}"}, "q": {"prompt": "{{b}}"}},
            },
            2,
        ),
    ],
)
def test_which_rows_count(project, keys, count):
    columns = {"a": ["", " ", "x"], "b": [None, "y", None], "number": [0] * 3, "flag": [False] * 3}
    project.job(**keys).rows(**columns, tags=[[], None, ["x"]], data=[b"", b" ", b""])
    assert batchgen.plan(project.file).empty == count


def test_a_run_that_did_not_count_them_is_planned_again(project):
    project.rows(TEXTS).run()
    [file] = project.state.glob("notes/run%20*")
    note = json.loads(file.read_text())
    del note["summary"]["empty"]
    file.write_text(json.dumps(note))
    assert project.run().empty == 3 and project.engine.starts == 0


def test_sql_skips_them_too(project):
    with duckdb.connect() as con:
        activity = batchgen.register(con, "f", project.job(skip_empty=True).file)
        batchgen.register_llm(con, project.keys["model"], skip_empty=True)
        assert con.sql("SELECT f(' ')._status, llm_bool('')").fetchall() == [("skipped", None)]
    assert activity.generated == 0
