import json
from datetime import date
from decimal import Decimal

import duckdb
import pytest

import batchgen
from batchgen import JobError
from batchgen.integrations.sql import memory
from tests.support.jobs import obj
from tests.support.scripted import last_user_turn


def column(con, query, params=None):
    return [row[0] for row in con.execute(query, params).fetchall()]


def said(con, texts, function="f"):
    return column(con, f"SELECT {function}(text).said FROM unnest(?::VARCHAR[]) t(text)", [texts])


def test_the_struct_has_typed_fields_and_needs_no_input_or_output(con, model, project):
    schema = obj(
        due={"type": "string", "format": "date"},
        price={"type": "number", "x-arrow": "decimal(9,2)"},
        tags={"type": "array", "items": {"type": "string"}},
        **{'the "inner"': obj(n={"type": "integer"})},
    )
    answer = {"due": "2026-02-03", "price": 4.25, "tags": ["a"], 'the "inner"': {"n": 7}}
    model.reply = lambda prompt: json.dumps(answer)
    batchgen.register(con, "f", project.job(schema=schema, input=None, output=None, max_tokens=200).file)

    result = con.sql("SELECT v.* FROM (SELECT f('x') AS v)")

    assert result.columns == [*answer, "_status", "_error"]
    assert result.types == ["DATE", "DECIMAL(9,2)", "VARCHAR[]", "STRUCT(n BIGINT)", "VARCHAR", "VARCHAR"]
    assert result.fetchall() == [(date(2026, 2, 3), Decimal("4.25"), ["a"], {"n": 7}, "ok", None)]


def test_a_failed_row_is_null_between_its_neighbours(con, model, project):
    batchgen.register(con, "f", project.file)
    texts = ["red door", "moss " * 5000, "blue gate"]

    assert said(con, texts) == ["red door", None, "blue gate"]
    [failed] = column(con, "SELECT f(?)", [texts[1]])
    assert failed["_status"] == "error" and "on_overflow: truncate" in failed["_error"]


def test_a_cut_row_says_so_although_its_answer_is_shared(con, model, project):
    model.reply = lambda prompt: '{"said": "moss"}'
    batchgen.register(con, "f", project.job(on_overflow="truncate").file)

    [cut] = column(con, "SELECT f(repeat('moss ', 5000))")

    assert (cut["said"], cut["_status"]) == ("moss", "truncated") and "input was cut" in cut["_error"]


def test_the_result_is_null_only_when_every_argument_is(con, model, project):
    activity = batchgen.register(con, "f", project.job(prompt="{{ a }}|{{ b }}").file, args=["b", "a"])
    assert column(con, "SELECT f(NULL, NULL)") == [None]
    assert model.starts == 0

    rows = "VALUES ('b', 'a'), (NULL, 'a'), (NULL, NULL), ('', 'None')"
    results = column(con, f"SELECT f(x, y) FROM ({rows}) t(x, y)")

    assert [result and result["said"] for result in results] == ["a|b", "a|", None, "None|"]
    assert activity.generated == 3


@pytest.mark.parametrize(
    ("prompt", "value", "expected"),
    [
        ("{{ x + 1 }}", "41", "42"),
        ("{{ x }}", "['a', NULL]", '["a", null]'),
        ("{{ x.town }}", "{'town': 'Ely'}", "Ely"),
        ("{{ x }}", "'pub'::ENUM('pub', 'cafe')", "pub"),
        ("{{ x }}", "TIMESTAMPTZ '2026-01-01 09:00:00+09'", "2026-01-01 00:00:00+00:00"),
        ("{{ row['Review Text'] }}", "'{{ 1 + 1 }}'", "{{ 1 + 1 }}"),
        ("{{ params.lead }}{{ x }}", "'b'", "ab"),
    ],
)
def test_an_argument_may_have_any_type(con, model, project, prompt, value, expected):
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    batchgen.register(con, "f", project.job(prompt=prompt).file, params={"lead": "a"})
    assert column(con, f"SELECT f({value}).said") == [expected]


def test_messages_are_an_argument_too(con, model, project):
    batchgen.register(con, "f", project.job(prompt=None, messages="chat").file)
    assert column(con, "SELECT f([{'role': 'user', 'content': 'hello'}]).said") == ["hello"]
    assert column(con, "SELECT f('not a chat')._status") == ["error"]


def test_each_of_several_questions_is_a_struct(con, model, project):
    questions = {
        "colour": {"prompt": "Colour of {{ thing }}?", "choices": ["red", "blue"]},
        "legs": {"prompt": "Legs of {{ animal }}?", "schema": {"type": "integer"}},
    }
    model.reply = lambda prompt: "blue" if "Colour" in last_user_turn(prompt) else "4"
    job = project.job(prompt=None, schema=None, questions=questions).file
    batchgen.register(con, "f", job, args=["thing", "animal"])

    [(both, one)] = con.sql("SELECT f('sky', 'goat'), f('sky', NULL)").fetchall()

    assert (both["colour"]["result"], both["legs"]["result"], both["_status"]) == ("blue", 4, "ok")
    assert (one["colour"]["result"], one["legs"]["_status"]) == ("blue", "skipped")


@pytest.mark.parametrize(
    ("name", "changes", "args", "message"),
    [
        ("f", {"prompt": "{{ b }} {{ a }}"}, None, r"needs their order: args=\['b', 'a'\]"),
        ("f", {"prompt": "{{ b }} {{ a }}"}, ["a"], "uses `b`, which is not among its arguments"),
        ("f", {"prompt": "{{ b }} {{ a }}"}, {"a", "b"}, "in order"),
        ("f", {}, ["text", "text"], "`text` twice"),
        ("f", {}, ["text", "more"], "does not use `more`"),
        ("f", {"prompt": "Hello"}, None, "no variable"),
        ("f", {"prompt": "{{ text"}, None, r"job.yaml, line \d+: prompt"),
        ("f", {"samples": 2}, None, "one answer a row"),
        ("f", {"schema": obj(_status={"type": "boolean"})}, None, "would clash"),
        ("lower", {}, None, "already has a function `lower`"),
        ("f(); --", {}, None, "cannot name a SQL function"),
    ],
)
def test_a_wrong_registration_says_what_to_change(con, project, name, changes, args, message):
    with pytest.raises(JobError, match=message):
        batchgen.register(con, name, project.job(**changes).file, args=args)


def test_registering_again_replaces_the_function_unless_the_job_is_wrong(con, model, project):
    batchgen.register(con, "f", project.file)
    with pytest.raises(JobError):
        batchgen.register(con, "f", project.job(prompt="{{ a }}+{{ b }}").file)
    assert said(con, ["old"]) == ["old"]

    batchgen.register(con, "F", project.job(prefix="new_").file, args=["a", "b"])

    assert column(con.cursor(), "SELECT f(1, 2).new_said") == ["1+2"]
    with pytest.raises(duckdb.BinderException):
        said(con, ["old"])


def test_a_job_for_a_cluster_runs_here_and_says_so(con, model, project, caplog):
    batchgen.register(con, "f", project.job(cluster={"workers": 2}).file)
    assert said(con, ["a"]) == ["a"] and "`cluster` has no effect" in caplog.text


def test_a_name_that_is_a_keyword_works_in_quotes(con, model, project, caplog):
    batchgen.register(con, "extract", project.file)
    assert '"extract"(...)' in caplog.text
    assert said(con, ["a"], '"extract"') == ["a"]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT f(text).said FROM t WHERE f(text)._status = 'ok'",
        "SELECT unnest(f(text)) FROM t",
        "SELECT v.* FROM (SELECT f(text) AS v FROM t) WHERE v._status = 'ok'",
    ],
)
def test_the_model_runs_once_for_each_prompt(con, model, project, query):
    con.execute("CREATE TABLE t AS SELECT 'row ' || range % 7 AS text FROM range(2500)")
    activity = batchgen.register(con, "f", project.file)

    assert column(con, query) == column(con, query) == [f"row {n % 7}" for n in range(2500)]
    assert activity.generated == 7


def test_explain_and_registering_start_no_engine(con, model, project):
    batchgen.register(con, "f", project.file)
    con.execute("EXPLAIN SELECT f('a')").fetchall()
    assert model.starts == 0


def test_a_chunk_is_sorted_and_batched_and_its_prefix_outlives_the_query(con, model, project):
    batchgen.register(con, "f", project.job(system="the heron waits by the tide tables " * 40).file)
    texts = [f"{letter} row" for letter in "dbeac"]

    assert said(con, texts) == texts
    assert [last_user_turn(prompt) for prompt in model.prompts] == sorted(texts)
    totals = model.engine.totals
    first_steps, first_tokens = totals.steps, totals.computed_tokens
    said(con, ["f row"])

    assert first_steps < 2 * (totals.steps - first_steps)
    assert totals.computed_tokens - first_tokens < 40 < 280 < first_tokens


def test_memory_is_bounded_and_keeps_what_was_used_last(con, model, project, monkeypatch):
    monkeypatch.setattr(memory, "MEMORY_BYTES", 1500)  # three short answers
    activity = batchgen.register(con, "f", project.file)
    for text in "abcad":
        said(con, [text])
    assert said(con, list("acd")) == list("acd") and activity.generated == 4
    assert said(con, ["b"]) == ["b"] and activity.generated == 5
    assert said(con, list("stuvwxyz")) == list("stuvwxyz")


def test_a_state_is_shared_with_runs_both_ways(con, model, project):
    project.job(state="state").rows(["from the run"]).run()
    activity = batchgen.register(con, "f", project.file)

    assert said(con, ["from the run"]) == ["from the run"] and model.starts == 0
    assert said(con, ["from sql"]) == ["from sql"] and activity.generated == 1
    assert project.rows(["from the run", "from sql"]).run().generated == 0


def test_without_a_state_nothing_is_written(con, model, project):
    batchgen.register(con, "f", project.file)
    said(con, ["a"])
    assert [path.name for path in project.folder.iterdir()] == ["job.yaml"]


def test_an_engine_that_cannot_start_fails_the_query_and_is_tried_again(con, model, project):
    def broken(*arguments):
        raise batchgen.BatchgenError("the weights cannot be read")

    batchgen.register(con, "f", project.file)
    model.start = broken
    with pytest.raises(duckdb.Error, match="the weights cannot be read"):
        said(con, ["a"])
    model.start = model
    assert said(con, ["a"]) == ["a"]


def test_the_answers_are_those_of_a_run(con, project):
    schema = obj(word={"type": "string", "maxLength": 8}, kind={"enum": ["pub", "cafe"]})
    texts = [f"the fox {n * 37}" for n in range(12)]
    project.job(schema=schema, temperature=0.8, seed=3).rows(texts).run(reply=None)
    batchgen.register(con, "f", project.file)

    result = con.sql("SELECT unnest(f(text)) FROM unnest(?) t(text)", params=[texts]).to_arrow_table()

    assert result.to_pylist() == project.table().select(result.column_names).to_pylist()
    assert len(set(result["word"].to_pylist())) > 1
