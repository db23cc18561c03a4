"""What a run writes: its columns, their types and their order."""

import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen import JobError, __version__
from tests.support.jobs import obj
from tests.support.scripted import last_user_turn


def test_rows_come_out_in_input_order_and_identical_prompts_run_once(project):
    texts = ["pear", "apple", "pear", "fig", "apple", "pear"]
    summary = project.rows(texts).run()
    assert project.table().column_names == ["id", "text", "said", "_status", "_error", "_filled"]
    assert project.table().to_pylist() == [
        {"id": n, "text": text, "said": text, "_status": "ok", "_error": None, "_filled": None}
        for n, text in enumerate(texts)
    ]
    assert (summary.rows, summary.generated, summary.reused, summary.ok) == (6, 3, 3, 6)
    assert summary.output == str(project.output)
    assert 0 < summary.forced_tokens < summary.output_tokens
    assert 0 < summary.shared_tokens < summary.prompt_tokens


def test_a_null_row_is_skipped_and_lookalikes_are_not(project):
    summary = project.rows(["a heron waits", None, "", "None"]).run()
    assert project.column("said") == ["a heron waits", None, "", "None"]
    assert project.column("_status") == ["ok", "skipped", "ok", "ok"]
    assert [error is None for error in project.column("_error")] == [True, False, True, True]
    assert (summary.generated, summary.skipped, summary.exit_code) == (3, 1, 0)


def test_types_come_from_the_schema_alone(project):
    schema = obj(tags={"type": "array", "items": {"type": "string"}}, weight={"type": ["number", "null"]})
    replies = {"fog": '{"tags": [], "weight": null}', "brick": '{"tags": ["clay"], "weight": 2}'}
    schemas = []
    for texts in ([], ["fog"], ["fog", "brick"]):
        project.job(schema=schema).rows(texts).run(lambda prompt: replies[last_user_turn(prompt)])
        schemas.append(project.table().schema.remove_metadata())
    assert schemas[0] == schemas[1] == schemas[2]
    assert schemas[0].field("tags").type.value_type == pa.string()
    assert project.column("weight") == [None, 2.0]


def test_an_empty_input_starts_no_engine(project):
    assert project.rows([]).run().rows == 0
    assert project.engine.starts == 0 and project.table().num_rows == 0


@pytest.mark.parametrize("samples", [None, 2])
def test_kept_columns_are_unchanged(project, samples):
    moment = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)
    kept = {
        "code": pa.array(["007", None]),
        "price": pa.array([Decimal("1.50"), Decimal("-2.25")], pa.decimal256(50, 2)),
        "at": pa.array([moment, None], pa.timestamp("ns", "Europe/Oslo")),
        "wait": pa.array([1, 2], pa.duration("ms")),
        "nested": pa.array([{"a": [1, 2]}, None]),
        "kind": pa.array(["x", "y"]).dictionary_encode(),
        "view": pa.array(["p", "q"], pa.string_view()),
    }
    project.job(samples=samples).rows(["a", "b"], **kept).run()
    given, table = pq.read_table(project.folder / "in.parquet"), project.table()
    for name in kept:
        assert table[name].type == given[name].type
        assert table[name].to_pylist()[:: samples or 1] == given[name].to_pylist()


def test_keep_and_prefix(project):
    project.job(keep={"id": "row"}, prefix="llm_").rows(["a"]).run()
    assert project.table().column_names == ["row", "llm_said", "_status", "_error", "_filled"]
    project.job(keep=[], key="id").run()
    assert project.table().column_names[0] == "llm_said"


def test_an_earlier_jobs_status_is_copied_only_when_renamed(project):
    project.rows(["a"], _status=["error"], _error=["old"]).run()
    assert project.table().to_pylist()[0] | {"_filled": 0} == {
        "id": 0, "text": "a", "said": "a", "_status": "ok", "_error": None, "_filled": 0,
    }  # fmt: skip
    project.job(keep={"_status": "before"}).run()
    assert project.column("before") == ["error"]
    with pytest.raises(JobError, match="_status: old_status"):
        project.job(keep=["_status"]).run()


@pytest.mark.parametrize("field", ["text", "TEXT", "_status"])
def test_a_clashing_field_needs_a_prefix(project, field):
    project.job(schema=obj(**{field: {"type": "boolean"}})).rows(["a"])
    with pytest.raises(JobError, match="prefix"):
        project.run()
    project.job(prefix="x").run()
    assert f"x{field}" in project.table().column_names


@pytest.mark.parametrize(
    ("form", "reply", "value"),
    [
        ({"choices": ["red", "green"]}, "green", "green"),
        ({"regex": "[A-Z]{2}-[0-9]+"}, "AB-12", "AB-12"),
        ({"grammar": 'start: "yes" | "no" "!"+'}, "no!!", "no!!"),
        ({"schema": {"type": "integer"}}, "120", 120),
        ({}, "Any words at all.", "Any words at all."),
    ],
)
def test_an_answer_that_is_no_object_is_the_column_result(project, form, reply, value):
    project.job(**{"schema": None} | form).rows(["a"]).run(lambda prompt: reply)
    assert (project.column("result"), project.column("_status")) == ([value], ["ok"])


def test_the_budget_closes_an_answer_and_says_what_was_filled(project):
    schema = obj(story={"type": "string"}, pages={"type": "integer"})
    story = json.dumps({"story": "the tide " * 99, "pages": 7})
    summary = (
        project.job(schema=schema, max_tokens=40, prefix="a_").rows(["a lighthouse"]).run(lambda _: story)
    )
    [row] = project.table().to_pylist()
    assert row["a_story"].startswith("the tide") and isinstance(row["a_pages"], int)
    assert (row["_status"], row["_filled"]) == ("truncated", ["a_story", "a_pages"])
    assert (summary.truncated, summary.exit_code) == (1, 3)
    with pytest.raises(JobError, match=r"line \d+: max_tokens: .* at least \d+"):
        project.job(max_tokens=1).run()


def test_an_answer_that_fails_a_later_check_is_retried_and_then_an_error(project):
    schema = obj(due={"type": "string", "format": "date"}) | {"not": {"const": {"due": "2024-01-01"}}}
    replies = {"bad": '{"due": "2024-01-01"}', "good": '{"due": "2024-02-29"}'}
    project.job(schema=schema).rows(["bad", "good"]).run(lambda prompt: replies[last_user_turn(prompt)])
    bad, good = project.table().to_pylist()
    assert good["due"] == dt.date(2024, 2, 29)
    assert bad["due"] != dt.date(2024, 1, 1) and (bad["due"] is None) == (bad["_status"] == "error")


def test_the_output_records_what_made_it(project):
    project.rows(["a"]).run()
    recorded = json.loads(pq.read_schema(project.output).metadata[b"batchgen"])
    assert recorded["version"] == __version__ and len(recorded["revision"]) >= 40
    assert recorded["job"]["prompt"] == "{{ text }}"


def test_a_limited_run_never_replaces_a_full_one_unless_told_to(project):
    project.rows(["a", "b", "c"]).run(limit=1)
    project.run(limit=2)
    assert project.column("said") == ["a", "b"]
    assert project.run().generated == 1
    trial = project.run(limit=1)
    assert project.table().num_rows == 3 and pq.read_table(trial.output).num_rows == 1
    project.run(limit=1, output_named=True)
    assert project.table().num_rows == 1
    assert project.run().rows == project.table().num_rows == 3


def test_a_repeated_key_is_refused_with_its_rows(project):
    with pytest.raises(JobError, match="`text` is not unique: rows 1 and 3 both have 'a'"):
        project.job(key="text").rows(["a", "b", "a"]).run()


def test_many_batches_stay_aligned(project):
    texts = [None if n % 11 == 0 else f"row {n % 7}" for n in range(20_000)]
    project.job(samples=3).rows(texts).run()
    assert project.column("said") == [text for text in texts for _ in range(3)]
    assert project.column("_sample")[-4:] == [2, 0, 1, 2]
