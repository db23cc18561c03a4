"""`x-quote` in the guide: what a model can write, what it cannot, and where each quote is."""

import json
import random
import re
from types import SimpleNamespace

import pytest

from batchgen.errors import JobError
from batchgen.grammar.json_answers.quotes.words import is_edge, whole_words, words
from tests.grammar.driver import compiled, drive, hostile, load, means, obj, spellings, wants

QUOTE = {"type": "string", "x-quote": "text"}
MAYBE = {"type": ["string", "null"], "x-quote": "text"}
QUOTES = {"type": "array", "items": QUOTE}
CELLS = [
    'The keeper said "hello", twice.\nThen C:\\temp\\new went\t\tdark.',
    "三只山羊在吃草。Три козы ели траву 😴👍🏽",
    "ذَهَبَ الولدُ إلى المدرسة, καὶ ὁ λόγος; e\u0301te\u0301",
    '"", "a": ["b"]} \x7f\x00\x1f \\u0041 <|im_end|>',
    "one",
]


def quoting(model, cell, schema, max_tokens=300):
    constraint = compiled(max_tokens, schema=schema)
    with_cell = SimpleNamespace(
        **vars(constraint), start=lambda budget, row: constraint.start(budget, cell, {"text": cell})
    )
    return drive(with_cell, model).answer


def written(value, cell, schema, **options):
    return quoting(
        wants(json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")), cell, schema, **options
    )


def places(schema, value, cell):
    return [(s.path, s.start, s.end) for s in load(schema=schema).spans(json.dumps(value), {"text": cell})]


def strings(value):
    if isinstance(value, dict | list):
        return [
            each for part in (value.values() if isinstance(value, dict) else value) for each in strings(part)
        ]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize("cell", CELLS)
def test_any_run_of_words_can_be_written(cell):
    found, rng = list(words(cell)), random.Random(0)
    pairs = [(0, len(found) - 1), *(sorted(rng.choices(range(len(found)), k=2)) for _ in range(6))]
    value = {"all": [cell[found[first][0] : found[last][1]] for first, last in pairs]}
    answer = written(value, cell, obj(all=QUOTES), max_tokens=900)
    assert (answer.status, json.loads(answer.text)) == ("ok", value)


@pytest.mark.parametrize(
    "schema",
    [
        QUOTE,
        obj(a=MAYBE, b=QUOTE | {"maxLength": 9, "minLength": 3}, n={"type": "integer"}),
        obj(items={"type": "array", "items": obj(who=QUOTE, at=MAYBE), "minItems": 1, "maxItems": 3}),
        {"type": "array", "items": QUOTES | {"uniqueItems": True}},
        {"type": "array", "prefixItems": [{"type": "boolean"}, {"x-quote": "text"}], "minItems": 2},
    ],
)
def test_whatever_the_model_wants_and_however_few_its_tokens_each_string_is_whole_words_of_the_cell(schema):
    answers, statuses = load(schema=schema), set()
    for seed in range(25):
        rng, cell = random.Random(seed), CELLS[seed % len(CELLS)]
        budget = compiled(schema=schema).min_tokens + rng.choice([2, 6, 12, 200])
        answer = quoting(hostile(rng), cell, schema, budget)
        statuses.add(answer.status)
        assert answers.problem(answer.text) is None
        spans = answers.spans(answer.text, {"text": cell})
        assert [cell[span.start : span.end] for span in spans] == strings(json.loads(answer.text))
        starts, ends = zip(*words(cell), strict=True)
        assert all(span.start in starts and span.end in ends for span in spans), answer
    assert statuses == {"ok", "truncated"}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("it's 7pm, café_2", ["it", "'", "s", "7pm", ",", "café_2"]),
        (
            "1,900.5, 7.a,8 1..2 ٣٫٥.",
            ["1,900.5", ",", "7", ".", "a", ",", "8", "1", ".", ".", "2", "٣٫٥", "."],
        ),
        ("山羊AB12です", ["山", "羊", "AB12", "で", "す"]),
        ("नमस्ते e\u0301t ไก่", ["नमस्ते", "e\u0301t", "ไ", "ก่"]),
        ("👩\u200d💻👍🏽a", ["👩\u200d💻", "👍🏽", "a"]),
    ],
)
def test_words(cell, expected):
    assert [cell[start:end] for start, end in words(cell)] == expected
    inside = {at for start, end in words(cell) for at in range(start + 1, end)}
    assert {at for at in range(len(cell) + 1) if not is_edge(cell, at)} == inside


def test_a_cut_cell_keeps_whole_words():
    assert [whole_words("red lighthouse", n) for n in (2, 3, 8, 14)] == [
        "re",
        "red",
        "red ",
        "red lighthouse",
    ]


def test_a_word_is_finished_and_the_length_is_kept():
    cell = "a red lighthouse keeper"
    assert written("light", cell, QUOTE).text == '"lighthouse"'
    assert written(cell, cell, QUOTE | {"maxLength": 12}).text == '"a red"'


def test_a_number_is_quoted_whole_and_not_found_inside_another():
    cell = "from 1,900 down to 900"
    assert written("1", cell, QUOTE).text == '"1,900"'
    assert [span.start for span in load(schema=QUOTE).spans('"900"', {"text": cell})] == [19]


def test_a_space_stands_for_a_line_break():
    cell, wanted = "the keeper\r\n   said no", iter([b"the", b" keeper", b" said", b'"'])

    def model(vocabulary, so_far, allowed):
        nonlocal rest
        rest = rest or (next(wanted) if so_far else b'"')
        token = next(
            t for n in range(len(rest), 0, -1) if (t := spellings(vocabulary).get(rest[:n])) and allowed[t]
        )
        rest = rest[len(vocabulary.piece(token)) :]
        return token

    rest = b""
    unforced = cell + " tha the keepa the keeper\n saia"  # so that every letter is the model's choice
    assert json.loads(quoting(model, unforced, QUOTE).text) == "the keeper\r\n   said"


def test_a_quote_closed_at_the_budget_ends_with_a_word():
    cell = "xylophones quiver jauntily, vexing zebras"
    found = {written({"a": cell}, cell, obj(a=QUOTE), max_tokens=n) for n in range(18, 40)}
    assert {(each.status, each.filled) for each in found} == {("truncated", ("a",))}
    assert {json.loads(each.text)["a"] for each in found} >= {"xylophones", "xylophones quiver"}
    assert all(re.match(re.escape(json.loads(each.text)["a"]) + "[ ,]", cell) for each in found)


def test_a_list_that_is_full_ends_the_quote_where_the_model_did():
    answer = quoting(means('["saw", "awl"]'), "saw and awl", QUOTES | {"maxItems": 1})
    assert answer.text == '["saw"]'


def test_a_cell_with_nothing_that_fits():
    assert written({"a": "x", "b": ["x"]}, " ", obj(a=MAYBE, b=QUOTES)).text == '{"a": null, "b": []}'
    answer = written("light", "lighthouse", QUOTE | {"maxLength": 5})
    assert answer.status == "error" and "no words to quote" in answer.error


def test_other_strings_are_free():
    value = {"note": "anything", "a": "Oak", "more": "at all"}
    schema = obj(note={"type": "string"}, a=QUOTE, more={"type": "string"})
    assert json.loads(written(value, "The Old Oak", schema).text) == value
    assert places(schema, value, "The Old Oak, anything") == [("/a", 8, 11)]


def test_a_variant_decides_whether_a_string_is_a_quote():
    schema = {"anyOf": [obj(kind={"const": "q"}, v=QUOTE), obj(kind={"const": "free"}, v={"type": "string"})]}
    assert json.loads(written({"kind": "free", "v": "Ol"}, "The Old Oak", schema).text)["v"] == "Ol"
    assert json.loads(written({"kind": "q", "v": "Ol"}, "The Old Oak", schema).text)["v"] == "Old"
    assert places(schema, {"kind": "free", "v": "Old"}, "The Old Oak") == []


def test_items_take_successive_places():
    cell = "Mayor May, June, May"
    found = places(QUOTES, ["June", "May", "May", "May"], cell)
    assert [start for _, start, _ in found] == [11, 17, 6, 17]
    assert places(obj(**{"a/b": QUOTE, "c": QUOTE}), {"a/b": "May", "c": "May"}, cell) == [
        ("/a~1b", 6, 9),
        ("/c", 6, 9),
    ]
    records = {"type": "array", "items": obj(m=QUOTE)}
    assert places(records, [{"m": "May"}, {"m": "May"}], cell) == [("/0/m", 6, 9), ("/1/m", 17, 20)]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (QUOTE | {"x-quote": True}, "name of the column"),
        (QUOTE | {"format": "date"}, "excludes `pattern`"),
        (QUOTE | {"enum": ["a"]}, "no `enum`"),
        ({"type": "array", "items": {"type": "string"}, "x-quote": "text"}, "put it in `items`"),
        ({"anyOf": [QUOTE, {"const": "none"}]}, "Use null"),
        ({"type": "object", "propertyNames": QUOTE}, "for values"),
    ],
)
def test_what_cannot_be_a_quote_is_refused(schema, message):
    with pytest.raises(JobError, match=message):
        load(schema=obj(a=schema))


def test_pydantic_s_optional_string():
    schema = obj(a={"anyOf": [{"type": "string"}, {"type": "null"}], "x-quote": "text"})
    assert places(schema, {"a": "Oak"}, "The Old Oak") == [("/a", 8, 11)]
