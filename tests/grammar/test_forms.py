"""Every way to say what an answer is, and how each is shown to the model."""

import dataclasses
import enum
import json
import re
import subprocess
import sys
from datetime import date
from typing import Literal

import numpy as np
import pyarrow as pa
import pydantic
import pytest

from batchgen.errors import JobError
from batchgen.grammar import load_format
from tests.grammar.driver import ask, can_write, compiled, drive, load, obj, row, wants

STRING = {"type": "string"}
SUMS = 'start: NUMBER (" + " NUMBER)*\nNUMBER: /[0-9]+/\n'


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Venue(pydantic.BaseModel):
    """A place to eat."""

    name: str = pydantic.Field(max_length=9, description="As the\ntext spells it")
    mood: Mood
    opened: date | None = None
    tags: set[Literal["cheap", "quiet"]]


@dataclasses.dataclass
class Point:
    x: int
    y: float


@pytest.mark.parametrize(
    ("form", "good", "bad", "values"),
    [
        ({}, 'Any "text"\n😴', None, {"result": 'Any "text"\n😴'}),
        ({"choices": ["good", "so, so"]}, "so, so", "bad", {"result": "so, so"}),
        ({"choices": [1, 2, 10]}, "10", "3", {"result": 10}),
        ({"choices": np.arange(3)}, "2", "3", {"result": 2}),
        ({"choices": [np.float32(0.1), np.uint8(2)]}, "0.1", "0.2", {"result": 0.1}),
        ({"choices": list(np.array([0.5, 1.5]))}, "1.5", "1", {"result": 1.5}),
        ({"choices": list(np.array([True, False]))}, "true", "True", {"result": True}),
        ({"schema": {"enum": list(np.arange(3))}}, "2", "3", {"result": 2}),
        ({"choices": [True, False]}, "false", "no", {"result": False}),
        ({"choices": ["<|im_end|>", "b"]}, "<|im_end|>", "<", {"result": "<|im_end|>"}),
        ({"regex": r"\w+/\d{2}"}, "é/12", "é/١٢", {"result": "é/12"}),
        ({"regex": r"(a|b)\1"}, "bb", "ab", {"result": "bb"}),
        ({"grammar": SUMS}, "1 + 20", "1 +", {"result": "1 + 20"}),
        ({"schema": '{"type": "integer"}'}, "7", "a", {"result": 7}),
        ({"schema": Mood}, "bad", "fine", {"result": "bad"}),
        ({"schema": Literal["a", "b"]}, "b", "c", {"result": "b"}),
        ({"schema": list[int]}, "[1]", "[1.5]", {"result": [1]}),
        ({"schema": Point}, '{"x": 1, "y": 2}', '{"x": 1}', {"x": 1, "y": 2.0}),
        (
            {"schema": Venue},
            '{"name": "Oak", "mood": "good", "tags": ["quiet"]}',
            '{"name": "Oak", "mood": "good", "tags": ["quiet", "quiet"]}',
            {"name": "Oak", "mood": "good", "opened": None, "tags": ["quiet"]},
        ),
    ],
)
def test_forms(form, good, bad, values):
    assert can_write(good, **form)
    assert bad is None or not can_write(bad, **form)
    assert row(load(**form), good) == values


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"schema": Venue},
        {"schema": Mood},
        {"regex": "a+"},
        {"grammar": SUMS},
        *({"choices": labels} for labels in ([1, 2.5, None], ["a", 1, None], [True, False], [2**70, 1])),
    ],
)
def test_a_formats_form_is_plain_json_that_gives_the_same_format(form):
    answers = load(**form)
    again = load(**json.loads(json.dumps(answers.form)))
    assert (again.fingerprint, again.fields) == (answers.fingerprint, answers.fields)


def test_outlines_types():
    from outlines import types

    for term, good, bad in [
        (types.Regex("[a-c]+") + types.digit, "ab1", "ab"),
        (types.either("yes", "no"), "no", "maybe"),
        (types.Choice(["up", "down"]), "up", "left"),
        (types.CFG(SUMS), "1 + 2", "+"),
        (types.JsonSchema(obj(a={"type": "integer"})), '{"a": 1}', "{}"),
    ]:
        assert can_write(good, schema=term) and not can_write(bad, schema=term)


def test_a_schema_needs_neither_torch_nor_outlines():
    program = (
        "import pathlib, sys, batchgen.grammar as g; g.load_format(schema={}, base=pathlib.Path());"
        "print(sorted({'torch', 'outlines', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("key", "name", "content", "labels"),
    [
        ("schema", "s.json", '{\n"enum": ["café", "no"]\n}', ("café", "no")),
        ("schema", "s.YAML", "enum:\n- café\n- no\n", ("café", "no")),
        ("grammar", "g.lark", 'start: A\nA: "café" | "no"\n', ()),
    ],
)
def test_files_however_they_were_saved(tmp_path, encoding, newline, key, name, content, labels):
    (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    answers = load_format(**{key: name}, base=tmp_path)
    assert answers.labels == labels and "café" in answers.render_example("café")


def test_each_job_gets_the_module_beside_it(tmp_path):
    for folder, kind, arrow_type in [("one", "int", pa.int64()), ("two", "str", pa.string())]:
        (base := tmp_path / folder).mkdir()
        (base / "models.py").write_text(f"import pydantic\nclass Row(pydantic.BaseModel):\n    a: {kind}\n")
        assert load_format(schema="models:Row", base=base).fields == (pa.field("a", arrow_type),)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"schema": "gone.json"}, "cannot read gone.json"),
        ({"schema": "Venue"}, "is not a JSON Schema, a .json or .yaml file, or `module:Name`"),
        ({"schema": '{\n"type": }'}, "line 2: not valid JSON"),
        ({"schema": '{"type": "string", "type": "null"}'}, "gives `type` two different values"),
        ({"schema": "no_such_module:Row"}, "cannot import `no_such_module`"),
        ({"schema": "json:Row"}, "has no `Row`"),
        ({"schema": object()}, "has no JSON Schema"),
        ({"choices": []}, "give a list"),
        ({"choices": ["a", ""]}, "item 2"),
        ({"choices": [1, "1"]}, "both written 1"),
        ({"regex": "(a"}, "is not a regular expression"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'start: "a"\n-> alias'}, "cannot be compiled"),
        ({"grammar": "start: start"}, "Check that each rule can end"),
        ({"grammar": 'start: A\nA: "a" A'}, "the terminal A contains itself"),
    ],
)
def test_a_wrong_form_is_refused(form, message):
    with pytest.raises(JobError, match=re.escape(message)):
        load(**form)


def test_the_description_gives_fields_descriptions_and_labels():
    assert load(schema=Venue).describe().splitlines() == [
        "A place to eat.",
        "Answer with a JSON object that has these fields:",
        "- name (string of up to 9 characters): As the text spells it",
        '- mood (one of "good", "bad")',
        "- opened (date as YYYY-MM-DD or null; optional)",
        '- tags (list of up to 2 items, without repeats, each one of "cheap", "quiet")',
    ]
    assert load(schema=Venue).labels == ("good", "bad", "cheap", "quiet")
    assert (
        load(choices=["carpet", "vehicle"]).describe() == "Answer with exactly one of these: carpet, vehicle"
    )
    assert load().describe() == ""


def test_the_description_explains_each_label():
    labels = [{"const": "bug", "description": "Something is broken"}, {"const": "idea", "title": "A wish"}]
    assert load(schema=obj(kind={"oneOf": labels})).describe().splitlines()[1:] == [
        '- kind (one of "bug", "idea")',
        '  "bug": Something is broken',
        '  "idea": A wish',
    ]


def test_the_description_includes_what_items_say():
    schema = obj(tags={"type": "array", "items": STRING | {"description": "One word"}})
    assert load(schema=schema).describe().endswith("- tags (list, each string): One word")


def test_an_example_is_written_as_the_grammar_writes_it():
    value = {"tags": [], "opened": date(2020, 1, 2), "mood": Mood.BAD, "name": "Café"}
    text = load(schema=Venue).render_example(value)
    assert text == '{"name": "Café", "mood": "bad", "opened": "2020-01-02", "tags": []}'
    assert ask(wants(text), schema=Venue).text == text


@pytest.mark.parametrize(
    ("form", "value", "message"),
    [
        ({"schema": obj(a=STRING)}, {"a": 1}, "#/properties/a/type"),
        ({"schema": obj(a=STRING)}, {"a": "", "b": ""}, "/b, which the schema does not list"),
        ({"choices": ["a"]}, "b", "not one of the choices"),
        ({"regex": "a+"}, "b", "does not match"),
        ({"grammar": SUMS}, "b", "does not follow"),
    ],
)
def test_a_wrong_example_is_refused(form, value, message):
    with pytest.raises(JobError, match=message):
        load(**form).render_example(value)


def test_the_fingerprint_follows_what_decides_an_answer():
    schemas = [
        obj(a=STRING, b=STRING),
        obj(b=STRING, a=STRING),
        obj(a=STRING, b=STRING) | {"not": {"const": 1}},
    ]
    prints = [load(schema=schema).fingerprint for schema in schemas]
    assert len(set(prints)) == 3 and load(schema=json.dumps(schemas[0])).fingerprint == prints[0]


def test_a_control_token_in_a_label_is_spelled_out():
    run = drive(compiled(schema=obj(a={"const": "x<|im_start|>y"}, b=STRING)), wants(""))
    assert json.loads(run.answer.text)["a"] == "x<|im_start|>y" and 1 not in run.tokens
