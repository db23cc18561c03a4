"""A row is `ok` only if its Python type accepts it, and its columns hold what the type would give."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import partial
from typing import Annotated, NotRequired, TypedDict

import pyarrow as pa
import pytest
from pydantic import AfterValidator, BaseModel, Field, NaiveDatetime, field_serializer, field_validator

import batchgen
from batchgen import api
from tests.support.scripted import Replier, last_user_turn


@pytest.fixture
def generate(tiny_model, monkeypatch):
    """The model writes each of `answers`, and after a rejection `then`."""

    def call(kind, *answers, then=None, **keys):
        def reply(prompt):
            first = prompt.partition("user\nrow ")[2].partition("<")[0]
            return then if then and "rejected" in last_user_turn(prompt) else first

        monkeypatch.setattr(api, "Options", partial(Options, start_engine=Replier(reply)))
        keys |= {"model": tiny_model, "system": "", "prompt": "{{ text }}", "schema": kind, "max_tokens": 200}
        return batchgen.generate({"text": [f"row {answer}" for answer in answers]}, keep=[], **keys)

    Options = api.Options
    return call


class Price(BaseModel):
    loose: Decimal
    exact: Annotated[Decimal, Field(max_digits=6, decimal_places=2)] | None
    parts: list[Decimal] = []


def test_a_decimal_is_its_digits_however_it_was_written(generate):
    table = generate(
        Price, '{"loose": "19.99", "exact": "19.9", "parts": ["1.50", 2]}', '{"loose": 19.99, "exact": 5}'
    )
    assert table["loose"].to_pylist() == ["19.99", "19.99"]
    assert table["exact"].type == pa.decimal128(6, 2)
    assert table["exact"].to_pylist() == [Decimal("19.90"), Decimal(5)]
    assert table["parts"].to_pylist() == [["1.50", "2"], []]


@pytest.mark.parametrize("answer", ['{"loose": "cheap", "exact": 1}', '{"loose": 1, "exact": 1.234}'])
def test_what_only_the_type_refuses_is_an_error(generate, answer):
    [row] = generate(Price, answer).to_pylist()
    assert (row["_status"], row["loose"]) == ("error", None) and "rejected" in row["_error"]


class Venue(BaseModel):
    name: str = Field(alias="Name", serialization_alias="title")
    seats: int = 4

    @field_validator("name")
    @classmethod
    def _tidy(cls, name):
        if name == "none":
            raise ValueError("a venue has a name")
        return name.title()

    @field_serializer("seats")
    def _in_words(self, seats):
        return f"{seats} seats"


def test_validators_reject_and_change_and_defaults_are_filled_in(generate):
    table = generate(Venue, '{"Name": "the oak"}', '{"Name": "none"}', then='{"Name": "moss", "seats": 2}')
    assert table.select(["Name", "seats", "_status"]).to_pylist() == [
        {"Name": "The Oak", "seats": 4, "_status": "ok"},
        {"Name": "Moss", "seats": 2, "_status": "ok"},
    ]
    assert "Name: a venue has a name" in generate(Venue, '{"Name": "none"}')["_error"][0].as_py()


def test_a_validator_that_is_added_later_redoes_the_answers_that_it_rejects(generate, tmp_path):
    def even(number):
        assert number % 2 == 0, "odd"
        return number

    assert generate(int, "1", "2", state=tmp_path)["result"].to_pylist() == [1, 2]
    table = generate(Annotated[int, AfterValidator(even)], "1", "2", then="8", state=tmp_path)
    assert table["result"].to_pylist() == [8, 2]


def test_a_value_that_its_validator_takes_out_of_its_type_stays_as_written(generate):
    kind = Annotated[int, AfterValidator(lambda number: "many" if number > 5 else number + 1)]
    assert generate(kind, "1", "7")["result"].to_pylist() == [2, 7]


@dataclass
class Visit:
    when: datetime
    at: time


@pytest.mark.parametrize(
    "output", [Visit(datetime(2026, 1, 2, 9), time(9)), {"when": "2026-01-02 09:00", "at": "09:00"}]
)
def test_an_example_may_have_no_time_zone(generate, output):
    answer = '{"when": "2026-03-04T05:06:07Z", "at": "10:00:00Z"}'
    table = generate(Visit, answer, examples=[{"input": {"text": "x"}, "output": output}])
    assert table["when"].to_pylist() == [datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)]


def test_a_naive_datetime_is_written_without_a_zone(generate):
    example = {"input": {"text": "x"}, "output": datetime(2026, 1, 2)}
    [row] = generate(NaiveDatetime, '"2026-03-04T05:06:07"', examples=[example]).to_pylist()
    assert (row["result"], row["_status"]) == (datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC), "ok")


class Line(TypedDict):
    item: str
    count: NotRequired[Annotated[int, Field(ge=1)]]


class Order(TypedDict):
    lines: list[Line]
    gift: Line | None


def test_typings_own_typed_dict_is_accepted_at_any_depth(generate):
    order = {"lines": [{"item": "tea", "count": 2}, {"item": "jam"}], "gift": None}
    [row] = generate(Order, json.dumps(order)).to_pylist()
    assert (
        row["lines"] == [{"item": "tea", "count": 2}, {"item": "jam", "count": None}]
        and row["_status"] == "ok"
    )
