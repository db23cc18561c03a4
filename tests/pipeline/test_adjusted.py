"""Answers that were adjusted to fit the schema, from the job to the output and the exit code."""

import json

import pytest

import batchgen
from batchgen.grammar.answer import ADJUSTED
from benchmarks.models import SMOL, pinned
from tests.support.jobs import obj
from tests.support.scripted import last_user_turn


def repeat(prompt):
    return last_user_turn(prompt)


def test_an_adjusted_row_is_counted_but_is_no_failure(project):
    project.job(schema=obj(heat={"type": "integer"}, wet={"type": "boolean"}), max_error_rate=0)
    summary = project.rows(['{"heat": 97.7, "wet": true}', '{"heat": 97, "wet": true}']).run(repeat)
    assert (summary.ok, summary.truncated, summary.error_rate, summary.exit_code) == (1, 1, 0, 0)
    assert (project.column("heat"), project.column("_filled")) == ([98, 97], [["heat"], None])
    assert project.column("_error") == [f"{ADJUSTED}: for `heat` (integer) the model wrote 97.7", None]


def test_a_row_that_is_also_closed_at_the_budget_is_a_failure(project):
    project.job(schema=obj(n={"type": "integer"}, s={"type": "string"}), max_tokens=30)
    assert project.rows([json.dumps({"n": 2.5, "s": "ab" * 99})]).run(repeat).exit_code == 3


def test_a_row_whose_input_was_cut_too_gives_both_reasons(project):
    project.job(schema={"type": "integer"}, on_overflow="truncate").rows(["z" * 5000])
    assert project.run(lambda prompt: "2.5").exit_code == 0
    adjusted, cut = project.column("_error")[0].split("; ", 1)
    assert adjusted.startswith(ADJUSTED) and "cut" in cut


@pytest.mark.parametrize("as_messages", [False, True])
def test_the_rows_own_text_tells_a_path_from_escapes(project, as_messages):
    path = r"C:\temp\new\report.txt"
    if as_messages:
        project.job(prompt=None, messages="chat").rows(chat=[[{"role": "user", "content": path}]])
    else:
        project.rows([path])
    project.run(lambda prompt: f'{{"said": "{path}"}}')
    assert (project.column("said"), project.column("_status")) == ([path], ["ok"])


@pytest.mark.slow
@pytest.mark.xdist_group("real model")
def test_a_real_model():
    def answers(schema, examples, texts):
        shown = [{"input": {"text": text}, "output": {"value": value}} for text, value in examples.items()]
        keys = {"system": "Copy the value as JSON.", "prompt": "{{ text }}", "examples": shown}
        table = batchgen.generate({"text": texts}, model=pinned(SMOL), schema=obj(value=schema), **keys)
        return list(zip(table["value"].to_pylist(), table["_status"].to_pylist(), strict=True))

    plain = {text: text for text in ("a red door", "the old mill", "two cups")}
    texts = ['a 6" nail and a hammer', r"C:\temp\new\report.txt", "the harbour office, next to the crane"]
    assert answers({"type": "string", "maxLength": 22}, plain, texts) == [
        (texts[0], "ok"),
        (texts[1], "ok"),
        (texts[2][:22], "truncated"),
    ]
    schema, numbers = {"type": "integer", "minimum": 0, "maximum": 100}, {"12": 12, "7": 7, "64": 64}
    found = answers(schema, numbers, ["97.7", "150", "-5", "100"])
    assert found == [(98, "truncated"), (100, "truncated"), (0, "truncated"), (100, "ok")]
