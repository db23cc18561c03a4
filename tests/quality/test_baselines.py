"""What accuracy alone hides: the baseline, precision and recall, one answer for all, and labelled rows."""

import random
from collections import Counter

import pytest

from tests.quality.support import write_output
from tests.support.jobs import obj

MAYBE = {"type": ["string", "null"]}
KIND = {"enum": ["ham", "spam"]}
TAGS = {"type": "array", "items": {"type": "string"}}


@pytest.fixture
def scores(project, cli):
    return lambda *options: cli("eval", project.file, "--json", *options).json


def figures(score):
    return [score[name] for name in ("baseline", "precision", "recall", "f1")]


def test_a_wrong_value_is_both_a_false_positive_and_a_false_negative(project, scores, cli):
    pairs = [("a", "a"), ("a", "b"), ("c", None), ("d", None), (None, "e"), *[(None, None)] * 3]
    gold, given = zip(*pairs, strict=True)
    write_output(
        project.job(schema=obj(x=MAYBE, kind=KIND)),
        x=given,
        gold_x=gold,
        kind=["ham"] * 8,
        gold_kind=["ham"] * 8,
    )
    result = scores()
    assert figures(result["fields"]["x"]) == [4 / 8, 1 / 3, 1 / 4, 2 / 7]
    assert figures(result["fields"]["kind"]) == [1, None, None, None]
    assert figures(result) == [12 / 16, 1 / 3, 1 / 4, 2 / 7]
    assert "0.500      0.333   0.250  0.286" in cli("eval", project.file).stdout


def test_the_scores_equal_counting_by_hand(project, scores):
    generator, rows = random.Random(0), 300

    def column(draw):
        return [draw() for _ in range(rows)]

    def word():
        return generator.choice(["a", "b", "c", None, None])

    def words():
        return generator.choices(["a", "b", '"c', "null"], k=generator.randrange(4))

    cells = {"x": column(word), "gold_x": column(word), "tags": column(words), "gold_tags": column(words)}
    status = column(lambda: generator.choice(["ok"] * 9 + ["error"]))
    write_output(project.job(schema=obj(x=MAYBE, tags=TAGS)), _status=status, **cells)
    result, total = scores(), Counter()
    for name, items in (("x", lambda value: [value] if value else []), ("tags", list)):
        counts = Counter()
        for answer, gold, state in zip(cells[name], cells[f"gold_{name}"], status, strict=True):
            given, wanted = Counter(items(answer) if state == "ok" else []), Counter(items(gold))
            counts.update(right=(given & wanted).total(), given=given.total(), wanted=wanted.total())
        total += counts
        baseline = max(Counter(map(str, cells[f"gold_{name}"])).values()) / rows
        right, given, wanted = counts.values()
        expected = [baseline, right / given, right / wanted, 2 * right / (given + wanted)]
        assert figures(result["fields"][name]) == pytest.approx(expected)
    assert result["f1"] == pytest.approx(2 * total["right"] / (total["given"] + total["wanted"]))


@pytest.mark.parametrize(("gold", "expected"), [("a", [0, 0, 0]), (None, [None] * 3)])
def test_a_job_that_finds_nothing(project, scores, gold, expected):
    write_output(project.job(schema=obj(x=MAYBE)), x=[None, None], gold_x=[gold, None])
    assert figures(scores())[1:] == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["ham"] * 40, ["no better than the baseline", "the same answer, 'ham', in 40 of 40 rows"]),
        (
            ["spam"] * 39 + ["ham"],
            ["always answering 'ham', the commonest gold, would score 0.900", "same answer"],
        ),
        (["ham"] * 39 + ["spam"], ["same answer"]),
        (["spam"] * 10 + ["ham"] * 26 + ["spam"] * 4, ["no better"]),
        (["ham"] * 37 + ["spam"] * 3, []),
    ],
)
def test_warnings(project, cli, given, expected):
    write_output(project.job(schema=obj(kind=KIND)), kind=given, gold_kind=["ham"] * 36 + ["spam"] * 4)
    done = cli("eval", project.file, "--json")
    assert len(done.json["warnings"]) == len(expected)
    assert all(part in warning for part, warning in zip(expected, done.json["warnings"], strict=True))
    assert all(warning in done.stderr for warning in done.json["warnings"])


def test_null_gold_that_a_field_can_never_give_is_pointed_out(project, scores):
    gold = {"gold_a": ["x", "y", "z", None], "gold_b": ["x", None, None, None]}
    project.job(schema=obj(a={"type": "string"}, b={"type": "string"}))
    write_output(project, a=list("xyzw"), b=list("xyzw"), **gold)
    [warning] = scores()["warnings"]
    assert warning.startswith("`gold_b` is NULL in 2 rows with other gold")
    assert scores("--skip-null-gold")["warnings"] == []


@pytest.mark.parametrize("kept", [True, False])
def test_rows_that_took_a_label_are_left_out(project, scores, cli, kept):
    gold = ["ham", "spam", "ham", "spam"]
    project.job(schema=obj(kind=KIND), key="id").rows(list("abcd"), gold_kind=gold)
    columns = {"id": range(4), "kind": ["ham", "spam", "ham", "ham"]}
    columns |= {"gold_kind": gold} if kept else {}
    write_output(project, _source=["label", "label", "student", "model"], **columns)
    result = scores()
    assert [result[name] for name in ("rows", "scored_rows", "label_rows", "accuracy")] == [4, 2, 2, 0.5]
    assert result["notes"] == [
        "Left out 2 rows whose `_source` is `label`: a label says nothing about the model."
    ]
    assert "besides 2 whose `_source` is `label`" in cli("eval", project.file).stdout

    write_output(
        project, other := project.output.with_name("b.parquet"), _source=["model"] * 3 + ["label"], **columns
    )
    assert scores("--against", other)["against"]["rows"] == 1

    write_output(project, _source=["label"] * 4, **columns)
    assert "Keep some gold out of `labels`" in cli("eval", project.file, exit_code=2).stderr


def test_a_source_column_of_the_users_own_leaves_nothing_out(project, scores):
    write_output(project, said=["a"], gold_said=["a"], _source=[{"index": "label"}])
    assert scores()["scored_rows"] == 1
