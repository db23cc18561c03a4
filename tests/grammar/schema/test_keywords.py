"""Each keyword is enforced by the grammar, checked afterwards, or refused with its path."""

import json
import re
import threading
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from batchgen.errors import JobError
from tests.grammar.driver import ask, can_write, follows, load, obj, prefers, wants
from tests.grammar.random_schemas import DRAFTS

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}


def formatted(name):
    return {"type": "string", "format": name}


# A schema, values that the grammar can write, and values that it cannot.
ENFORCED = {
    "type list": ({"type": ["string", "null"]}, ["", None], [1, True]),
    "type list from YAML": ({"type": ["string", None]}, ["", None], [1]),
    "nullable": (STRING | {"nullable": True}, ["a", None], [1]),
    "nullable enum": ({"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "nullable ref": ({"$ref": "#/$defs/n", "nullable": True, "$defs": {"n": INTEGER}}, [1, None], ["a"]),
    "enum": ({"enum": ["a", 1, None, [1], {"k": "v"}]}, ["a", 1, None, [1], {"k": "v"}], ["b", [], {}]),
    "enum with rules": ({"enum": ["a", "abc", 1], "type": "string", "minLength": 2}, ["abc"], ["a", 1]),
    "const": ({"const": 'a "b"\n'}, ['a "b"\n'], ["a"]),
    "int64": (INTEGER, [2**63 - 1, -(2**63)], [2**63, -(2**63) - 1, 1.5]),
    "bounds past 2**53": (INTEGER | {"maximum": 10**18 - 1}, [10**18 - 1], [10**18]),
    "exclusive": (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1.5}, [0.001, 1.499], [0, 1.5]),
    "exclusive, draft 4": (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, [1], [0]),
    "a float's own bounds": (NUMBER | {"minimum": 5e-324, "maximum": 1.7976931348623157e308}, [0.5], [0]),
    "multipleOf": (INTEGER | {"multipleOf": 7}, [0, -14, 700007], [8]),
    "multipleOf cents": (NUMBER | {"multipleOf": 0.01}, [19.99, 3], [0.001]),
    "multipleOf 0.05": (NUMBER | {"multipleOf": 0.05}, [0.15, 1000.05, 7], [0.12]),
    "multipleOf in a range": (NUMBER | {"multipleOf": 0.07, "minimum": 0, "maximum": 7}, [0.21, 7], [0.2]),
    "integer format": (INTEGER | {"format": "int32"}, [2**31 - 1], [2**31]),
    "length": (STRING | {"minLength": 2, "maxLength": 3}, ["ab", "😴\n\\"], ["😴", "abcd"]),
    "pattern searches": (STRING | {"pattern": "b+c"}, ["abbcd"], ["ac"]),
    "anchored pattern": (STRING | {"pattern": r'^\d{2}"$'}, ['12"'], ["12", 'x12"', '١٢"']),
    "lookahead": (STRING | {"pattern": r"^(?=.*\d)(?!x).+$"}, ["a1"], ["ab", "x1"]),
    "category": (STRING | {"pattern": r"^\p{Lu}+$"}, ["ÉЖ"], ["é"]),
    "time": (formatted("time"), ["23:59:59.5+02:00"], ["23:59:60Z", "24:00:00Z"]),
    "date-time": (formatted("date-time"), ["2024-02-29T12:00:00Z"], ["2023-02-29T12:00:00Z", "2024-02-29"]),
    "duration": (formatted("duration"), ["P1DT2H"], ["P", "1D"]),
    "email": (formatted("email"), ["a.b@example.org"], ["a@", "a..b@example.org", "a" * 65 + "@example.org"]),
    "hostname": (formatted("hostname"), ["a-b.example"], ["-a", "a" * 64]),
    "ipv4": (formatted("ipv4"), ["127.0.0.1"], ["256.0.0.1", "01.0.0.1"]),
    "ipv6": (formatted("ipv6"), ["::1", "2001:db8::8"], ["1::2::3"]),
    "uuid": (formatted("uuid"), ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
    "uri": (formatted("uri"), ["https://example.org/a?b#c", "urn:a:b"], ["example.org", "a: b"]),
    "item counts": ({"items": INTEGER, "minItems": 1, "maxItems": 2}, [[1], [1, 2]], [[], [1, 2, 3], ["a"]]),
    "prefixItems": ({"prefixItems": [INTEGER, STRING]}, [[1], [1, "a"]], [["a"], [1, "a", 2]]),
    "old tuple": ({"items": [INTEGER], "additionalItems": STRING}, [[1, "a", "b"]], [[1, 2]]),
    "contains": ({"items": INTEGER, "contains": {"const": 7}}, [[7], [7, 1]], [[], [1]]),
    "optional": (PAIR | {"required": ["b"]}, [{"b": 1}, {"a": 1, "b": 2}], [{"a": 1}, {"b": 1, "c": 2}]),
    "extra keys on request": (
        obj(m=obj(a=INTEGER) | {"additionalProperties": STRING}),
        [{"m": {"a": 1, "z": "x"}}],
        [{"m": {"a": 1, "z": 1}}],
    ),
    "patternProperties": ({"patternProperties": {"^x": INTEGER}}, [{"x1": 1}], [{"x1": "a"}, {"y": 1}]),
    "propertyNames": ({"propertyNames": {"maxLength": 1}}, [{"a": [1]}], [{"ab": 1}]),
    "property counts": (PAIR | {"minProperties": 1, "maxProperties": 1}, [{"b": 1}], [{}, {"a": 1, "b": 1}]),
    "dependentRequired": (PAIR | {"dependentRequired": {"a": ["b"]}}, [{}, {"a": 1, "b": 1}], [{"a": 1}]),
    "dependentSchemas": (PAIR | {"dependentSchemas": {"a": obj(b={"const": 2})}}, [{"b": 1}], [{"a": 1}]),
    "anyOf": ({"anyOf": [INTEGER, obj(a=STRING)]}, [1, {"a": ""}], ["a"]),
    "allOf": ({"allOf": [obj(a=INTEGER), obj(b=STRING)]}, [{"a": 1, "b": ""}], [{"a": 1}]),
    "oneOf of ranges": ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]}, [2, 6], [3, 5]),
    "oneOf of keys": (
        PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "not": (STRING | {"not": {"enum": ["", "n/a"]}}, ["n", "n/a!"], ["", "n/a"]),
    "if": (
        PAIR | {"required": ["a"], "if": obj(a={"const": 1}), "then": {"required": ["b"]}},
        [{"a": 2}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "recursion": (TREE, [{"kids": [{"kids": [{}]}]}], [{"kids": [1]}]),
    "anchor": ({"$ref": "#n", "$defs": {"x": INTEGER | {"$anchor": "n"}}}, [1], ["a"]),
    "own address": (
        obj(a={"$ref": "https://example.org/s#/$defs/n"})
        | {"$id": "https://example.org/s", "$defs": {"n": INTEGER}},
        [{"a": 1}],
        [{"a": ""}],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED.values(), ids=ENFORCED)
def test_the_grammar_enforces(schema, good, bad):
    answers = load(schema=schema)
    assert [
        value for value in good if not can_write(json.dumps(value, ensure_ascii=False), schema=schema)
    ] == []
    assert [value for value in bad if follows(answers, json.dumps(value, ensure_ascii=False))] == []


@pytest.mark.parametrize("draft", DRAFTS)
def test_every_draft_is_read(draft):
    schema = obj(a={"$ref": "#/definitions/n"}) | {"$schema": draft, "definitions": {"n": INTEGER}}
    assert can_write('{"a": 1}', schema=schema) and not can_write('{"a": "1"}', schema=schema)


def test_the_date_format_is_the_calendar():
    answers = load(schema=formatted("date"))
    real = {str(date(1999, 1, 1) + timedelta(days)) for days in range(731)}
    days = (
        f"{year}-{month:02}-{day:02}" for year in (1999, 2000) for month in (2, 4, 12) for day in range(33)
    )
    assert all(follows(answers, f'"{day}"') == (day in real) for day in days)


@pytest.mark.parametrize(
    ("schema", "bad", "good", "rule"),
    [
        ({"oneOf": [INTEGER | {"multipleOf": 3}, INTEGER | {"multipleOf": 5}]}, "15", "9", "#/oneOf"),
        ({"items": INTEGER, "not": {"const": [1]}}, "[1]", "[2]", "#/not"),
        (STRING | {"pattern": r"^(a|b)\1$"}, '"ab"', '"aa"', "#/pattern"),
        (formatted("regex"), '"("', '"a"', "#/format"),
        ({"items": STRING, "uniqueItems": True, "minItems": 2}, '["a", "a"]', '["a", "b"]', "#/minItems"),
    ],
)
def test_what_no_grammar_expresses_is_checked_afterwards(schema, bad, good, rule):
    answer = ask(wants(bad), schema=schema)
    assert (answer.status, answer.text, answer.retryable) == ("error", None, True)
    assert rule in answer.error
    assert can_write(good, schema=schema)


def test_unique_labels_may_be_the_start_of_one_another():
    schema = obj(tags={"items": {"enum": ["small", "smaller", "é"]}, "uniqueItems": True})
    assert can_write('{"tags": ["small", "é", "smaller"]}', schema=schema)
    answer = ask(wants('{"tags": ["small", "small'), schema=schema)
    assert answer.text == '{"tags": ["small", "smaller"]}'


def test_a_ranking_names_each_number_once():
    schema = {"items": INTEGER | {"minimum": 1, "maximum": 12}, "uniqueItems": True, "minItems": 12}
    answer = ask(prefers(",", "1", " "), schema=schema)
    assert answer.status == "ok" and sorted(json.loads(answer.text)) == list(range(1, 13))


def test_other_unique_lists_lose_their_repeats_and_keep_their_digits():
    names = {"anyOf": [{"type": "array", "items": STRING, "uniqueItems": True}, {"type": "null"}]}
    answer = ask(wants('{"a": ["x", "y", "x"], "n": 1.10}'), schema=obj(a=names, n=NUMBER))
    assert (answer.status, answer.text) == ("truncated", '{"a": ["x", "y"], "n": 1.10}')
    assert answer.filled == ("a",)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (obj(a={"type": "text"}), '`type` at #/properties/a/type is not valid: it is "text". Use string'),
        (
            obj(a=STRING | {"required": True}),
            "`required` at #/properties/a/required is not valid: it is true. List",
        ),
        (obj(a={"minimum": float("nan")}), "#/properties/a/minimum holds nan"),
        (obj(a=STRING | {"pattern": "("}), "`pattern` at #/properties/a/pattern"),
        (obj(a=INTEGER | {"minimum": 5, "maximum": 4}), "`minimum`, `maximum` at #/properties/a"),
        (obj(a=INTEGER | {"minimum": 2**63}), "`minimum` at #/properties/a"),
        (obj(a=NUMBER | {"multipleOf": 0.07}), "`multipleOf` at #/properties/a/multipleOf"),
        (obj(a=INTEGER | {"multipleOf": 10**12}), "`multipleOf` at #/properties/a/multipleOf"),
        (
            obj(a={"items": {"enum": [1]}, "minItems": 2, "uniqueItems": True}),
            "`uniqueItems` at #/properties/a",
        ),
        (obj(a={"$ref": "#/$defs/gone"}), "`$ref` at #/properties/a/$ref names #/$defs/gone"),
        (obj(a={"$ref": "#"}), "requires itself without end"),
        ({"$ref": "#"}, "`$ref` at #/$ref leads back to itself"),
        (obj(a=STRING | {"x-arrow": "int8"}), "`x-arrow` at #/properties/a"),
        (obj(a={"x-arrow": "money"}), "`x-arrow` at #/properties/a/x-arrow names the unknown type"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "`$schema` at #/$schema"),
        ([STRING], "expected a JSON Schema"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_path(schema, message):
    with pytest.raises(JobError, match=re.escape(message)):
        load(schema=schema)


def test_nothing_is_fetched():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/s.json"
        try:
            with pytest.raises(JobError, match=r"`\$ref` at #/properties/a/\$ref .* Nothing is fetched"):
                load(schema=obj(a={"$ref": address}))
            with pytest.raises(JobError, match="cannot be compiled"):
                load(grammar="start: %json " + json.dumps({"$ref": address}))
            assert can_write("1", schema=INTEGER | {"$schema": address})
        finally:
            server.shutdown()
    assert requests == []


def test_a_keyword_without_effect_gives_a_warning():
    schema = obj(a=STRING | {"maxLenght": 3, "title": "A", "x-note": 1}, b=formatted("colour"))
    assert load(schema=schema).warnings == (
        "schema: `maxLenght` at #/properties/a is not a JSON Schema keyword and has no effect. "
        "Is it `maxLength`?",
        "schema: `format` at #/properties/b names the unknown format 'colour', which is not enforced. "
        "Use `pattern`",
    )
    old = {"$schema": DRAFTS[2], "$ref": "#/definitions/s", "maxLength": 1, "definitions": {"s": STRING}}
    assert "`maxLength` at # has no effect beside `$ref`" in load(schema=old).warnings[0]


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"minimum": 0, "maximum": 1}, "1e-5 1E-05", "1e1 9e-1"),
        ({"minimum": 1}, "1.5e6 1.5e+06", "1.5e-1"),
        ({"exclusiveMinimum": -1000, "maximum": -1}, "-2.5e1", "-9.999999999999999e2 -1e3 -1e-1"),
        ({"x-arrow": "float32"}, "6.02e23 -6e-23", "6e38"),
    ],
)
def test_a_bounded_number_keeps_its_exponent(bounds, good, bad):
    schema = {"type": "number"} | bounds
    assert all(can_write(text, schema=schema) for text in good.split())
    assert not any(follows(load(schema=schema), text) for text in bad.split())


@pytest.mark.parametrize(
    ("item", "count"),
    [(obj(x={"type": "string"}), 30), (obj(a={"type": "boolean"}, b={"type": "boolean"}), 4)],
)
def test_many_unique_objects_can_be_required(item, count):
    answers = load(schema={"type": "array", "items": item, "uniqueItems": True, "minItems": count})
    assert answers.problem(answers.close("[").text) is None
