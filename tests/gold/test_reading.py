"""A cell, as any source gives it, becomes the JSON value that an answer would hold."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from batchgen.gold.columns import BLANK, gold_columns
from batchgen.gold.fields import answer_fields
from batchgen.gold.floats import read_cells
from batchgen.gold.scalars import answer_json
from batchgen.job.spec import Job
from batchgen.questions.binding import load_formats
from tests.support.jobs import obj

TEXT, INTEGER, NUMBER = ({"type": kind} for kind in ("string", "integer", "number"))
DATE, TIME, MOMENT = ({"type": "string", "format": form} for form in ("date", "time", "date-time"))
SHOPS = {"enum": ["coffee shop", "pub"]}
PERSON = obj(name=TEXT, born_on=DATE, shop={"enum": ["pub", None]})
MONEY = {"type": "number", "x-arrow": "decimal(38,20)"}


def job_of(**keys):
    return Job(model="m", prompt="{{ text }}", **keys)


def column_of(job):
    [column] = gold_columns(answer_fields(job), ["gold_x"]).values()
    return column


@pytest.mark.parametrize(
    ("schema", "value", "cells"),
    [
        ({"type": "boolean"}, True, ["Yes", " TRUE", 1, 1.0, "1.0", Decimal("1.00"), b"y"]),
        (INTEGER, -3, ["-3.0", -3.0, "\u22123", Decimal("-3.00"), "-0.3e1"]),
        (NUMBER, 0.1, ["0.10", Decimal("0.1"), ".1", "０．１"]),
        (SHOPS, "coffee shop", ["Coffee Shop ", "COFFEE\u00a0shop"]),
        ({"enum": ["US", "us"]}, "us", ["us"]),
        ({"enum": ["n/a", 2]}, 2, ["2.0", 2.0]),
        ({"enum": ["null", None]}, "null", ["null"]),
        (TEXT, "1932", [1932, 1932.0, " 1932"]),
        (TEXT, "12.50", [Decimal("12.50")]),
        (TEXT, "null", ["null"]),
        (TEXT, "", ["", " "]),
        ({"type": ["string", "null"]}, "None", ["None"]),
        ({"type": ["string", "null"]}, None, ["null", "NULL "]),
        ({"type": ["integer", "null"]}, None, ["null", "None"]),
        (
            DATE,
            "2026-02-01",
            [date(2026, 2, 1), datetime(2026, 2, 1), "2026/2/1", "1 Feb 2026", "February 1st, 2026"],
        ),
        (TIME, "09:30:00Z", ["9:30", "9:30 a.m.", time(9, 30), "10:30+01:00", timedelta(hours=9.5)]),
        (TIME, "21:00:00Z", ["9pm", "9:00 PM", datetime(1899, 12, 31, 21)]),
        (TIME, "00:15:00Z", ["12:15 am"]),
        (
            MOMENT,
            "2026-02-01T09:30:00Z",
            ["2026-02-01 9:30", "2026-02-01 09:30:00 UTC", "2026-02-01T10:30+01"],
        ),
        (MONEY, Decimal("1.00000000000000000001"), ["1.00000000000000000001"]),
        (MONEY | TEXT, "12.50", ["12.50", Decimal("12.50")]),
        (
            {"type": "array", "items": SHOPS},
            ["coffee shop", "pub"],
            ["Coffee shop; Pub", "['coffee shop' 'PUB']"],
        ),
        (
            {"type": "array", "items": MONEY},
            [Decimal("0.12345678901234567891")],
            ["[0.12345678901234567891]"],
        ),
        (
            {"type": "array", "items": PERSON},
            [{"name": "Al", "born_on": "2026-02-01", "shop": None}],
            [
                [{"Name": "Al", "Born On": date(2026, 2, 1), "SHOP": None, "checked by": "me"}],
                '{"bornOn": "2026-2-1", "name": "Al"}',
            ],
        ),
        (obj(a=INTEGER, b=INTEGER) | {"required": ["a"]}, {"a": 1}, [{"a": 1.0, "b": None}, "{'a': 1}"]),
        ({"type": "object"}, {"a": 1, "b": [2]}, ['{"b": [2.0], "a": 1}', {"b": [2], "a": 1}]),
        ({"type": ["string", "integer"]}, "heron", ["heron", '"heron"']),
    ],
)
def test_a_cell_becomes_a_valid_answer(schema, value, cells):
    job = job_of(schema=obj(x=schema))
    read = [column_of(job).read(cell) for cell in cells]
    assert list(map(answer_json, read)) == [answer_json(value)] * len(cells)
    assert load_formats(job)[None].problem(answer_json({"x": read[0]})) is None


@pytest.mark.parametrize("cell", [None, "", "  ", float("nan")])
def test_a_blank_cell_is_not_an_explicit_null(cell):
    assert column_of(job_of(schema=obj(x={"type": ["integer", "null"]}))).read(cell) is BLANK


@pytest.mark.parametrize(
    ("schema", "cell", "reason"),
    [
        ({"type": "boolean"}, "maybe", "'maybe' is not true or false"),
        (INTEGER, "3.5", "'3.5' is not a whole number"),
        (INTEGER, "null", "is not a number"),
        (INTEGER, "1e999999999", "is not a number"),
        (NUMBER, "1,200", "no separators"),
        (NUMBER, True, "is not a number"),
        (NUMBER, "1e399", "too large"),
        (SHOPS, "cafe", "'cafe' is not one of coffee shop, pub"),
        ({"enum": ["US", "us"]}, "Us", "is not one of"),
        (DATE, "01/02/2026", "year first"),
        (DATE, "2026-02-30", "is not a date"),
        (TIME, "9", "is not a time"),
        (TIME, "9.30", "is not a time"),
        (TIME, "13:00 pm", "is not a time"),
        (TIME, "2026-02-01", "is not a time"),
        (PERSON, "Al", "is not a record"),
        (PERSON, {"nmae": "Al"}, "has the key `nmae`"),
        (PERSON, {"name": "Al", "born_on": "soon"}, "in `born_on`, 'soon' is not a date"),
    ],
)
def test_a_cell_that_cannot_be_read_says_why(schema, cell, reason):
    with pytest.raises(ValueError, match=reason):
        column_of(job_of(schema=obj(x=schema))).read(cell)


def test_choices_keep_their_own_types():
    column = column_of(job_of(choices=[1, "n/a", None]))
    assert [column.read(cell) for cell in ("1.0", "N/A", "null", None)] == [1, "n/a", None, BLANK]


def test_a_float32_is_read_as_it_was_written():
    assert read_cells(pa.array([[4.1]], pa.list_(pa.float32()))) == [[4.1]]


QUESTIONS = {
    "mood": {"prompt": "Mood?", "choices": ["good", "bad"]},
    "facts": {"prompt": "Facts?", "schema": obj(n=INTEGER, shop=SHOPS)},
}


@pytest.mark.parametrize(
    ("prefix", "row"),
    [
        ("gold_", {"gold_mood": "Good", "Gold Facts N": "3", "gold_shop": "pub"}),
        ("gold_", {"gold_mood": {"result": "good"}, "gold_facts": {"N": 3, "shop": "pub"}}),
        ("gold_", {"gold_mood.result": "good", "gold_facts": "{'n': 2, 'shop': 'pub'}", "gold_facts_n": 3}),
        (
            "",
            {"mood": '{"result": "good", "_status": "ok"}', "facts": {"n": 3, "shop": "pub", "_error": None}},
        ),
        ("", {"llm_mood": {"result": "good"}, "llm_facts": {"n": 3, "shop": "pub"}}),
    ],
)
def test_each_question_finds_its_gold(prefix, row):
    fields = answer_fields(job_of(questions=QUESTIONS, prefix="llm_"))
    columns = gold_columns(fields, ["text", *row], prefix).values()
    assert [each.read(row[each.name]) for each in columns] == ["good", 3, "pub"]


def test_a_field_may_have_no_column_and_a_questions_record_must_be_one():
    mood, n, _ = gold_columns(answer_fields(job_of(questions=QUESTIONS)), ["mood", "gold_facts"]).values()
    assert mood is None and n.read({"shop": "pub"}) is BLANK
    with pytest.raises(ValueError, match="'3' is not a record"):
        n.read("3")
