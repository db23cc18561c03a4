"""What the row's text says of quotes and backslashes does not spoil an answer that was right."""

import json
import random

import pytest

from batchgen.grammar.json_answers import leeway, string_detour
from tests.grammar.driver import END, compiled, drive, means, obj, wants

STRING, FLAG = {"type": "string"}, {"type": "boolean"}
ONE, TWO = obj(a=STRING), obj(a=STRING, z=FLAG)


def answer(schema, written, row):
    found = drive(compiled(600, schema=schema), means(written), row=row).answer
    assert found.status == "ok", found
    return json.loads(found.text)


@pytest.mark.parametrize(
    ("schema", "written", "row", "value"),
    [
        (ONE, '{"a": "Lyon"\n}', 'Review: "I loved Lyon"\nWhich town?', "Lyon"),
        (ONE, '{"a": "Lyon"}\n', '{"text": "I loved Lyon"}\nWhich town?', "Lyon"),
        (ONE, '{"a": "Lyon"}\n```', '```\n{"text": "I loved Lyon"}\n```', "Lyon"),
        (ONE, '{"a": "Lyon", "id": 3}', '{"text": "I loved Lyon", "id": 3}', "Lyon"),
        (ONE, '{"a": ""\n}', 'Review: "Fine"\nWhich town?', ""),
        (TWO, '{"a": "Lyon",\n  "z": true}', '{\n  "text": "I loved Lyon",\n  "id": 3\n}', "Lyon"),
        (ONE, '{"a": "say \\"hi\\""\n}', 'Review: "they say "hi""\nWhat?', 'say "hi"'),
    ],
)
def test_a_value_that_ends_where_a_quotation_of_the_row_does(schema, written, row, value):
    assert answer(schema, written, row)["a"] == value


def test_chatter_after_a_string_is_not_part_of_it():
    assert answer(STRING, '"c2F3=="\nThat is the code.', "") == "c2F3=="


@pytest.mark.parametrize("row", [r'{"text": "the \"Oak\" in 2020"}', '7,"the ""Oak"" in 2020"'])
def test_the_quote_that_ends_a_cell_is_no_inch_mark(row):
    assert answer(ONE, '{"a": "in 2020"}', row) == {"a": "in 2020"}


@pytest.mark.parametrize(
    ("value", "row"),
    [
        ('it\'s "late"', "it's 'late', he said of the 6\" nail"),
        ("it's late", 'Correct this: it"s late'),
        ("'Oak'", 'As a literal of SQL: {"name": "Oak"}'),
        ("'", 'Which mark is not in a "b"?'),
    ],
)
def test_the_models_own_quote_marks_stay(value, row):
    assert answer(STRING, json.dumps(value), row) == value


@pytest.mark.parametrize("shape", [STRING, STRING | {"maxLength": 9}, STRING | {"pattern": "^[^x]*$"}])
def test_a_string_that_plainly_ends_gets_what_a_detour_would_give(shape, monkeypatch):
    parts = ["saw", " the", " Oak", " 12", "é", '"', ' "', '"', "'", " '", "\\", "\n", ", ", "}"]
    constraint, skipped = compiled(200, schema=obj(a=shape, z=FLAG)), []

    def plainly_ends(*place):
        skipped.append(string_detour.plainly_ends(*place))
        return skipped[-1]

    for seed in range(300):
        rng, answers = random.Random(seed), set()
        row, start = rng.choices(parts, k=14), rng.randrange(12)
        value = "".join(row[start : start + rng.randint(0, 4)])
        spelled = rng.choice([value, value.replace('"', "'"), json.dumps(value)[1:-1]])
        for shortcut in (plainly_ends, lambda *_: False):
            monkeypatch.setattr(leeway, "plainly_ends", shortcut)
            answers.add(drive(constraint, means(f'{{"a": "{spelled}", "z": true}}'), row="".join(row)).answer)
        assert len(answers) == 1, seed
    assert 50 < sum(skipped) < len(skipped) - 50


def test_line_ends_in_a_long_text_without_spaces():
    value = "ab" + "\n" + "a" * 97 + "\nb"
    assert answer(STRING, json.dumps(value), 'Copy the "lines".') == value


@pytest.mark.parametrize("separator", [";", "|", "=", "\n"])
def test_a_model_is_led_on_to_any_separator_of_a_regex(separator):
    def model(words, written, allowed):
        would_end = written == b"Lyon" and allowed[END]
        return END if would_end else wants(f"Lyon{separator}7")(words, written, allowed)

    constraint = compiled(20, regex=f"[A-Z][a-z]+[{separator}][0-9]+")
    found = drive(constraint, model, row="Lyon has 7.").answer
    assert (found.status, found.text) == ("ok", f"Lyon{separator}7")
