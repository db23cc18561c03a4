import json
import signal
import subprocess
import time

import duckdb
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from batchgen.cli import main
from batchgen.errors import Unfinished
from batchgen.store.answers import AnswerStore
from tests.support.jobs import BATCHGEN, obj
from tests.support.scripted import last_user_turn

QUERY = "SELECT id, f(text).said AS said FROM 'in.parquet'"
JOB = ("--job", "f=job.yaml")


@pytest.fixture
def sql(project, model, monkeypatch):
    monkeypatch.chdir(project.rows(["a, b", None]).folder)
    return lambda *arguments, **options: CliRunner().invoke(main, ["sql", *map(str, arguments)], **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), 'id,said\n0,"a, b"\n1,\n'),
        (("--format", "jsonl"), '{"id": 0, "said": "a, b"}\n{"id": 1, "said": null}\n'),
    ],
)
def test_rows_are_printed(sql, options, expected):
    result = sql(QUERY, *JOB, *options)
    assert (result.exit_code, result.stdout) == (0, expected)


def test_a_table_shows_cells_as_text(sql):
    lines = sql("SELECT '[red]a' || chr(27) AS x, NULL AS y, [1] AS x", "--format", "table").stdout.split()
    assert [word for word in lines if "─" not in word] == ["x", "y", "x_2", "[red]a\\x1b", "NULL", "[1]"]


def test_json_is_one_object(sql):
    assert json.loads(sql(QUERY, *JOB, "--json").stdout) == {
        "rows": 2,
        "generated": 1,
        "output": None,
        "data": [{"id": 0, "said": "a, b"}, {"id": 1, "said": None}],
    }


def test_rows_are_written(sql, project):
    result = sql(QUERY, *JOB, "-o", "out/rows.parquet")
    assert (result.exit_code, result.stdout) == (0, "")
    assert pq.read_table("out/rows.parquet")["said"].to_pylist() == ["a, b", None]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_of_statements_changes_a_database(sql, project, encoding):
    script = f"-- café; first\nCREATE TABLE t AS {QUERY} WHERE id < $n;\nINSERT INTO t VALUES (9, 'é;\n');\n"
    (project.folder / "make.sql").write_text(script, encoding, newline="\r\n")

    result = sql("make.sql", *JOB, "--database", "shop.duckdb", "--param", "n=1")

    assert (result.exit_code, result.stdout) == (0, "")
    with duckdb.connect("shop.duckdb") as con:
        assert con.sql("FROM t").fetchall() == [(0, "a, b"), (9, "é;\n")]


def test_a_statement_that_returns_rows_runs_once(sql):
    sql("CREATE TABLE t (n INT)", "-d", "a.duckdb")
    assert sql("INSERT INTO t VALUES (1) RETURNING n", "-d", "a.duckdb").stdout == "n\n1\n"
    assert sql("-d", "a.duckdb", "--read-only", input="SELECT count(*) AS n FROM t").stdout == "n\n1\n"


def test_a_job_takes_its_arguments_order_settings_and_parameters(sql):
    prompt = "prompt={{ a }}{{ params.sign }}{{ b }}"
    options = ("--job", "f(b, a)=job.yaml", "--set", prompt, "--param", "sign=<")
    assert sql("SELECT f('x', 'y').said AS said", *options).stdout == "said\ny<x\n"


def test_a_model_gives_the_llm_functions(sql, model, tiny_model):
    model.reply = last_user_turn
    result = sql("SELECT llm_bool('yes') AS b", "--model", tiny_model, "--set", "system=Be brief.")
    assert result.stdout == "b\ntrue\n"
    assert all("Be brief." in prompt for prompt in model.prompts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("SELEC 1",), "syntax error"),
        (("FROM missing",), "missing does not exist"),
        (("SELECT llm_bool('a')",), "Pass --model"),
        ((f"{QUERY}; SELECT $day", *JOB), "--param day=VALUE"),
        (("/* nothing */",), "no SQL to run"),
        (("missing.sql",), "Cannot read missing.sql"),
        (("SELECT 1", "-f", "a.sql"), "not both"),
        (("SELECT 1", "--job", "job.yaml"), "NAME=FILE"),
        (("SELECT 1", *JOB, *JOB), "twice"),
        (("SELECT 1", "--param", "day"), "NAME=VALUE"),
        (("SELECT 1", "-d", "none.duckdb", "--read-only"), "none.duckdb"),
        (("SELECT 1", "-d", "job.yaml"), "as a DuckDB database"),
        ((QUERY, *JOB, "-o", "rows.xls"), "should end in"),
        ((f"CREATE TABLE t AS {QUERY}", *JOB, "-o", "rows.csv"), "End with a SELECT"),
        ((QUERY, *JOB, "--set", "prompt={{ a }}{{ b }}"), "--job 'f(a, b)=FILE'"),
    ],
)
def test_mistakes_are_named_before_the_model_runs(sql, model, arguments, message):
    result = sql(*arguments)
    assert result.exit_code == 2 and message in result.stderr and "Traceback" not in result.stderr
    assert model.starts == 0


def test_a_failure_inside_a_function_keeps_its_words_and_exit_code(sql, model):
    def start(*arguments):
        raise Unfinished("The download was cut off.")

    model.start = start
    result = sql(QUERY, *JOB)
    assert (result.exit_code, result.stderr) == (75, "Warning: The download was cut off.\n")


@pytest.mark.slow
def test_a_terminated_query_keeps_its_answers_and_writes_no_output(project):
    project.job(state="state", schema=obj(said={"type": "string", "minLength": 50, "maxLength": 60}))
    query = "SELECT f('row ' || range) FROM range(10000000)"
    store = AnswerStore(project.folder / "state")
    command = [BATCHGEN, "sql", query, *JOB, "-o", "rows.parquet"]
    with subprocess.Popen(command, cwd=project.folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not store.stats().answers:
                time.sleep(0.1)
            process.send_signal(signal.SIGTERM)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()

    assert process.returncode == 143 and "Stopped" in errors and "Traceback" not in errors
    assert store.stats().answers and not (project.folder / "rows.parquet").exists()
