import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from typing import Literal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner
from pydantic import BaseModel

import batchgen
from batchgen import Job, JobError, api
from batchgen.cli import main
from batchgen.engine import loader
from tests.support.jobs import echo, obj
from tests.support.models import write_model
from tests.support.scripted import Replier

TEXTS = ["a heron", None, "", "a heron"]
SAID = obj(said={"type": "string", "maxLength": 60})


@pytest.fixture
def model(monkeypatch):
    scripted = Replier(echo)
    monkeypatch.setattr(api, "Options", partial(api.Options, start_engine=scripted))
    return scripted


@pytest.fixture
def generate(model, tiny_model):
    return partial(batchgen.generate, model=tiny_model, system="Answer.", prompt="{{ text }}", schema=SAID)


KINDS = {
    "pyarrow": lambda table: table,
    "batch": lambda table: pa.record_batch(table.to_pydict(), table.schema),
    "reader": lambda table: table.to_reader(),
    "pandas": lambda table: table.to_pandas(),
    "polars": pl.from_arrow,
    "lazy polars": lambda table: pl.from_arrow(table).lazy(),
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
    "dict": lambda table: table.to_pydict(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_generate_takes_each_kind_of_table_with_rows_or_without(generate, model, kind):
    table = pa.table({"id": range(4), "text": TEXTS})

    empty = generate(KINDS[kind](table.slice(0, 0)))
    assert (empty.num_rows, model.starts) == (0, 0)
    result = generate(KINDS[kind](table))

    assert result.column_names == empty.column_names == ["id", "text", "said", "_status", "_error", "_filled"]
    assert result["said"].type == empty["said"].type == pa.string()
    assert result["text"].to_pylist() == result["said"].to_pylist() == TEXTS
    assert result["_status"].to_pylist() == ["ok", "skipped", "ok", "ok"]


@pytest.mark.parametrize(
    "data",
    [
        [{"other": 1}, {"text": "a"}],
        pd.Series([np.nan, "a"], name="text"),
        pd.DataFrame({"text": pd.Categorical([None, "a"]), 0: [1, 2]}),
        pl.Series("text", [None, "a"], dtype=pl.Categorical),
    ],
    ids=["records", "series", "categories", "polars series"],
)
def test_generate_takes_other_shapes(generate, data):
    assert generate(data)["said"].to_pylist() == [None, "a"]


@pytest.mark.parametrize(
    "make",
    [dict, pd.DataFrame, lambda columns: pl.DataFrame([pl.Series("text", columns["text"], dtype=pl.Object)])],
    ids=["dict", "pandas", "polars"],
)
def test_a_column_of_mixed_types_is_read_as_text(generate, caplog, make):
    values = ["a", 7, 2.5, None, float("nan"), pd.NA, [1, "b"], date(2026, 1, 2), 10**30, "\ud800"]
    expected = ["a", "7", "2.5", None, None, None, '[1, "b"]', "2026-01-02", str(10**30), "\ufffd"]

    assert generate(make({"text": values}), max_tokens=80)["said"].to_pylist() == expected
    assert "`text` fit no single Arrow type" in caplog.text


def test_a_number_among_dates_stays_a_number(generate):
    frame = pd.DataFrame({"text": [date(2026, 1, 2), 5, None]})
    assert generate(frame)["said"].to_pylist() == ["2026-01-02", "5", None]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 2, 5]),
        pd.RangeIndex(10, 13),
        pd.RangeIndex(3, name="id"),
        pd.Index(list("zxy"), name="code"),
        pd.date_range("2026-01-01", periods=3, tz="UTC", name="day"),
        pd.MultiIndex.from_arrays([list("aab"), [2, 1, 1]], names=["shop", None]),
    ],
    ids=["filtered", "sliced", "named range", "named", "dates", "two levels"],
)
@pytest.mark.parametrize("keep", [None, []])
def test_the_output_lines_up_with_a_pandas_index(generate, index, keep):
    frame = pd.DataFrame({"text": list("abc")}, index=index)
    result = generate(frame, keep=keep).to_pandas()
    assert result.index.equals(index) and result.index.names == index.names
    assert list(frame.assign(said=result["said"])["said"]) == list("abc")


def test_a_named_index_is_a_column_and_an_unnamed_one_stays_out_of_the_prompt(generate):
    frame = pd.DataFrame({"text": ["a"]}, index=pd.MultiIndex.from_tuples([("x", 9)], names=["shop", None]))
    result = generate(frame, prompt="{{ row }}", key="shop", max_tokens=80)
    assert json.loads(result["said"][0].as_py()) == {"shop": "x", "text": "a"}


def test_an_index_may_share_its_name_with_a_column_and_is_repeated_for_samples(generate):
    frame = pd.DataFrame({"text": ["a", "b"]}, index=pd.Index([5, 3], name="text"))
    result = generate(frame, samples=2).to_pandas()
    assert list(zip(result.index, result["said"], strict=True)) == [(5, "a"), (5, "a"), (3, "b"), (3, "b")]


def test_a_relation_reads_the_same_in_any_time_zone(generate):
    con = duckdb.connect()
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    result = generate(con.sql("SELECT TIMESTAMPTZ '2026-01-01 09:00:00+09' AS text, 1 AS n, 2 AS n"))
    assert result["said"].to_pylist() == ["2026-01-01 00:00:00+00:00"]
    assert result.column_names[:3] == ["text", "n", "n_2"]


class Venue(BaseModel):
    kind: Literal["pub", "cafe"]
    opened: date


@dataclass
class PlainVenue:
    kind: Literal["pub", "cafe"]
    opened: date


@pytest.mark.parametrize("schema", [Venue, PlainVenue])
def test_a_python_type_is_a_schema(generate, model, project, schema):
    model.reply = lambda prompt: '{"kind": "cafe", "opened": "2026-01-02"}'
    examples = [{"input": {"text": "b"}, "output": schema(kind="pub", opened=date(2020, 1, 1))}]
    expected = {"kind": "cafe", "opened": date(2026, 1, 2)}

    [row] = generate({"text": ["a"]}, schema=schema, examples=examples).to_pylist()
    assert row.items() >= expected.items()

    places = {"input": project.rows(["a"]).folder / "in.parquet", "output": project.output}
    batchgen.run(Job(**project.keys | places | {"schema": schema, "examples": examples}))
    assert project.table().to_pylist()[0].items() >= expected.items()


def test_answers_outlive_a_call_only_in_a_state(generate, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate({"text": ["a"]})
    assert not list(tmp_path.iterdir())
    for _ in range(2):
        assert generate({"text": ["a"]}, state="state")["said"].to_pylist() == ["a"]
    assert model.starts == 2


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ("reviews.csv", {}, "takes a table in memory"),
        (["a", "b"], {}, "cannot read this list"),
        ({"text": "abc"}, {}, "should be a list of values"),
        ({"text": ["a"], "id": [1, 2]}, {}, "cannot read this dict"),
        (pd.DataFrame(), {}, "no column `text`"),
        (pd.DataFrame([[1, 2]], columns=["text", "text"]), {}, "two columns named"),
        ({"txt": ["a"]}, {}, "Did you mean `txt`"),
        ({"text": ["a"], "said": ["b"]}, {}, "prefix"),
        ({"text": ["a", "a"]}, {"key": "text"}, "not unique"),
        ({"text": ["a"]}, {"promt": "b"}, "Did you mean `prompt`"),
        ({"text": ["a"]}, {"output": "a.parquet"}, "Use `batchgen.run`"),
    ],
)
def test_generate_says_what_is_wrong(generate, data, keys, message):
    with pytest.raises(JobError, match=message):
        generate(data, **keys)


def test_a_relation_that_fails_is_a_job_error(generate):
    with pytest.raises(JobError, match="no such luck"):
        generate(duckdb.connect().sql("SELECT error('no such luck') AS text"))


def test_the_weights_load_once_in_a_process(tmp_path, monkeypatch):
    loads, load = [], loader.load_model
    monkeypatch.setattr(loader, "load_model", lambda *given: loads.append(1) or load(*given))
    ask = partial(batchgen.generate, model=write_model(tmp_path, seed=41), prompt="{{ text }}")
    for labels in (["red", "blue"], ["yes", "no"]):
        assert ask({"text": ["a"]}, choices=labels)["result"][0].as_py() in labels
    assert len(loads) == 1


@pytest.mark.parametrize("form", [str, dict, Job])
def test_run_and_plan_take_a_path_a_dict_or_a_job(project, model, monkeypatch, form):
    monkeypatch.chdir(project.rows(TEXTS).folder)
    job = "job.yaml" if form is str else form(**project.keys)

    plan = batchgen.plan(job)
    assert (plan.rows, plan.distinct_prompts, model.starts) == (4, 2, 0)
    summary = batchgen.run(job)

    assert (summary.rows, summary["generated"], summary.skipped) == (4, 2, 1)
    assert project.column("said") == TEXTS
    assert batchgen.run(job).generated == 0


def test_run_takes_the_options_of_the_command(project, model):
    job = project.rows(["a", "b", "c"]).job(prompt="{{ params.lead }}{{ text }}").file
    options = {"params": {"lead": ">"}, "settings": ["prefix=llm_"], "output": project.output}

    with pytest.raises(batchgen.Unfinished):
        batchgen.run(job, max_time=timedelta(0), **options)
    assert batchgen.run(job, limit=np.int64(2), max_time="1h", **options).generated == 2
    assert project.column("llm_said") == [">a", ">b"]
    assert batchgen.run(job, fresh=True, **options).generated == 3


def test_too_many_failures_are_an_exit_code_and_no_exception(project, model):
    assert batchgen.run(project.rows(["moss " * 5000]).file).exit_code == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": -1}, "number of rows"),
        ({"limit": True}, "number of rows"),
        ({"max_time": "soon"}, "not a length of time"),
        ({"job": pd.DataFrame()}, "use `batchgen.generate`"),
    ],
)
def test_run_says_what_is_wrong(project, options, message):
    with pytest.raises(JobError, match=message):
        batchgen.run(**{"job": project.file} | options)


def test_a_job_errors_text_is_what_the_command_prints(project):
    project.job(max_token=5)
    with pytest.raises(JobError, match="Did you mean `max_tokens`") as raised:
        batchgen.plan(project.file)
    assert CliRunner().invoke(main, ["plan", str(project.file)]).stderr == f"Error: {raised.value}\n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "prompt: is missing"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"x": 1}, "unknown key"),
    ],
)
def test_a_job_built_directly_raises_job_error(keys, message):
    with pytest.raises(JobError, match=message):
        Job(model="a/b", **keys)


def test_importing_changes_nothing_and_brings_in_no_torch():
    script = """
import logging, signal, sys
def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return handlers, [(log.level, list(log.handlers)) for log in map(logging.getLogger, ("", "batchgen"))]
before = settings()
import batchgen
assert not {"pyarrow", "duckdb"} & set(sys.modules)
from batchgen import Job, JobError, generate, plan, register, register_llm, run
assert settings() == before
assert not {"torch", "transformers", "polars", "ray"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
