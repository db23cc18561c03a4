"""Arrow types come from the schema alone."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from batchgen.errors import JobError
from tests.grammar.driver import ask, can_write, follows, load, obj, row, wants

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
DATE = STRING | {"format": "date"}
INT8, CENTS = INTEGER | {"x-arrow": "int8"}, NUMBER | {"x-arrow": "decimal(6,2)"}


@pytest.mark.parametrize(
    ("schema", "arrow_type", "text", "value"),
    [
        ({"enum": ["a", None]}, pa.string(), "null", None),
        ({"enum": [1, 2]}, pa.int64(), "2", 2),
        ({"enum": [1, 2.5]}, pa.float64(), "1", 1.0),
        ({"type": "boolean"}, pa.bool_(), "true", True),
        (INTEGER, pa.int64(), "9223372036854775807", 2**63 - 1),
        (NUMBER, pa.float64(), "99999999999999999999", 1e20),
        ({"anyOf": [DATE, {"type": "null"}]}, pa.date32(), '"2024-02-29"', date(2024, 2, 29)),
        (STRING | {"format": "time"}, pa.time64("us"), '"01:30:00+02:00"', time(23, 30)),
        (
            STRING | {"format": "date-time"},
            pa.timestamp("us", "UTC"),
            '"2024-01-01T00:00:00.25-01:00"',
            datetime(2024, 1, 1, 1, 0, 0, 250_000, UTC),
        ),
        (
            {"items": {"properties": {"on": DATE, "n": INTEGER}}},
            pa.list_(pa.struct([("on", pa.date32()), ("n", pa.int64())])),
            '[{"on": "2020-01-02"}]',
            [{"on": date(2020, 1, 2), "n": None}],
        ),
        ({"type": ["string", "integer"]}, pa.string(), '"1"', '"1"'),
        ({"type": "object"}, pa.string(), '{"k": [1]}', '{"k": [1]}'),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, pa.string(), '{"a": null}', '{"a": null}'),
        (
            NUMBER | {"x-arrow": "decimal(20,2)"},
            pa.decimal128(20, 2),
            "123456789012345678.91",
            Decimal("123456789012345678.91"),
        ),
        (STRING | {"x-arrow": "decimal(4,2)"}, pa.decimal128(4, 2), '"-1.5"', Decimal("-1.50")),
        (INTEGER | {"x-arrow": "uint8"}, pa.uint8(), "255", 255),
        (NUMBER | {"x-arrow": "float32"}, pa.float32(), "0.5", 0.5),
        (STRING | {"x-arrow": "date32"}, pa.date32(), '"2020-01-02"', date(2020, 1, 2)),
        ({"anyOf": [INT8 | {"maximum": 0}, INT8 | {"minimum": 9}, {"type": "null"}]}, pa.int8(), "9", 9),
        ({"anyOf": [INT8, INTEGER | {"x-arrow": "int16"}]}, pa.int16(), "300", 300),
        ({"oneOf": [INT8 | {"minimum": 0}, {"const": -1}]}, pa.int8(), "-1", -1),
        ({"anyOf": [CENTS, STRING | {"x-arrow": "decimal(6,2)"}]}, pa.decimal128(6, 2), '"2"', Decimal(2)),
        (obj(b=INTEGER) | {"x-arrow": "json"}, pa.string(), '{"b": 1}', '{"b": 1}'),
    ],
)
def test_types(schema, arrow_type, text, value):
    answers = load(schema=obj(a=schema))
    assert answers.fields == (pa.field("a", arrow_type),)
    assert can_write(f'{{"a": {text}}}', schema=obj(a=schema))
    assert row(answers, f'{{"a": {text}}}') == {"a": value}
    assert row(answers, None) == {"a": None}


def test_an_answer_that_is_no_object_is_one_column():
    assert row(load(schema={"items": INTEGER}), "[1, 2]") == {"result": [1, 2]}


@pytest.mark.parametrize(
    ("name", "text"), [("decimal(4,2)", "100"), ("decimal(4,2)", "0.001"), ("int8", "128")]
)
def test_the_grammar_keeps_to_a_named_type(name, text):
    assert not follows(load(schema=NUMBER | {"x-arrow": name}), text)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("float32", 1e300),
        ("float32", 1e-300),
        ("int8", 300),
        ("decimal(4,2)", 0.001),
        ("decimal(4,2)", "many"),
    ],
)
def test_a_listed_value_that_the_named_type_cannot_hold_is_refused(name, value):
    with pytest.raises(JobError, match=r"`x-arrow` at #/properties/a names .* which cannot hold"):
        load(schema=obj(a={"enum": [1, value], "x-arrow": name}))


@pytest.mark.parametrize("other", [STRING, INTEGER | {"minimum": 1000}, obj(b=INTEGER)])
def test_a_branchs_type_that_cannot_hold_the_others_gets_a_warning(other):
    answers = load(schema=obj(a={"anyOf": [INT8, other]}))
    assert answers.fields[0].type != pa.int8() and not follows(answers, '{"a": 128}')
    assert "`x-arrow` at #/properties/a limits the values, but does not set" in answers.warnings[0]


def test_the_variants_of_an_object_share_the_type_that_holds_them_all():
    variants = [obj(k={"const": "s"}, n=INT8), obj(k={"const": "l"}, n=INTEGER | {"x-arrow": "int32"})]
    answers = load(schema={"properties": {"k": STRING}, "oneOf": variants})
    assert row(answers, '{"k": "l", "n": 70000}') == {"k": "l", "n": 70_000} and not answers.warnings


def test_a_moment_outside_the_calendar_is_a_row_error():
    answer = ask(wants('"9999-12-31T23:00:00-05:00"'), schema=STRING | {"format": "date-time"})
    assert (answer.status, answer.retryable) == ("error", True) and "does not fit its column" in answer.error
