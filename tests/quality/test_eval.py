import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from batchgen.quality.spelling import Spelling
from tests.quality.support import says, write_output
from tests.support.jobs import obj
from tests.support.scripted import last_user_turn

COLOURS = {"enum": ["red", "green", "blue"]}


@pytest.fixture
def colours(project):
    return project.job(schema=obj(colour=COLOURS), key="id")


@pytest.fixture
def scores(project, cli):
    return lambda *options: cli("eval", project.file, "--json", *options).json


def test_accuracy_f1_and_confusions(colours, scores, cli):
    gold = ["red"] * 5 + ["green"] * 3 + ["blue"] * 2
    given = ["red"] * 3 + ["green"] * 2 + ["green"] * 2 + ["red"] + ["blue", None]
    write_output(colours, id=range(10), gold_colour=gold, colour=given, _status=["ok"] * 9 + ["error"])
    result = scores()
    field = result["fields"]["colour"]
    assert (result["accuracy"], field["accuracy"], field["cells"], field["unanswered"]) == (0.6, 0.6, 10, 1)
    assert field["interval"] == pytest.approx([0.3127, 0.8318], abs=1e-4)
    assert field["macro_f1"] == pytest.approx((6 / 9 + 4 / 7 + 2 / 3) / 3)
    assert field["labels"][0] == {"label": "red", "support": 5, "precision": 0.75, "recall": 0.6, "f1": 6 / 9}
    assert [tuple(each.values()) for each in field["confusions"]] == [
        ("red", "green", 2),
        ("green", "red", 1),
    ]
    assert "colour     10     0.600  0.313 to 0.832     0.635" in cli("eval", colours.file).stdout


def test_thresholds_and_auroc(colours, scores):
    generator = random.Random(0)
    sure = [round(generator.random(), 1) for _ in range(200)]
    right = [generator.random() < chance for chance in sure]
    confidence = pa.array([{"colour": each} for each in sure], pa.struct({"colour": pa.float32()}))
    given = ["red" if each else "blue" for each in right]
    write_output(colours, gold_colour=["red"] * 200, colour=given, _confidence=confidence)
    result, cells = scores(), list(zip(sure, right, strict=True))
    for each in result["thresholds"]:
        kept = [is_right for chance, is_right in cells if chance >= each["confidence"]]
        assert (each["kept"], each["accuracy"]) == (len(kept) / 200, sum(kept) / len(kept))
    pairs = [(a > b) + (a == b) / 2 for a, is_right in cells if is_right for b, other in cells if not other]
    assert result["auroc"] == pytest.approx(sum(pairs) / len(pairs))


SCHEMA = obj(
    text_={"type": "string"},
    n={"type": ["integer", "null"]},
    price={"type": "number"},
    good={"type": "boolean"},
    day={"type": "string", "format": "date"},
    at={"type": "string", "format": "date-time"},
    tags={"type": "array", "items": COLOURS},
    parts={"type": "array", "items": obj(size={"type": "integer"})},
)
ANSWER = {
    "text_": "=1+1",
    "n": None,
    "price": 2,
    "good": True,
    "day": "2026-01-31",
    "at": "2026-01-31T12:00:00+01:00",
    "tags": ["red", "blue"],
    "parts": [{"size": 1}, {"size": 2}],
}
OUTPUTS = [f"out/a.{suffix}" for suffix in ("parquet", "arrow", "csv", "tsv", "jsonl", "xlsx")]


@pytest.mark.parametrize("output", [*OUTPUTS, "out/a/", {"database": "out/a.duckdb", "table": "t"}], ids=str)
def test_every_output_form_gives_the_same_scores(project, scores, cli, output):
    project.job(schema=SCHEMA, output=output, confidence=True).rows(
        ["right", "wrong"],
        gold_text_=["=1+1", "007"],
        gold_n=[None, 4],
        gold_price=[Decimal("2.00"), Decimal("2.01")],
        gold_good=[True, False],
        gold_day=[date(2026, 1, 31), date(2026, 1, 30)],
        gold_at=[datetime(2026, 1, 31, hour, tzinfo=UTC) for hour in (11, 12)],
        gold_tags=[["blue", "red"], ["red"]],
        gold_parts=[[{"size": 1}, {"size": 2}], [{"size": 2}, {"size": 1}]],
    )
    project.run(says({"right": ANSWER, "wrong": ANSWER}))
    result = scores()
    assert {name: each["accuracy"] for name, each in result["fields"].items()} == dict.fromkeys(ANSWER, 0.5)
    assert result["fields"]["text_"]["confusions"] == [{"gold": "007", "answer": "=1+1", "count": 1}]
    assert result["fields"]["tags"]["macro_f1"] == pytest.approx((1 + 2 / 3) / 2)
    assert result["notes"] == [] and result["thresholds"][1]["kept"] > 0
    assert cli("report", project.file, "--json").json["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("type_", "answer", "same", "different"),
    [
        (pa.bool_(), True, ["yes", "TRUE", 1, " y "], ["no", "maybe", 2]),
        (pa.int64(), 1200, ["1200", 1200.0, "1.2e3", "+1200"], ["1,200", "1_200", 1201]),
        (pa.float64(), 0.1, ["0.10", Decimal("0.1"), ".1"], ["0,1", "10%", "inf"]),
        (pa.string(), "1932", [1932, 1932.0, "1932 "], ["01932"]),
        (pa.string(), "café", ["cafe\u0301"], ["Café"]),
        (pa.date32(), date(2026, 2, 1), ["2026-02-01", datetime(2026, 2, 1)], ["01/02/2026"]),
        (pa.list_(pa.string()), ["a", "b"], ['["a","b"]', "a; b", "a,b", "['a', 'b']"], ["b; a", "a"]),
        (pa.struct({"a": pa.int64(), "b": pa.string()}), {"a": 1, "b": None}, ['{"a": "1"}'], ["{", "[1]"]),
    ],
)
def test_gold_is_read_as_the_fields_type(type_, answer, same, different):
    spell = Spelling.of_type(type_).text
    assert {spell(value) for value in same} == {spell(answer)}
    assert not {spell(value) for value in different} & {spell(answer), None}


def test_null_gold_is_a_label_only_where_null_is_an_answer(project, scores):
    project.job(schema=obj(colour=COLOURS, size={"type": ["integer", "null"]}))
    gold = {"gold_colour": ["red", "red", None, "red"], "gold_size": [None, 3, None, None]}
    status = ["ok", "ok", "ok", "error"]
    write_output(project, colour=["red"] * 3 + [None], size=[None, 3, 5, None], _status=status, **gold)
    result = scores()
    assert (result["scored_rows"], result["cells"], result["fields"]["size"]["correct"]) == (3, 6, 2)
    assert scores("--skip-null-gold")["fields"]["size"]["cells"] == 1


def test_gold_that_no_answer_can_equal_is_pointed_out(project, cli, scores):
    project.job(schema=obj(colour=COLOURS, day={"type": "string", "format": "date"}))
    write_output(project, colour=["red"], gold_colour=["Red."], day=[date(2026, 2, 1)], gold_day=["1/2/2026"])
    warnings = cli("eval", project.file).stderr
    assert "such as 'Red.'. Pass --loose" in warnings and "Write dates as YYYY-MM-DD" in warnings
    assert scores("--loose")["fields"]["colour"]["accuracy"] == 1


@pytest.mark.parametrize("key", ["id", None])
def test_gold_that_the_output_did_not_keep_comes_from_the_input(colours, scores, key):
    colours.job(key=key, keep=["id"], samples=2).rows(["a", "b", "c"], gold_colour=["red", "blue", "red"])
    colours.run(lambda prompt: '{"colour": "red"}', limit=2)
    assert (scores()["cells"], scores()["accuracy"]) == (4, 0.5)


def test_a_file_of_labels_is_joined_on_the_key(colours, scores, cli):
    write_output(colours, id=[1, 2, 3], colour=["red", "green", "blue"])
    labels = colours.folder / "labels.csv"
    labels.write_text("ID;Colour\n3;blue\n9;red\n1;green\n")
    result = scores("--gold", labels)
    assert (result["rows"], result["scored_rows"], result["accuracy"]) == (3, 2, 0.5)
    for text, message in [
        ("id,colour\n3,blue\n3,red\n", "two rows have the `id` '3'"),
        ("id,colour\n8,blue\n", "No row has a gold value"),
        ("x,colour\n1,blue\n", "cannot be matched by position"),
    ]:
        labels.write_text(text)
        assert message in cli("eval", colours.file, "--gold", labels, exit_code=2).stderr


@pytest.mark.parametrize("output", ["out/a.parquet", "out/a.csv"])
def test_questions_are_scored_field_by_field(project, scores, output):
    questions = {
        "mood": {"prompt": "Mood?", "choices": ["good", "bad"]},
        "facts": {"prompt": "Facts?", "schema": obj(n={"type": "integer"}, colour=COLOURS)},
    }
    project.job(schema=None, questions=questions, prefix="llm_", output=output, confidence=True)
    project.rows(["a", "b"], gold_mood=["good", "bad"], gold_facts_n=[1, 1], gold_colour=["blue", "blue"])
    project.run(lambda prompt: "good" if "Mood?" in last_user_turn(prompt) else '{"n": 1, "colour": "red"}')
    fields = scores()["fields"]
    found = {name: each["accuracy"] for name, each in fields.items()}
    assert found == {"llm_mood.result": 0.5, "llm_facts.n": 1, "llm_facts.colour": 0}
    assert all(each["thresholds"] for each in fields.values())


def test_gold_columns_of_other_names(project, scores, cli):
    write_output(project.job(schema=None, choices=["a", "b"]), result=["a", "b"], true_kind=["a", "a"])
    project.rows(["x", "y"])
    assert "--gold-column result=COLUMN" in cli("eval", project.file, exit_code=2).stderr
    for options in (
        ["--gold-prefix", "true_"],
        ["--gold-column", "result=true_kind"],
        ["--gold-column", "true_kind"],
    ):
        assert scores(*options)["accuracy"] == 0.5
    assert (
        "no column `kinds`" in cli("eval", project.file, "--gold-column", "result=kinds", exit_code=2).stderr
    )
    assert "one of result" in cli("eval", project.file, "--gold-column", "x=true_kind", exit_code=2).stderr


def test_a_missing_or_outdated_output_is_explained(project, cli):
    project.rows(["a"], gold_said=["a"])
    assert "Run the job first" in cli("eval", project.file, exit_code=2).stderr
    project.run()
    assert cli("eval", project.file).stderr == ""
    assert "`system` changed" in cli("eval", project.job(system="Other.").file).stderr
    assert "has no column `b`" in cli("eval", project.job(schema=obj(b=COLOURS)).file, exit_code=2).stderr


@pytest.mark.parametrize(
    ("fixed", "broken", "better"), [(12, 2, "other"), (2, 12, "this"), (7, 4, "unclear")]
)
def test_against_pairs_the_rows_by_key(colours, scores, cli, fixed, broken, better):
    ours = ["blue"] * fixed + ["red"] * (broken + 30)
    theirs = ["red"] * fixed + ["blue"] * broken + ["red"] * 30
    ids = list(range(len(ours)))
    write_output(colours, id=ids, colour=ours, gold_colour=["red"] * len(ours))
    write_output(colours, colours.output.with_name("b.parquet"), id=ids[:-5][::-1], result=theirs[:-5][::-1])
    other = colours.folder / "other.yaml"
    other.write_text(
        "{model: m, input: i.csv, key: id, prompt: p, choices: [red, blue], output: out/b.parquet}"
    )
    against = scores("--against", other)["against"]
    assert (against["only_other_right"], against["only_this_right"]) == (fixed, broken)
    assert (against["rows"], against["better"]) == (len(ours) - 5, better)
    assert against["p_value"] == pytest.approx(0.5488 if better == "unclear" else 0.0129, abs=1e-4)
    assert (against["interval"][0] < 0 < against["interval"][1]) == (better == "unclear")
    *_, line, _, verdict = cli("eval", colours.file, "--against", other).stdout.splitlines()
    ahead = "other" if fixed > broken else "this"
    assert f"{ahead} job {abs(against['difference']):.3f}" in " ".join(line.split())
    assert verdict.startswith(
        {"this": "This job is", "other": "The other job is", "unclear": "Neither"}[better]
    )


def test_against_takes_another_output_and_refuses_rows_that_do_not_pair(colours, scores, cli):
    write_output(colours.job(key=None), colour=["red", "blue"], gold_colour=["red", "red"])
    other = colours.output.with_name("b.parquet")
    write_output(colours, other, colour=["red", "red"])
    assert scores("--against", other)["against"]["difference"] == 0.5
    write_output(colours, other, colour=["red"])
    assert "Give both jobs a `key`" in cli("eval", colours.file, "--against", other, exit_code=2).stderr
    assert "Both jobs write" in cli("eval", colours.file, "--against", colours.file, exit_code=2).stderr
