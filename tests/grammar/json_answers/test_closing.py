"""Finishing an answer at its budget, and the budget itself."""

import json
import re

import pytest

from tests.grammar.driver import ask, compiled, drive, load, obj, prefers, small_vocabulary, wants

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
VENUE = {
    "type": "object",
    "properties": {
        "name": STRING | {"minLength": 3},
        "open": {"type": "boolean"},
        "note": STRING,
        "kind": {"enum": ["pub", "cafe", None]},
        "code": STRING | {"pattern": r"^[A-Z]{2}-\d{2}$"},
    },
    "required": ["name", "open", "kind", "code"],
}


@pytest.mark.parametrize(
    ("prefix", "rest", "filled"),
    [
        ('{"name": "O', 'aa", "open": true, "kind": null, "code": "AA-00"}', "name open note kind code"),
        ('{"name": "Oak", "open": false', ', "kind": null, "code": "AA-00"}', "note kind code"),
        ('{"name": "Oak", "open": true, "kind": "c', 'afe", "code": "AA-00"}', "kind code"),
        ('{"name": "Oak", "open": true, "kind": null, "code": "XY-', '00"}', "code"),
    ],
)
def test_finished_values_are_kept_and_the_others_are_named(prefix, rest, filled):
    closed = load(schema=VENUE).close(prefix)
    assert (closed.text, closed.filled) == (prefix + rest, tuple(filled.split()))


@pytest.mark.parametrize(
    ("schema", "prefix", "text"),
    [
        (STRING, '"a\\u00', '"a"'),
        (STRING, '"a\\', '"a"'),
        ({"type": "number"}, "1.5e", "1.5"),
        (obj(n=INTEGER | {"minimum": 100}), '{"n": 5', '{"n": 100}'),
        ({"items": INTEGER, "minItems": 3, "uniqueItems": True}, "[0, ", "[0, 1, -1]"),
        ({"items": STRING, "uniqueItems": True}, '["a", "b", "a', '["a", "b"]'),
        (
            {"anyOf": [obj(k={"const": 1}, a=STRING), obj(k={"const": 2}, b=INTEGER)]},
            '{"k": 2, "',
            '{"k": 2, "b": 0}',
        ),
        ({"additionalProperties": INTEGER}, '{"a": 1, "unfini', '{"a": 1}'),
    ],
)
def test_a_started_value_is_finished_or_dropped(schema, prefix, text):
    assert load(schema=schema).close(prefix).text == text


def test_every_budget_gives_a_valid_answer_that_fits_it():
    text = (
        '{"name": "三只山羊 😴", "open": true, "note": "a \\"teal\\" kettle", "kind": "pub", "code": "XY-12"}'
    )
    constraint = compiled(200, schema=VENUE)
    statuses = []
    for budget in range(constraint.min_tokens, len(drive(constraint, wants(text)).tokens) + 1):
        answer = drive(constraint, wants(text), budget).answer
        statuses.append(answer.status)
        value, wanted = json.loads(answer.text), json.loads(text)
        assert len(small_vocabulary().encode(answer.text.encode())) <= budget or answer.status == "ok"
        assert all(value[name] == wanted[name] for name in wanted if name not in answer.filled)
        assert "\ufffd" not in answer.text
    assert set(statuses[:-1]) == {"truncated"} and statuses[-1] == "ok"


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({}, "a{8}"),
        ({"regex": r"a+-\d"}, r"a+-0"),
        ({"grammar": 'start: "a" start ")" | "."'}, r"a+\.\)+"),
    ],
)
def test_text_is_closed_too(form, pattern):
    answer = ask(prefers("a"), 8, **form)
    assert (answer.status, answer.filled) == ("truncated", ("result",))
    assert re.fullmatch(pattern, answer.text)


def test_the_default_budget_holds_the_longest_answer_of_a_bounded_schema():
    schema = obj(name=STRING | {"maxLength": 40}, n=INTEGER, kind={"enum": ["pub", "a much longer label"]})
    text = json.dumps({"name": "ψ" * 40, "n": -(2**63), "kind": "a much longer label"}, ensure_ascii=False)
    answer = ask(wants(text), schema=schema)
    assert (answer.status, answer.text) == ("ok", text)
    assert compiled(schema=obj(ok={"type": "boolean"})).max_tokens < compiled(schema=schema).max_tokens < 250


def test_the_model_is_not_asked_about_what_is_forced():
    run = drive(
        compiled(schema=obj(size={"enum": ["small", "teal"]}, v={"const": 1})), wants('{"size": "teal"')
    )
    assert (run.answer.text, run.choices) == ('{"size": "teal", "v": 1}', 1)
    guide = compiled(schema={"const": "only"}).start()
    assert guide.done and guide.answer().text == '"only"'


def test_a_deep_union_whose_tag_comes_last_closes():
    """Judged afresh under each variant, this would take 3 to the 30th steps."""
    operands = {"type": "array", "items": {"$ref": "#"}}
    answers = load(schema={"anyOf": [obj(args=operands, op={"const": op}) for op in ("and", "or", "not")]})
    finished = '{"args": [' * 30 + '], "op": "not"}' * 30
    closed = answers.close('{"args": [' + finished + ", ").text
    assert finished in closed and json.loads(closed)["op"] == "or"
