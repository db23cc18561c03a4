"""Faults that users reported against other tools, each with a model scripted to cause it."""

import json
import math
from datetime import date

import pyarrow as pa
import pytest
from tokenizers import Tokenizer

from batchgen.errors import JobError
from batchgen.grammar import Thinking, Vocabulary
from batchgen.grammar.answer import ADJUSTED
from tests.grammar.driver import (
    END,
    ask,
    can_write,
    compiled,
    drive,
    load,
    obj,
    prefers,
    row,
    small_tokenizer,
    small_vocabulary,
    wants,
)

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = {"type": "array", "items": {"enum": ["saw", "awl", "file"]}}


def test_whitespace_cannot_fill_the_budget():
    answer = ask(prefers("\n", " ", '"'), 32, schema=obj(colour={"type": "string", "maxLength": 3}))
    assert (answer.status, answer.text) == ("truncated", r'{"colour": "\n\n\n"}') and answer.error.startswith(
        ADJUSTED
    )
    answer = ask(prefers("\n", " ", '"'), 32, schema=obj(colour=STRING))
    assert answer.text == json.dumps(json.loads(answer.text))


def test_an_answer_is_closed_at_the_budget():
    story = '{"story": "' + "Once upon a time there was a lighthouse. " * 9
    answer = ask(wants(story), 24, schema=obj(story=STRING, pages=INTEGER))
    value = json.loads(answer.text)
    assert (answer.status, answer.filled, value["pages"]) == ("truncated", ("story", "pages"), 0)
    assert value["story"].startswith("Once upon") and value["story"] in story
    assert "24 tokens" in answer.error


def test_too_small_a_budget_is_refused_with_the_number_needed():
    schema = obj(story=STRING, pages=INTEGER)
    needed = len(small_tokenizer().encode('{"story": "", "pages": 0}').ids)
    for budget in (1, needed - 1):
        with pytest.raises(JobError, match=f"Raise `max_tokens` to at least {needed}"):
            compiled(budget, schema=schema)
    assert ask(prefers("a"), needed, schema=schema).text == '{"story": "", "pages": 0}'


@pytest.mark.parametrize(("bounds", "grains"), [({}, 2**63 - 1), ({"minimum": 0, "maximum": 500}, 500)])
def test_an_integer_ends(bounds, grains):
    answer = ask(prefers("9", " "), schema=obj(grains=INTEGER | bounds))
    assert (answer.status, json.loads(answer.text)) == (
        "truncated",
        {"grains": grains},
    ) and answer.error.startswith(ADJUSTED)


def test_a_fraction_ends():
    schema = obj(share={"type": "number", "minimum": 0, "maximum": 1})
    answer = ask(wants('{"share": 0.' + "3" * 99), schema=schema)
    assert (answer.status, answer.text) == (
        "truncated",
        '{"share": 0.333333333333333}',
    ) and answer.error.startswith(ADJUSTED)


def test_a_number_is_finite():
    answer = ask(wants('{"share": 1e999}'), schema=obj(share={"type": "number"}))
    assert answer.status == "truncated" and math.isfinite(json.loads(answer.text)["share"])


def test_forced_spans_use_the_tokenizers_split_and_change_no_text(monkeypatch):
    schema = obj(unrecognised_reasons=STRING, ok={"type": "boolean"})
    text = '{"unrecognised_reasons": "dented", "ok": true}'
    opening = compiled(schema=schema).start().forced()
    assert len(opening) > 2 and opening == small_tokenizer().encode(text).ids[: len(opening)]
    jumping = drive(compiled(schema=schema), wants(text))
    monkeypatch.setattr(small_vocabulary(), "forced", lambda matcher: [])
    stepping = drive(compiled(schema=schema), wants(text))
    assert jumping.answer == stepping.answer and jumping.answer.text == text
    assert jumping.choices < stepping.choices


@pytest.mark.parametrize(
    ("form", "texts"),
    [
        ({"schema": {"enum": [1, 12, 120]}}, ["1", "12", "120"]),
        ({"choices": ["small", "smaller", "smallest"]}, ["small", "smaller", "smallest"]),
        (
            {"schema": obj(size={"enum": ["small", "smaller", "smallest"]})},
            ['{"size": "small"}', '{"size": "smaller"}', '{"size": "smallest"}'],
        ),
    ],
)
def test_one_choice_may_be_the_start_of_another(form, texts):
    constraint = compiled(**form)
    answers = [drive(constraint, wants(text)).answer for text in texts * 2]
    assert [(answer.status, answer.text) for answer in answers] == [("ok", text) for text in texts * 2]


def thinking(budget, opening=b"", end=b"</think>"):
    encode = small_vocabulary().encode
    return Thinking(budget, tuple(encode(opening)), tuple(encode(end)), tuple(encode(b"\n\n")))


def think(model, plan):
    answers = load(schema=obj(legs=INTEGER))
    return drive(answers.compile(small_vocabulary(), max_tokens=12, thinking=plan), model)


@pytest.mark.parametrize("opening", [b"", b"<think>\n"])
def test_the_grammar_starts_after_the_reasoning(opening):
    answer = think(
        wants(opening.decode() + '3 times 4</think>\n\n{"legs": 12}'), thinking(40, opening)
    ).answer
    assert (answer.status, answer.text, answer.thinking) == ("ok", '{"legs": 12}', "3 times 4")


def test_reasoning_is_ended_at_its_own_budget():
    run = think(wants('xxxxx</think>\n\n{"legs": 12}', prefers("x")), thinking(5))
    assert (run.answer.status, run.answer.text, run.answer.thinking) == ("ok", '{"legs": 12}', "xxxxx")


def test_an_end_that_the_budget_interrupts_is_not_written_twice():
    run = think(wants('xxx</think>\n\n{"legs": 12}'), thinking(6))
    assert run.answer.thinking == "xxx"
    assert small_vocabulary().decode(run.tokens) == b'xxx</think>\n\n{"legs": 12}'


def test_reasoning_may_end_with_a_control_token_but_not_with_the_end_token():
    def model(vocabulary, written, allowed):
        assert (written or not allowed[END]) and not allowed[0]
        return 1 if allowed[1] else prefers("}", "7", " ")(vocabulary, written, allowed)

    answer = think(model, Thinking(9, (), (1,), ())).answer
    assert (answer.text, answer.thinking) == ('{"legs": 7}', "")


def test_without_reasoning_the_grammar_applies_from_the_first_token():
    answer = think(wants("<think>three goats"), None).answer
    assert (answer.text, answer.thinking) == ('{"legs": 0}', None)


@pytest.mark.parametrize("width", [384, 299])
@pytest.mark.parametrize("form", [{"schema": obj(wet={"type": "boolean"})}, {}])
@pytest.mark.parametrize("plan", [None, Thinking(3, (), (1,), ())])
def test_only_tokens_known_to_both_model_and_tokenizer_are_used(width, form, plan):
    tokenizer: Tokenizer = small_tokenizer(300)
    assert tokenizer.get_vocab_size() == 300
    vocabulary = Vocabulary(tokenizer.to_str(), end_tokens=[END], width=width)
    constraint = load(**form).compile(vocabulary, max_tokens=20, thinking=plan)
    run = drive(constraint, lambda _, __, allowed: int(allowed.nonzero()[0][-1]))
    assert run.answer.text and max(run.tokens) < min(width, 300)


def test_column_types_do_not_depend_on_the_rows():
    answers = load(schema=obj(tags={"type": "array", "items": STRING}, weight={"type": ["number", "null"]}))
    texts = ['{"tags": [], "weight": null}', '{"tags": ["clay"], "weight": 2}', None]
    for chunk in [[], *([text] for text in texts)]:
        assert [column.type for column in answers.to_columns(chunk)] == [pa.list_(pa.string()), pa.float64()]
    assert [column.to_pylist() for column in answers.to_columns(texts)] == [
        [[], ["clay"], None],
        [None, 2.0, None],
    ]


def test_an_endless_list_is_closed():
    answer = ask(prefers('",', ",", "saw", ' "', '"'), 40, schema=obj(tools=TOOLS))
    assert (answer.status, answer.filled) == ("truncated", ("tools",))
    assert json.loads(answer.text)["tools"][:3] == ["saw"] * 3


def test_a_list_without_repeats_ends_when_its_labels_run_out():
    answer = ask(prefers('",', ",", "saw", ' "', '"'), 40, schema=obj(tools=TOOLS | {"uniqueItems": True}))
    assert answer.status == "ok" and sorted(json.loads(answer.text)["tools"]) == ["awl", "file", "saw"]


@pytest.mark.parametrize("day", ["2025-06-31", "2023-02-29", "1900-02-29", "0000-01-01", "2024-13-01"])
def test_a_date_exists(day):
    schema = obj(due={"type": "string", "format": "date"})
    answer = ask(wants(f'{{"due": "{day}"}}'), schema=schema)
    assert answer.status == "truncated" and day not in answer.text
    assert isinstance(row(load(schema=schema), answer.text)["due"], date)


def test_half_a_surrogate_pair_cannot_be_written():
    schema = obj(face=STRING)
    answer = ask(wants(r'{"face": "\ud800"}'), schema=schema)
    assert answer.status == "truncated" and "\\ud8" not in answer.text
    assert load(schema=schema).to_columns([answer.text])[0].is_valid()[0]
    assert can_write('{"face": "😴"}', schema=schema) and can_write(r'{"face": "\u00e9"}', schema=schema)
