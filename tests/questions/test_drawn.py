"""Answers drawn from their row, from the job to the output: `x-quote`, and `choices` from a column."""

import json
from dataclasses import replace

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.errors import JobError
from batchgen.job.file import load_job
from batchgen.quality.report.page import write_report
from batchgen.tools.preview import preview
from tests.cluster.support import InProcess, run_on
from tests.support.jobs import obj
from tests.support.scripted import Replier, last_user_turn

QUOTE = {"type": "string", "x-quote": "text"}
MAYBE = {"type": ["string", "null"], "x-quote": "text"}


def says(value):
    return lambda prompt: json.dumps(value, ensure_ascii=False)


def span(path, start, end, column="text"):
    return {"path": path, "column": column, "start": start, "end": end}


def assert_exact(table, field="who", column="text"):
    for row in table.to_pylist():
        found = [row[column][each["start"] : each["end"]] for each in row["_spans"]]
        assert found == [row[field]] and row[field].strip()


@pytest.fixture
def quoting(project):
    return project.job(schema=obj(who=QUOTE))


def test_spans_count_characters_and_a_row_without_text_is_skipped(quoting):
    quoting.job(schema=obj(who=QUOTE, all={"type": "array", "items": QUOTE}), keep=["id"], samples=2)
    quoting.rows(["😴 é Ann, Ann", None, " "]).run(says({"who": "Ann", "all": ["Ann", "Ann"]}))
    spans = [span("/who", 4, 7), span("/all/0", 4, 7), span("/all/1", 9, 12)]
    assert quoting.column("_spans") == [spans] * 2 + [None] * 4
    assert quoting.column("_status")[::2] == ["ok", "skipped", "skipped"]
    assert quoting.column("_error")[4] == "`text` has nothing to quote"


def test_a_job_without_quotes_keeps_an_input_s_spans(project):
    project.rows(["a"], _spans=["theirs"]).run()
    assert project.column("_spans") == ["theirs"]
    with pytest.raises(JobError, match="`_spans` clashes"):
        project.job(schema=obj(who=QUOTE)).run()


def test_a_cell_that_the_prompt_does_not_print_belongs_to_the_key(quoting):
    quoting.job(prompt="{{ title }}").rows(["Ann\0", "Bob", "Ann\0"], title=["same"] * 3)
    assert quoting.run(says({"who": "Ann"})).generated == 2
    assert quoting.column("who") == ["Ann", "Bob", "Ann"]
    assert [last_user_turn(prompt) for prompt in quoting.engine.prompts] == ["same"]
    assert quoting.rows(["Bob", "to Ann"], title=["same"] * 2).run(says({"who": "Ann"})).generated == 1
    assert_exact(quoting.table())


def test_the_column_is_found_as_a_prompt_s_is(quoting):
    quoting.job(prompt="{{ full_text }}", schema=obj(who=QUOTE | {"x-quote": "full_text"}))
    quoting.rows(**{"Full Text": ["to Ann"]}).run(says({"who": "Ann"}))
    assert quoting.column("_spans") == [[span("/who", 3, 6, "Full Text")]]
    with pytest.raises(JobError, match="schema: the input has no column `body`"):
        quoting.job(schema=obj(who=QUOTE | {"x-quote": "body"})).run()


def test_questions_have_spans_of_their_own_and_together(quoting):
    asked = {"who": {"prompt": "Who?", "schema": obj(who=QUOTE)}, "ok": {"prompt": "Ok?", "choices": ["y"]}}
    quoting.job(schema=None, questions=asked).rows(["to Ann"]).run(says({"who": "Ann"}))
    assert quoting.column("who")[0]["_spans"] == [span("/who", 3, 6)]
    assert quoting.column("_spans") == [[span("/who/who", 3, 6)]]


def test_a_cut_row_is_quoted_only_as_far_as_the_model_read(quoting):
    quoting.job(on_overflow="truncate", max_tokens=40).rows(["Ann " + "wxyz " * 2000 + "Bob"])
    quoting.run(says({"who": "Bob"}))
    assert quoting.column("_status") == ["truncated"] and "Bob" not in quoting.column("who")[0]
    assert_exact(quoting.table())


def test_an_example_must_quote_its_own_input(quoting):
    quoting.job(examples=[{"input": {"text": "to Ann"}, "output": {"who": "ann"}}]).rows(["Bob"])
    with pytest.raises(JobError, match="examples.0.output: the quote 'ann' at /who is not in `text`"):
        quoting.run()


def test_labels_get_spans_and_must_be_in_their_rows(quoting):
    quoting.job(schema=obj(who=QUOTE, at=MAYBE), labels="labels.parquet", key="id").rows(["Ann 7pm", "Ann"])
    pq.write_table(pa.table({"id": [0], "gold_at": ["7"]}), quoting.folder / "labels.parquet")
    quoting.run(says({"who": "Ann", "at": None}))
    assert quoting.column("_spans") == [[span("/who", 0, 3), span("/at", 4, 5)], [span("/who", 0, 3)]]
    pq.write_table(pa.table({"id": [0, 1], "gold_at": ["7", "8"]}), quoting.folder / "labels.parquet")
    with pytest.raises(JobError, match="row 2: the quote '8' at /at is not in `text`"):
        quoting.run()


def test_a_check_sees_the_quoted_cell_and_gets_another_quote(quoting):
    (quoting.folder / "quote_rules.py").write_text("def last(a, row): return row['text'].endswith(a['who'])")
    quoting.job(prompt="{{ id }}", check="quote_rules:last").rows(["Ann, Bob"])
    quoting.run(lambda prompt: json.dumps({"who": "Bob" if "rejected" in prompt else "Ann"}))
    assert quoting.column("_spans") == [[span("/who", 5, 8)]]


def test_an_answerer_without_the_mask_gets_no_row_ok_with_a_wrong_quote(quoting, monkeypatch):
    from batchgen.answering import local

    request = local.engine_request
    monkeypatch.setattr(local, "engine_request", lambda p, tokens: request(replace(p, cells=""), tokens))
    quoting.job(max_error_rate=1).rows(["to Ann", "to Anna", "to Bob", "to Eve"])

    def reply(prompt):
        return json.dumps({"who": "Eve" if "Eve" in prompt and "letter for letter" in prompt else "Ann"})

    quoting.run(reply)
    assert quoting.column("who") == ["Ann", None, None, "Eve"]
    assert "inside a word" in quoting.column("_error")[1] and "not in `text`" in quoting.column("_error")[2]
    assert quoting.run(reply).generated == 0


def test_preview_and_report(quoting):
    quoting.job(output="out/answers.csv").rows(["<b>to Ann</b> " + "x" * 500, "Bob"])
    reply = says({"who": "Ann"})
    shown = preview(load_job(quoting.file), 1, start_engine=Replier(reply))
    assert shown.rows[0].answer["_spans"] == [span("/who", 6, 9)]
    quoting.run(reply)
    write_report(load_job(quoting.file), page := quoting.folder / "report.html")
    assert '&lt;b&gt;to <mark title="/who">Ann</mark><sup>who</sup>&lt;/b&gt; xxx' in page.read_text()


@pytest.mark.parametrize("keys", [{"thinking": 4, "confidence": True}, {"temperature": 1.0}])
def test_generate_with_a_random_model_and_speculation(tiny_model, keys):
    rows = {"text": ['say "hi" \\ now\nplease', "山羊 ate the grass, the grass", "Три козы"]}
    keys |= {"model": str(tiny_model), "prompt": "{{ text }}", "schema": obj(who=QUOTE), "max_tokens": 30}
    plain, drafted = (
        batchgen.generate(rows, **keys, engine={"speculate": each}) for each in ("off", "always")
    )
    assert_exact(pa.table(plain))
    assert plain["who"] == drafted["who"]


def test_sql(quoting):
    connection = duckdb.connect()
    batchgen.register(connection, "who", quoting.job(prompt="{{ title }}").file, args=["title", "text"])
    cells = ["  Ann", "Bob"]
    found = connection.execute("SELECT who('t', c) FROM unnest(?) AS t(c)", [cells]).fetchall()
    assert [(row["who"], row["_spans"]) for (row,) in found] == [
        ("Ann", [span("/who", 2, 5)]),
        ("Bob", [span("/who", 0, 3)]),
    ]


@pytest.fixture
def choosing(project):
    return project.job(schema=None, choices={"column": "options"}, max_error_rate=1)


def test_each_row_chooses_among_its_own_labels(choosing):
    options = [["Oak", "Oak Inn"], ["Oak Inn", "Oak Inn 2", None], ['é, "x"'], [], None]
    choosing.job(confidence=True).rows(["same"] * 5, options=options).run(lambda prompt: "Oak Inn")
    assert choosing.column("result") == ["Oak Inn", "Oak Inn", 'é, "x"', None, None]
    assert choosing.column("_status") == ["ok"] * 3 + ["skipped"] * 2
    assert choosing.column("_confidence")[2] == {"result": 1.0}
    shown = set(map(last_user_turn, choosing.engine.prompts))
    assert "same\n\nAnswer with exactly one of these: Oak, Oak Inn" in shown


def test_choices_that_the_prompt_words_itself_still_belong_to_the_key(choosing):
    choosing.job(prompt="{{ text }} {{ options | length }}").rows(["a"] * 2, options=[[10, 2], [3, 3]])
    choosing.run(lambda prompt: "2")
    assert choosing.column("result") == ["2", "3"]
    assert list(map(last_user_turn, choosing.engine.prompts)) == ["a 2"]


def test_choices_as_json_text_and_a_cell_that_is_no_list(choosing):
    choosing.rows(["a", "b", None], options=['["x", "y"]', "x, y", '["x"]']).run(lambda prompt: "y")
    assert choosing.column("_status") == ["ok", "error", "skipped"]
    assert "`options` should be a list" in choosing.column("_error")[1]


def test_a_label_stays_whole_at_the_budget_and_in_a_cut_row(choosing):
    labels = ["qxz" * 9 + "1", "qxz" * 9 + "22"]
    choosing.job(max_tokens=3, on_overflow="truncate").rows(["z " * 5000], options=[labels])
    choosing.run(lambda prompt: labels[1])
    assert (choosing.column("result"), choosing.column("_status")) == ([labels[0]], ["truncated"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"choices": {"columns": "options"}}, "should be a list"),
        ({"choices": {"column": "option"}}, "choices: the input has no column `option`"),
        ({"calibrate": True}, "the same `choices` for every row"),
        ({"examples": [{"input": {"text": "a", "options": ["x"]}, "output": "y"}]}, "not one of the row's"),
    ],
)
def test_faults_in_a_job_with_choices_from_a_column(choosing, keys, message):
    with pytest.raises(JobError, match=message):
        choosing.job(**keys).rows(["a"], options=[["x"]]).run()


def test_on_a_cluster(quoting):
    quoting.job(prompt="{{ id }}", max_tokens=30).rows([f"row {n} of {n * 7}" for n in range(8)]).run(None)
    alone = quoting.table()
    run_on(quoting, InProcess(), 2, fresh=True)
    assert quoting.table().equals(alone)
    assert_exact(alone)
