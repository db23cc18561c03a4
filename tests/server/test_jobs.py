"""Each thing that a job can ask for, through a server."""

import json
import subprocess
import sys

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.errors import JobError
from batchgen.job.file import load_job
from tests.support.chat_server import NAME, completion, error, openai, schema_of
from tests.support.embedder import WordEmbedder
from tests.support.jobs import ROOT, echo, obj

SERVED = {"name": NAME, "server": "http://127.0.0.1:1/v1"}  # for jobs that are refused before any request


def test_only_what_decides_an_answer_redoes_a_table(project, serve, monkeypatch):
    monkeypatch.setenv("MY_KEY", "word")
    serve()
    assert project.run(None).generated == 3
    price = {"input": 1, "output": 1}
    limits = {
        "concurrency": 2,
        "requests_per_minute": 6000,
        "price": price,
        "timeout": 9,
        "context_length": 999,
    }
    moved = serve(model={"api_key_env": "MY_KEY", **limits})
    summary = project.run(None)
    assert (summary.reused, summary.cost, moved.headers) == (3, 0, [])
    for change in ({"revision": "2"}, {"extra_body": {"reasoning_effort": "low"}}):
        assert project.job(model=moved.model(**change)).run(None).generated == 3
    assert moved.bodies[-1]["reasoning_effort"] == "low"
    with pytest.raises(JobError, match="no chat model"):
        project.job(model=moved.model(name="other")).run(None)


def test_examples_and_a_rows_own_messages_become_turns(project, serve):
    server = serve()
    project.rows(["red"]).job(examples=[{"input": {"text": "a"}, "output": {"said": "b"}}]).run(None)
    turns = [{"role": "system", "content": "Own."}, {"role": "user", "content": "moss"}]
    project.rows(chat=[turns]).job(examples=None, prompt=None, messages="chat").run(None)
    first, second = (body["messages"] for body in server.bodies)
    assert [each["content"] for each in first] == ["Answer.", "a", '{"said": "b"}', "red"] and second == turns


def test_questions_and_samples(project, serve):
    server = serve(lambda prompt: '{"answer": "yes"}' if "Warm?" in prompt else "7")
    questions = {
        "warm": {"prompt": "Warm?", "choices": ["yes", "no"]},
        "size": {"prompt": "Size?", "schema": {"type": "integer"}},
    }
    project.job(schema=None, questions=questions, samples=2, temperature=0.8, top_p=0.9).run(None)
    assert [each["result"] for each in project.column("warm") + project.column("size")] == ["yes"] * 6 + [
        7
    ] * 6
    assert len({body["seed"] for body in server.bodies}) == 12
    assert {(body["temperature"], body["top_p"]) for body in server.bodies} == {(0.8, 0.9)}


def test_a_checks_reason_is_shown_to_the_server(project, serve):
    server = serve(lambda prompt: '{"said": "RED"}' if "Use capitals" in prompt else echo(prompt))
    keys = {key: project.keys[key] for key in ("model", "prompt", "schema")}
    table = batchgen.generate(
        {"text": ["red"]}, **keys, check=lambda answer, row: answer["said"].isupper() or "Use capitals"
    )
    assert table["said"].to_pylist() == ["RED"] and len(server.bodies) == 2


def test_labels_take_the_servers_place_and_show_as_examples(project, serve, monkeypatch):
    server, embedder = serve(), WordEmbedder(monkeypatch, project.folder / "embedder")
    pq.write_table(pa.table({"text": ["red"], "gold_said": ["RED"]}), project.folder / "labels.parquet")
    project.job(labels={"input": "labels.parquet", "nearest": 1}, embedder=embedder.name).run(None)
    assert project.column("said") == ["RED", "green", "blue"] and sorted(server.asked) == ["blue", "green"]
    assert [each["content"] for each in server.bodies[0]["messages"][1:3]] == ["red", '{"said": "RED"}']


def test_a_quote_is_looked_up_in_its_row(project, serve):
    def reply(prompt):
        return json.dumps({"said": '"red" \\' if "fox" in prompt and "assistant" in prompt else "crimson"})

    server = serve(reply, openai)
    project.job(schema=obj(said={"type": "string", "x-quote": "text"}), max_error_rate=1)
    project.rows(['a "red" \\ fox', "a heron"]).run(None)
    assert (project.column("said"), project.column("_status")) == (['"red" \\', None], ["ok", "error"])
    assert project.column("_spans")[0] == [{"path": "/said", "column": "text", "start": 2, "end": 9}]
    assert len(server.bodies) == 2 + 4 and "x-quote" not in json.dumps(schema_of(server.bodies[0]))


def test_a_quote_takes_its_cells_white_space(project, serve):
    server = serve(lambda prompt: json.dumps({"said": [" 9 euros a month", "a fee "]}))
    project.job(schema=obj(said={"type": "array", "items": {"type": "string", "x-quote": "text"}}))
    project.rows(["19 euros  a month? No, a fee of 9\xa0euros a\r\nmonth"]).run(None)
    assert project.column("said") == [["9\xa0euros a\r\nmonth", "a fee"]] and len(server.bodies) == 1
    assert [span["start"] for span in project.column("_spans")[0]] == [32, 23]


@pytest.mark.parametrize(
    ("first", "expected"), [("red", ("truncated", "heron\nwaits")), ("pink", ("error", None))]
)
def test_a_quote_cut_at_the_budget_is_still_exact(project, serve, first, expected):
    serve(lambda prompt: completion(f'{{"a": "{first}", "b": "heron waits pati', "length"))
    quote = {"type": ["string", "null"], "x-quote": "text"}
    project.job(schema=obj(a=quote, b=quote), max_error_rate=1).rows(["a red heron\nwaits patiently"]).run(
        None
    )
    assert (*project.column("_status"), *project.column("b")) == expected


def test_a_rows_own_choices_are_its_constraint(project, serve):
    def reply(prompt):
        schema = schema_of(server.bodies[-1])
        return json.dumps({"answer": schema["properties"]["answer"]["enum"][-1]}) if schema else "7\n"

    server = serve(reply, openai, model={"concurrency": 1})
    among = [["red", 'say "x"'], list(map(str, range(1001))), ["blue", " moss "]]  # the second is refused
    project.job(schema=None, choices={"column": "among"}).rows(["a", "b", "c"], among=among).run(None)
    assert project.column("result") == ['say "x"', "7", " moss "]
    asked = [body for body in server.bodies if body["max_completion_tokens"] > 1]  # not a test for a cut
    assert [bool(schema_of(body)) for body in asked] == [True, False, True]


def test_a_rows_own_choices_are_checked_where_the_server_takes_no_constraint(project, serve):
    server = serve(
        lambda prompt: " red\n",
        lambda body: error(400, "No schemas.") if schema_of(body) else None,
        model={"concurrency": 1},
    )
    project.job(schema=None, choices={"column": "among"}, max_error_rate=1)
    project.rows(["a", "b"], among=[["red", "blue"], ["green", "blue"]]).run(None)
    assert (project.column("result"), server.refused) == (["red", None], 1)
    assert "not one of the row's choices" in project.column("_error")[1]


def test_sql(project, serve):
    server = serve(lambda prompt: '{"answer": "b"}' if "Pick" in prompt else echo(prompt))
    with duckdb.connect() as con:
        batchgen.register(con, "ask", project.file)
        batchgen.register_llm(con, server.model())
        query = "SELECT ask(t).said, llm_choice('Pick', ['a', 'b']) FROM (VALUES ('x'), ('y'), ('x')) v(t)"
        assert con.sql(query).fetchall() == [("x", "b"), ("y", "b"), ("x", "b")]
    assert len(server.bodies) == 3


def test_plan_and_preview_send_nothing_unless_asked(project, serve, cli):
    server = serve(model={"price": {"input": 100, "output": 400}})
    project.rows([f"the heron waits by gate {n % 40}" for n in range(50)])
    plan = batchgen.plan(project.file)
    assert (plan.duplicates, plan.pending_prompts) == (10, 40) and "Cost" in cli("plan", project.file).output
    shown = cli("preview", project.file, "--no-answers", "--json").json
    assert (
        shown["rows"][0]["prompts"][0]["prompt"] == "[system]\nAnswer.\n[user]\nthe heron waits by gate 0\n"
    )
    assert shown["shared"] == "[system]\nAnswer.\n" and not server.headers

    assert cli("preview", project.file, "--json").json["rows"][1]["answer"]["said"].endswith("gate 1")
    sampled, result = batchgen.plan(project.file, estimate=True), cli("run", project.file)
    assert "on the server. The cost was 0." in result.output
    spent = batchgen.run(project.file, fresh=True).cost
    assert sampled.cost == pytest.approx(spent, rel=0.2) and spent < plan.cost < plan.most_cost
    assert batchgen.plan(project.file).cost == 0
    cli("report", project.file)


def test_neither_torch_nor_transformers_is_imported(project, serve):
    serve()
    script = "import batchgen, sys; assert batchgen.run(sys.argv[1]).ok == 3; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, project.file], capture_output=True, check=True, cwd=ROOT
    )
    assert set(done.stdout.decode().split()) & {"openai", "torch", "transformers"} == {"openai"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": "http://127.0.0.1:1/v1"}, "server: http"),
        ({"model": SERVED | {"server": "127.0.0.1:1"}}, "should be a URL"),
        ({"model": SERVED | {"server": "http://me:SECRET@127.0.0.1:1"}}, "no password"),
        ({"model": SERVED | {"api_key_env": "sk-SECRET"}}, "not the key itself"),
        ({"model": SERVED | {"api_key": "SECRET"}}, "api_key_env"),
        ({"model": SERVED | {"quantize": "int8"}}, "model.quantize: is for the server"),
        ({"model": SERVED | {"max_cost": 5}}, "needs `model.price`"),
        ({"model": SERVED | {"extra_body": {"stream": True}}}, "`stream`"),
        ({"model": {"name": "a/b", "concurrency": 4}}, "needs `model.server`"),
        ({"calibrate": True}, "calibrate: changes the odds"),
        ({"questions": {"q": {"prompt": "?", "thinking": 9}}}, "questions.q.thinking"),
        ({"top_k": 5}, "extra_body"),
        ({"chat": False}, "chat template"),
        ({"cluster": {"workers": 2}}, "model.concurrency"),
        ({"on_overflow": "truncate"}, "model.context_length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_server_cannot_do_is_refused_with_the_job(keys, words):
    with pytest.raises(JobError, match=words) as raised:
        load_job({"model": SERVED, "prompt": "{{ text }}"} | keys)
    assert "SECRET" not in str(raised.value)
