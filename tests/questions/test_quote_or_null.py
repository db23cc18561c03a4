"""Where a quote may be null, the model's probabilities decide whether it had anything to quote."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from batchgen.engine.core import Engine
from batchgen.engine.pages import PagePool
from batchgen.engine.scheduler import Limits
from batchgen.engine.speculation import Guess, Speculator
from benchmarks.models import SMOL, pinned
from tests.support.jobs import obj
from tests.support.scripted import ScriptedModel

QUOTE = {"type": "string", "x-quote": "text"}
MAYBE = {"type": ["string", "null"], "x-quote": "text"}


def believing(answers, draft=None):
    """An engine starter whose model writes each of the answers with the given probability."""

    def start(model, precision, settings, demand):
        vocabulary = model.vocabulary

        def script(context):
            written = vocabulary.decode(context).rpartition(b"assistant\n")[2]
            weights = np.full(model.config.vocab_size, 1e-12)
            for text, weight in answers.items():
                if (rest := text.encode().removeprefix(written)) != text.encode() or not written:
                    weights[vocabulary.encode(rest)[:1] or model.end_tokens] += weight
            return np.log(weights)

        def guesses(origin, ahead):
            rest = draft.encode().removeprefix(vocabulary.decode(ahead.output))
            return [Guess(token, "scripted") for token in vocabulary.encode(rest)[:1]]

        drafter = SimpleNamespace(prepare=len, guesses=guesses, remember=len)
        speculator = Speculator(drafter, 10**6) if draft else None
        return Engine(ScriptedModel(script), PagePool(demand.pages(settings)), Limits(512, 8), speculator)

    return start


def fields(first):
    return json.dumps({"a": first, "b": True})


@pytest.mark.parametrize("draft", [None, fields("5")])
@pytest.mark.parametrize(
    ("null", "quoted", "invented", "expected"),
    [
        (0.2, 0.01, 0.79, None),
        (0.002, 0.01, 0.988, "5"),  # it is surer that there is a value
        (0.3, 0.1, 0.6, "5"),  # it only prefers another wording
        (0.6, 0.4, 0, None),
    ],
)
def test_the_value_and_its_confidence(project, null, quoted, invented, expected, draft):
    answers = {fields(None): null, fields("5"): quoted, fields("nine"): invented, fields(""): 1e-6}
    project.job(schema=obj(a=MAYBE, b={"type": "boolean"}), confidence=True).rows(["5 of us", "for 5"])
    summary = project.run(None, start_engine=believing(answers, draft))
    assert project.column("b") == [True] * 2 and bool(summary.drafted_tokens) == bool(draft)
    assert project.column("a") == [expected] * 2 and project.column("_status") == ["ok"] * 2
    among_valid = (quoted if expected else null) / (null + quoted)
    assert [each["a"] for each in project.column("_confidence")] == pytest.approx([among_valid] * 2, rel=1e-3)


@pytest.mark.parametrize(
    ("schema", "layout", "expected"),
    [
        (MAYBE, "%s", {"result": None}),
        (obj(a=MAYBE), '{"a": %s}', {"a": None}),
        (
            obj(a={"type": "array", "items": MAYBE, "minItems": 1, "maxItems": 1}),
            '{"a": [%s]}',
            {"a": [None]},
        ),
        (obj(a=QUOTE), '{"a": %s}', {"a": "5"}),
    ],
)
def test_null_takes_the_place_of_an_invented_value_wherever_it_is_allowed(project, schema, layout, expected):
    values = {"null": 0.2, '"5"': 0.001, '"nine"': 0.798, '""': 0.001}
    model = believing({layout % value: weight for value, weight in values.items()})
    assert project.job(schema=schema).rows(["5 of us"]).run(None, start_engine=model).ok == 1
    assert project.table().select(list(expected)).to_pylist() == [expected]


def test_the_model_reads_on_from_an_empty_string(project):
    model = believing({'{"a": null': 0.2, '{"a": "nine"': 0.8, '{"a": "", "b": "us"}': 1e-4})
    project.job(schema=obj(a=MAYBE, b=QUOTE)).rows(["5 of us"]).run(None, start_engine=model)
    [row] = project.table().select(["a", "b", "_spans"]).to_pylist()
    assert row == {"a": None, "b": "us", "_spans": [{"path": "/b", "column": "text", "start": 5, "end": 7}]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "values", "expected"),
    [
        (MAYBE, {'"$100"': 0.6, "null": 0.4}, None),  # the opening token has the sign
        ({"anyOf": [MAYBE, {"type": "boolean"}]}, {'"nine"': 0.55, "true": 0.449, "null": 0.001}, '"900"'),
        ({"type": "array", "items": MAYBE}, {'["nine"]': 0.55, "[]": 0.45}, ["900"]),
    ],
)
def test_only_the_odds_of_null_count_for_null_among_a_real_vocabulary_s_openings(
    project, shape, values, expected
):
    values = values | {'"900"': 1e-4, '["900"]': 1e-4}
    model = believing({f'{{"a": {value}}}': weight for value, weight in values.items()})
    project.job(model=pinned(SMOL), schema=obj(a=shape)).rows(["a deposit of $900"])
    assert project.run(None, start_engine=model).ok == 1 and project.column("a") == [expected]


def test_a_list_without_repeats_is_given_no_second_null(project):
    items = {"type": "array", "items": MAYBE, "uniqueItems": True, "minItems": 2}
    values = {"null": 0.2, '"nine"': 0.79, '"5"': 0.01}
    model = believing({f'{{"a": [null, {value}]}}': weight for value, weight in values.items()})
    assert project.job(schema=obj(a=items)).rows(["5 of us"]).run(None, start_engine=model).ok == 1
    assert project.column("a") == [[None, "5"]]
