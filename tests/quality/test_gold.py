"""Gold as people have it: in other types and spellings, and in tables that changed after the run."""

from datetime import datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from batchgen.errors import JobError
from batchgen.job.file import load_job
from batchgen.quality.gold import GoldOptions
from batchgen.quality.scoring import evaluate
from batchgen.quality.spelling import Spelling
from tests.quality.support import says, write_output
from tests.support.jobs import Project, obj

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
PRICES = [4.1, 19.99, 1234567.89]


def scored(project, against=None, **options):
    return evaluate(
        load_job(project.file), GoldOptions(**options), against=against and load_job(against.file)
    )


def labels_file(project, text):
    path = project.folder / "labels.csv"
    path.write_text(text)
    return str(path)


@pytest.mark.parametrize("narrow", ["gold", "answer"])
@pytest.mark.parametrize("shape", ["flat", "list", "struct"])
def test_float32_equals_the_number_it_was_made_from(project, shape, narrow):
    number = NUMBER | ({"x-arrow": "float32"} if narrow == "answer" else {})
    schema, wrap, type_of = {
        "flat": (number, lambda v: v, lambda t: t),
        "list": ({"type": "array", "items": number}, lambda v: [v], pa.list_),
        "struct": (obj(x=number), lambda v: {"x": v}, lambda t: pa.struct({"x": t})),
    }[shape]

    def column(side, values):
        return pa.array(map(wrap, values), type_of(pa.float32() if side == narrow else pa.float64()))

    project.job(schema=obj(p=schema))
    write_output(project, p=column("answer", [*PRICES, 2.5]), gold_p=column("gold", [*PRICES, 2.50001]))
    result = scored(project)
    assert (result.correct, result.cells) == (3, 4)


@pytest.mark.parametrize("output", ["out/a.parquet", "out/a.csv"])
def test_empty_text_is_a_label_and_null_is_not(project, output):
    project.job(output=output).rows(["a", "b", "c", "d"], gold_said=["", "", "c", None])
    project.run(says({"a": {"said": ""}} | {text: {"said": text} for text in "bcd"}))
    result = scored(project)
    assert (result.correct, result.cells) == (2, 3)
    assert len(result.notes) == 1 and "empty text in 2 of 3 rows" in result.notes[0]


def test_blank_cells_of_a_csv_file_are_not_scored_and_lists_say_so(project):
    project.job(schema=obj(said=TEXT, tags={"type": "array", "items": TEXT}), key="id")
    write_output(project, id=[1, 2, 3, 4], said=["a"] * 4, tags=[["a"], [], [], []])
    result = scored(project, file=labels_file(project, "id,said,tags\n1,a,a\n2,,[]\n3,,\n4,,\n"))
    assert (result.correct, result.cells) == (3, 3)
    assert result.notes == ["2 rows have no `tags` and are not scored. Write [] for none."]


@pytest.mark.parametrize(
    ("labels", "gold", "accuracy"),
    [
        (["yes", "no"], [True, False], 1),
        (["yes", "no"], [1, 0], 1),
        (["1", "2"], ["1.0", "2.0"], 1),
        (["n/a", 2, 1], ["n/a", "2.0"], 1),
        (["yes", "no", "true"], ["y", "n"], 0.5),
        (["1.1", "2", "1.10"], ["1.100", "2.0"], 0.5),
        (["y", "x"], ["true", "x"], 0.5),
    ],
)
def test_gold_means_a_label_when_exactly_one_matches(project, labels, gold, accuracy):
    project.job(schema=obj(kind={"enum": labels})).rows(["a", "b"], gold_kind=gold)
    project.run(says({"a": {"kind": labels[0]}, "b": {"kind": labels[1]}}))
    result = scored(project)
    assert (result.accuracy, bool(result.notes)) == (accuracy, accuracy < 1)


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        (["Paris, France", "it's"], str),
        (["x", "y z"] * 20, lambda value: str(np.array(value))),
        ([1.0, -2.5], lambda value: str(np.array(value))),
        ([4.1], lambda value: str(list(np.array(value)))),
        ({"name": "x", "good": True, "size": None}, str),
        ([{"a": 1}, {"a": 2}], lambda value: str(np.array(value))),
        ({"tags": ["x", "y"]}, lambda value: str({"tags": np.array(value["tags"], dtype=object)})),
        (["New York", "2026-11-12"], lambda value: f"[{', '.join(value)}]"),
    ],
)
def test_lists_and_records_are_read_as_pandas_writes_them(value, printed):
    spell = Spelling.of_type(pa.scalar(value).type).text
    assert spell(printed(value)) == spell(value)


def test_loose_keeps_a_leading_decimal_point():
    spell = Spelling.of_type(pa.string(), loose=True).text
    assert [spell(text) for text in (".5", "(.5)", "5.", "...And")] == [".5", ".5", "5", "and"]


@pytest.fixture
def other(project):
    (folder := project.folder / "other").mkdir()
    return Project(folder, project.keys["model"])


def test_against_reads_booleans_as_yes_and_no_and_says_the_pairing(project, other):
    write_output(project.job(schema=None, choices=["yes", "no"]), result=["yes"] * 8, gold_result=["yes"] * 8)
    write_output(other.job(schema=obj(ok={"type": "boolean"})), ok=[True] * 8)
    result = scored(project, other)
    assert (result.against.other_accuracy, result.against.better) == (1, "unclear")
    assert result.notes == ["`result` is compared with the other job's `ok`."]


def test_against_does_not_pair_unrelated_fields(project, other):
    write_output(project.job(schema=obj(sentiment=TEXT)), sentiment=["a"], gold_sentiment=["a"])
    write_output(other.job(schema=obj(city=TEXT)), city=["Paris"])
    with pytest.raises(JobError, match="has none of the scored fields"):
        scored(project, other)


def test_a_reordered_input_is_not_matched_by_position(project):
    project.job(keep=["text"]).rows(["a", "b"], gold_said=["a", "b"]).run()
    with pytest.raises(JobError, match="`text` is in another order"):
        scored(project.rows(["b", "a"], gold_said=["b", "a"]))
    [note] = scored(project.rows(["a", "c"], gold_said=["a", "c"])).notes
    assert "`text` differs" in note and "in 1 row," in note


def test_a_reordered_input_gives_way_to_the_gold_that_was_kept(project):
    project.rows(["a", "b"], gold_said=["a", "b"]).run()
    result = scored(project.rows(["b", "a"], gold_said=["b", "a"]))
    assert result.accuracy == 1 and "Only the gold that the output kept" in result.notes[0]


def test_gold_rows_that_match_no_key_are_counted(project):
    write_output(project.job(key="id"), id=[1, 2, 3], said=["a", "b", "c"])
    [note] = scored(project, file=labels_file(project, "id,said\n1,a\n02,b\n9,c\n10,\n")).notes
    assert note.endswith("2 rows, such as the key '02'.")


@pytest.mark.parametrize("key", ["id", None])
def test_gold_corrected_or_added_in_the_input_is_used(project, key):
    project.job(schema=obj(a=TEXT, b=TEXT), key=key).rows(["x", "y"], gold_a=["typo", "a"])
    project.run(lambda prompt: '{"a": "a", "b": "b"}')
    result = scored(project.rows(["x", "y"], gold_a=["a", "a"], gold_b=["b", "other"]))
    assert {name: each.accuracy for name, each in result.fields.items()} == {"a": 1, "b": 0.5}
    assert len(result.notes) == 1 and result.notes[0].endswith("in 1 row. The input's is used.")


def test_a_row_that_changed_or_left_the_input_keeps_its_gold(project):
    project.job(key="id").rows(["a", "b", "c"], gold_said=["typo", "b", "c"]).run()
    result = scored(project.rows(["a", "new"], gold_said=["a", "new"]))
    assert (result.correct, result.cells) == (3, 3)


def test_a_gold_column_of_the_input_wins_over_a_bare_one_of_the_output(project):
    project.job(prefix="llm_", keep=["text", "said"])
    project.rows(["a", "b"], said=["old", "old"], gold_said=["a", "b"]).run()
    field = scored(project).fields["llm_said"]
    assert (field.gold_column, field.accuracy) == ("gold_said", 1)


@pytest.mark.parametrize(
    ("schema", "gold", "right", "wrong"),
    [
        (TEXT, Decimal("12.50"), "12.5", "12.51"),
        (TEXT, Decimal("3.00"), "3", "three"),
        (TEXT, True, "True", "no"),
        (TEXT, time(9, 30), "9:30", "9:31"),
        (TEXT, datetime(2026, 2, 1), "2026-02-01", "2026-02-02"),
        (TEXT | {"format": "time"}, "9:30", "09:30:00Z", "21:30:00Z"),
        (TEXT | {"format": "date"}, "1 Feb 2026", "2026-02-01", "2026-01-02"),
        (NUMBER | {"x-arrow": "decimal(38,20)"}, "1.50", 1.5, 1.51),
        ({"enum": ["coffee shop", "pub"]}, "Coffee Shop ", "coffee shop", "pub"),
        (obj(full_name=TEXT), {"Full Name": "Al"}, {"full_name": "Al"}, {"full_name": "Bo"}),
        (obj(price=TEXT), {"PRICE": Decimal("1.50")}, {"price": "1.5"}, {"price": "15"}),
        ({"type": "object"}, '{"b": 1.0, "a": 2}', {"a": 2, "b": 1}, {"a": 1, "b": 2}),
    ],
)
@pytest.mark.parametrize("output", ["out/a.parquet", "out/a.csv"])
def test_gold_of_another_type_or_spelling_equals_the_right_answer(
    project, output, schema, gold, right, wrong
):
    project.job(schema=obj(x=schema), output=output).rows(["a", "b"], gold_x=[gold] * 2)
    project.run(says({"a": {"x": right}, "b": {"x": wrong}}))
    result = scored(project)
    assert (result.correct, result.cells, result.notes) == (1, 2, [])


@pytest.mark.parametrize("output", ["out/a.parquet", "out/a.csv"])
@pytest.mark.parametrize("column", ["gold_facts", "truth"])
def test_a_questions_gold_may_be_one_record(project, output, column):
    questions = {"facts": {"prompt": "Facts?", "schema": obj(n=NUMBER, name=TEXT)}}
    gold = {column: [{"N": 1, "name": "Al"}, {"N": 2, "name": "Al"}]}
    project.job(schema=None, questions=questions, output=output).rows(["a", "b"], **gold)
    project.run(lambda prompt: '{"n": 1, "name": "Al"}')
    result = scored(project, columns={"facts": "truth"} if column == "truth" else {})
    assert {name: each.accuracy for name, each in result.fields.items()} == {"facts.n": 0.5, "facts.name": 1}


def test_the_text_null_is_null_in_gold_and_not_in_an_answer(project):
    project.job(schema=obj(x={"type": ["string", "null"]}))
    write_output(project, x=[None, "null", "a"], gold_x=["null", "null", "a"])
    result = scored(project)
    assert (result.correct, result.precision) == (2, 0.5)
    [note] = result.notes
    assert note.startswith("All the gold is NULL in 2 of 3 rows")
