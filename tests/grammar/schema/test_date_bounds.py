"""`formatMinimum` and its kin hold in the grammar and in the validator."""

import random
from datetime import UTC, date, datetime, timedelta, timezone

import pytest

from batchgen.errors import JobError
from tests.grammar.driver import follows, load


def bounded(name, **bounds):
    return {"type": "string", "format": name} | {f"format{key}": value for key, value in bounds.items()}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (bounded("date", Minimum="2020-02-28"), "2020-02-28 2020-02-29 9999-12-31", "2020-02-27 2019-12-31"),
        (bounded("date", Maximum=date(2020, 3, 1)), "2020-03-01 0001-01-01", "2020-03-02"),
        (
            bounded("date", ExclusiveMinimum="2020-01-01", ExclusiveMaximum="2020-01-03"),
            "2020-01-02",
            "2020-01-01 2020-01-03",
        ),
        (bounded("date", Minimum="2020-01-01", ExclusiveMinimum=True), "2020-01-02", "2020-01-01"),
        ({"type": "string", "formatMinimum": "2020-01-01"}, "2020-01-01", "2019-01-01"),
        (bounded("time", Minimum="09:00:00", Maximum="17:30:00"), "09:00:00+02:00", "08:59:59Z 17:30:01Z"),
        (bounded("time", Minimum="09:00:00Z"), "09:00:00Z 08:00:00-01:00", "10:00:00+02:00"),
        (bounded("date-time", Maximum="2020-12-31"), "2020-12-31T23:59:59.5Z", "2021-01-01T00:00:00Z"),
        (
            bounded("date-time", Minimum="2020-01-01T00:00:00Z"),
            "2020-01-01T00:00:00.000Z 2019-12-31T19:00:00-05:00",
            "2019-12-31T23:59:59Z 2020-01-01T05:00:00+05:30",
        ),
    ],
)
def test_bounds(schema, good, bad):
    answers = load(schema=schema)
    assert not answers.warnings and answers.problem(answers.shortest[0].text) is None
    for text in (*good.split(), *bad.split()):
        is_good = text in good.split()
        assert (follows(answers, f'"{text}"'), not answers.problem(f'"{text}"')) == (is_good, is_good), text


def test_the_grammar_compares_instants():
    low, high = datetime(2023, 12, 31, 22, 10, 5, tzinfo=UTC), datetime(2024, 3, 1, 1, 0, tzinfo=UTC)
    answers = load(schema=bounded("date-time", Minimum=low.isoformat(), ExclusiveMaximum=high.isoformat()))
    rng = random.Random(0)
    for _ in range(25):
        moment = rng.choice([low, high]) + timedelta(seconds=rng.choice([-90_000, -1, 0, 1, 90_000]))
        text = moment.astimezone(timezone(timedelta(minutes=30 * rng.randint(-24, 28)))).isoformat()
        assert follows(answers, f'"{text}"') == (low <= moment < high), text


def test_bounds_are_described_and_apply_to_listed_values():
    assert "on or after 2020-01-01" in load(schema=bounded("date", Minimum="2020-01-01")).describe()
    answers = load(schema={"enum": ["2019-01-01", "2021-01-01"], "formatMinimum": "2020-01-01"})
    assert answers.shortest[0].text == '"2021-01-01"' and not follows(answers, '"2019-01-01"')


def test_bounds_that_cannot_hold_are_named():
    with pytest.raises(JobError, match="no value can satisfy .*`formatMinimum`"):
        load(schema=bounded("date", Minimum="2021-01-01", Maximum="2020-01-01"))
    [warning] = load(schema=bounded("date", Minimum="yesterday")).warnings
    assert "`formatMinimum` at # is not a date or time" in warning
