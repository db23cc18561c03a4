"""What is asked of each dialect, and what becomes of the text that comes back."""

import json
import math
import random
import re
from pathlib import Path

import jsonschema
import pytest

from batchgen.grammar import load_format
from batchgen.server.constraints import constraints
from batchgen.server.reading import read_answer
from tests.support.chat_server import DIALECTS, completion, error, llama_cpp, openai, schema_of
from tests.support.jobs import obj

ORDER = {
    "type": "object",
    "properties": {
        "item": {"allOf": [{"type": "string"}, {"maxLength": 12}], "not": {"const": "none"}},
        "note": {"type": "string"},
        "count": {"type": "integer", "minimum": 5, "multipleOf": 5},
        "tags": {"type": "array", "items": {"enum": ["new", "gift"]}, "uniqueItems": True},
        "day": {"type": ["string", "null"], "format": "date"},
    },
    "required": ["item", "count", "tags", "day"],
    "additionalProperties": False,
}
WRITTEN = {"item": 'a "b", c', "note": None, "count": 10, "tags": ["gift", "new"], "day": "2026-01-31"}
TREE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "parts": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["name"],
}


def form(**given):
    return load_format(**given, base=Path())


def read(text, wrapped=False, cut_at=None, **given):
    return read_answer(form(**given), text, wrapped=wrapped, cut_at=cut_at)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_takes_a_schema_with_keywords_that_it_lacks(project, serve, dialect):
    server = serve(lambda prompt: json.dumps(WRITTEN, indent=2), dialect)
    summary = project.job(schema=ORDER, max_tokens=90).run(None)
    assert (summary.ok, summary.retries, server.refused) == (3, 0, dialect is openai)
    for body in server.bodies:
        assert body.get("max_tokens", body.get("max_completion_tokens")) == 90
        assert body["response_format"]["json_schema"]["strict"]
        jsonschema.validate(WRITTEN, schema_of(body))
        assert schema_of(body)["properties"]["item"]["maxLength"] == 12
    row = project.table().to_pylist()[0]
    assert (row["item"], row["note"], row["count"], row["day"].day) == (WRITTEN["item"], None, 10, 31)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (TREE, {"name": "a", "parts": [{"name": "b", "parts": []}]}),
        ({"type": "array", "items": {"type": "number", "exclusiveMinimum": 0}}, [0.5, 2]),
        ({"type": "array", "prefixItems": [{"type": "boolean"}, {"const": 3}], "items": False}, [True, 3]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1}),
        ({"oneOf": [obj(cat={"type": "boolean"}), obj(dog={"enum": ["x", 1, None]})]}, {"dog": None}),
        (True, {"any": ["thing", 1.5]}),
    ],
)
def test_each_loosened_schema_allows_a_valid_answer_and_reads_it_back(schema, value):
    offered = [each for each in constraints(form(schema=schema)) if schema_of(each.body)]
    assert not openai(offered[0].body)
    for each in offered:
        written = {"answer": value} if each.wraps else value
        jsonschema.validate(written, schema_of(each.body))
        assert json.loads(read(json.dumps(written), each.wraps, schema=schema).text) == value


def test_a_refused_constraint_is_loosened_once_for_the_whole_run(project, serve, caplog):
    server = serve(lambda prompt: '{"said": "a1"}', llama_cpp)
    project.job(schema=obj(said={"type": "string", "pattern": r"^a\d{0,5000}$", "maxLength": 5})).run(None)
    assert server.refused == 1 and project.column("said") == ["a1"] * 3
    assert [schema_of(body)["properties"]["said"] for body in server.bodies] == [
        {"type": "string", "maxLength": 5}
    ] * 3
    assert caplog.text.count("refuses the answer's exact form") == 1


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"[a-c]{2}-\d{3}", "ab-123", "ab_123"),
        (r"(?i)yes|no(pe)?", "NoPe", "yesno"),
        (r"\w+\.\s[^\]^]*", "été. 😀", "a. ]"),
        (r"(?s).+€", "a\nb€", "€"),
    ],
)
def test_a_regex_is_sent_without_shorthands(regex, good, bad):
    pattern = schema_of(constraints(form(regex=regex))[0].body)["properties"]["answer"]["pattern"]
    assert re.search(pattern, good) and not re.search(pattern, bad)
    assert not re.search(r"\\[^xu]|\(\?", pattern) and len(pattern) < 200


def test_output_that_llama_cpp_cannot_read_is_sampled_again(project, serve):
    replies = iter([error(500, "Failed to parse input at pos 23: {"), '{"said": "red"}'])
    server = serve(lambda _: next(replies))
    assert project.rows(["red"]).run(None).ok == 1 and [b["temperature"] for b in server.bodies] == [0, 1]


def test_a_server_with_no_structured_output_is_still_checked(project, serve):
    replies = iter(["Sure!", '```json\n{"said": "red"}\n```'])
    server = serve(lambda _: next(replies), lambda body: "response_format" in body and error(400, "no"))
    summary = project.rows(["red"]).run(None)
    assert (project.column("said"), summary.retries) == (["red"], 1)
    *_, answer, reason = server.bodies[1]["messages"]
    assert answer["content"] == "Sure!" and "is not JSON" in reason["content"]


@pytest.mark.parametrize(
    "text",
    [
        '{"n": 7}',
        '{"n": 5, "other": 1}',
        '{"n": 100000000000000000000000000000}',
        '{"n": 5, "x": NaN}',
        '{"n": 5, "x": 1e999}',
        '{"n": 5, "s": "\\ud800"}',
        '{"n": 5, "day": "2026-02-30"}',
        '{"n": null}',
        "[" * 5000,
        "",
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_answer_is_to_be_tried_again(text):
    fields = obj(
        n={"type": "integer", "multipleOf": 5},
        x={"type": "number"},
        s={"type": "string"},
        day={"type": "string", "format": "date"},
    )
    schema = fields | {"required": ["n"]}
    assert read('<think>so</think>\n{"x": null, "n": 5.0}', schema=schema).text == '{"n": 5}'
    answer = read(text, schema=schema)
    assert (answer.status, answer.text, answer.retryable) == ("error", None, True)


def test_unlisted_members_of_an_open_object_have_no_column(project, serve):
    serve(lambda prompt: '{"extra": 1, "inner": {"extra": [], "a": 1}}')
    inner = {"type": "object", "properties": {"a": {"type": "integer"}}}
    project.job(schema={"type": "object", "properties": {"inner": inner}}).run(None)
    assert project.column("inner") == [{"a": 1}] * 3


@pytest.mark.parametrize("indent", [None, 2])
def test_an_answer_cut_anywhere_is_closed_with_what_it_had(indent):
    order, text = form(schema=ORDER), json.dumps(WRITTEN, indent=indent)
    for end in range(1, len(text)):
        answer = read_answer(order, text[:end], wrapped=False, cut_at=9)
        assert answer.status == "truncated", text[:end]
        jsonschema.validate(value := json.loads(answer.text), ORDER)
        if end > text.index('"tags"'):
            assert (value["item"], value["count"]) == (WRITTEN["item"], 10)
            assert not {"item", "count"} & set(answer.filled)


def test_no_damage_to_a_cut_answer_gives_an_invalid_one():
    order, generator = form(schema=ORDER), random.Random(0)
    for _ in range(500):
        text = list(json.dumps(WRITTEN))
        text[generator.randrange(len(text))] = generator.choice('"{}[],:\\ x1')
        answer = read_answer(order, "".join(text[: generator.randrange(2, 99)]), wrapped=False, cut_at=9)
        assert answer.retryable or jsonschema.validate(json.loads(answer.text), ORDER) is None


@pytest.mark.parametrize(
    ("given", "text", "cut_at", "expected"),
    [
        ({"choices": ["red", "green"]}, '{"answer": "green"}', None, ("ok", "green")),
        ({"choices": ["red", "green"]}, " green\n", None, ("ok", "green")),
        ({"choices": [1, 2]}, '{"answer": 2}', None, ("ok", "2")),
        ({"choices": ["red", "green"]}, "blue", None, ("error", None)),
        ({"choices": ["red", "green"]}, '{"answer": "gr', 4, ("truncated", "green")),
        ({"regex": r"\d{3}"}, '{"answer": "1234"}', None, ("error", None)),
        ({"regex": r"\d+"}, '{"answer": "12', 4, ("truncated", "12")),
        ({"grammar": 'start: "a"+ "b"'}, "aab", None, ("ok", "aab")),
        ({"grammar": 'start: "a"+ "b"'}, "aa", 2, ("truncated", "aab")),
        ({"grammar": 'start: "a"+ "b"'}, "ba", None, ("error", None)),
        ({}, " Any text ", None, ("ok", " Any text ")),
        ({}, "Any te", 2, ("truncated", "Any te")),
        ({}, "<think>Let me", 2, ("error", None)),
        ({"schema": obj(a={"type": "boolean"})}, "Here is the JSON", 4, ("error", None)),
        ({"schema": obj(a={"type": "boolean"})}, '{"a": true}\n\n\n', 9, ("ok", '{"a": true}')),
    ],
)
def test_each_form_is_checked_here(given, text, cut_at, expected):
    answer = read(text, constraints(form(**given))[0].wraps, cut_at, **given)
    assert (answer.status, answer.text) == expected


def test_a_grammar_goes_to_the_server_that_knows_it(project, serve):
    project.job(schema=None, grammar='start: "a"+')
    knows = serve(lambda prompt: "aa")
    project.run(None)
    refuses = serve(lambda prompt: "aaa", openai)
    project.run(None, fresh=True)
    assert knows.bodies[0]["structured_outputs"] == {"grammar": 'start: "a"+'}
    assert project.column("result") == ["aaa"] * 3 and "structured_outputs" not in refuses.bodies[0]


def test_a_model_that_takes_no_temperature_goes_without_unless_the_job_sets_one(project, serve, cli):
    refusal = error(400, "Unsupported value: 'temperature' does not support that with this model.")
    serve(dialect=lambda body: openai(body) or ("temperature" in body and refusal))
    assert project.run(None).ok == 3
    assert "'temperature'" in cli("run", project.job(temperature=0.5).file, exit_code=2).output


def test_a_refusal_is_the_rows_error(project, serve):
    serve(lambda prompt: completion(None, refusal="I cannot help.") if "red" in prompt else '{"said": ""}')
    assert project.run(None).errors == 1
    assert project.column("_error")[0] == "the model refused: I cannot help"


def token(text, probability, **others):
    def entry(text, probability):
        return {"token": text, "logprob": math.log(probability), "bytes": list(text.encode())}

    return entry(text, probability) | {"top_logprobs": [entry(*each) for each in others.items()]}


def test_confidence_counts_only_values_and_shares_a_labels_odds_among_labels(project, serve):
    written = [
        *(token('{"kind": "', 0.01), token("pub", 0.3, pub=0.3, ca=0.1, hotel=0.5), token('", "name', 0.2)),
        *(token('":', 0.1), token(' "', 1), token("Ré", 0.5), token("d", 0.5), token('"}', 1)),
    ]
    text = "".join(each["token"] for each in written)
    serve(lambda prompt: completion(text, logprobs={"content": written}))
    project.job(schema=obj(kind={"enum": ["pub", "cafe"]}, name={"type": "string"}), confidence=True).run(
        None
    )
    assert project.column("_confidence")[0] == pytest.approx({"kind": 0.75, "name": 0.25})


def test_confidence_is_null_where_the_server_gives_no_probabilities(project, serve, caplog):
    serve(dialect=lambda body: "logprobs" in body and error(400, "This model has no logprobs."))
    assert project.job(confidence=True).run(None).ok == 3
    assert project.column("_confidence")[0] == {"said": None} and "`_confidence` is NULL" in caplog.text
