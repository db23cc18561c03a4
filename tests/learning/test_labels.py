"""All labels in these tests are model-written."""

from datetime import date
from functools import partial

import duckdb
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, field_validator

import batchgen
from batchgen import api
from batchgen.errors import JobError
from batchgen.integrations.sql import registration
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from tests.cluster.support import InProcess, run_on
from tests.support.jobs import echo, obj
from tests.support.scripted import Replier

TEXTS = ["red", "green", "blue", "red"]
VENUE = obj(
    kind={"enum": ["pub", "coffee shop"]}, near={"type": ["string", "null"]}, seats={"type": "integer"}
)


def label(project, text, **keys):
    (project.folder / "labels.csv").write_text(text)
    return project.job(labels={"input": "labels.csv", **keys} if keys else "labels.csv")


def venue(prompt):
    return '{"kind": "pub", "near": "mill", "seats": 1}'


def cells(project, *names):
    return [tuple(row.values()) for row in project.table().select(names).to_pylist()]


def test_a_correction_takes_the_answers_place_and_nothing_is_generated(project):
    project.rows(TEXTS).run()
    assert "_source" not in project.table().column_names
    summary = label(project, "text,gold_said\nred,moss\nunseen,fox\n").run()
    assert cells(project, "said", "_status", "_source") == [
        ("moss", "ok", "label"),
        ("green", "ok", "model"),
        ("blue", "ok", "model"),
        ("moss", "ok", "label"),
    ]
    assert (summary.generated, summary.by_label, summary.ok) == (0, 2, 4)
    assert project.run().by_label == 2
    assert label(project, "text,gold_said\nblue,heron\n").run().generated == 0
    assert project.column("said") == ["red", "green", "heron", "red"]


@pytest.mark.parametrize(
    "change",
    [
        {"system": "Other."},
        {"prompt": "Say: {{ text }}"},
        {"samples": 2},
        {"temperature": 1, "confidence": True},
    ],
)
def test_a_labelled_row_never_reaches_the_model_whatever_else_changes(project, change):
    label(project.rows(["red", "q z " * 3000]), f"text,gold_said\nred,moss\n{'q z ' * 3000},fox\n").job(
        **change
    )
    assert project.run(fresh=True).generated == 0 and not project.engine.starts
    assert list(dict.fromkeys(project.column("said"))) == ["moss", "fox"]
    plan = batchgen.plan(project.file)
    assert (plan.labelled, plan.skipped, plan.too_long, plan.pending_prompts) == (plan.rows, 0, 0, 0)


def test_without_the_prompts_columns_a_label_belongs_to_its_key(project):
    label(project.rows([*TEXTS, None]), "id,gold_said\n3,moss\n4,fox\n9,dog\n")
    with pytest.raises(JobError, match="labels: .*`text`.*`key`"):
        project.run()
    project.job(key="id").run()
    assert project.column("said") == ["red", "green", "blue", "moss", "fox"]


def test_cells_match_across_file_formats(project):
    project.rows(n=[1, 2], x=[1.0, 2.5], day=[date(2026, 1, 2)] * 2, tags=[["a"], []], note=["a\nb", None])
    project.job(prompt="{{ n }} {{ x }} {{ day }} {{ tags }} {{ note }}")
    lines = [
        "N,x,day,tags,note,Gold_Said",
        '1.0,1,2026-01-02,"[""a""]","a\r\nb",one',
        "2,2.50,2026-01-02,[],,two",
    ]
    label(project, "\r\n".join([*lines, "many,1,never,[,,three"])).run()
    assert project.column("said") == ["one", "two"]


def test_labels_are_read_as_gold_is(project):
    project.rows(["a", "b"]).job(schema=VENUE)
    label(project, "text,gold_kind,gold_near,gold_seats\na,Coffee Shop ,,3.0\nb,pub,null,1e2\n").run(venue)
    assert cells(project, "kind", "near", "seats") == [("coffee shop", None, 3), ("pub", None, 100)]
    assert not project.engine.starts


def test_a_row_with_some_labels_keeps_the_models_other_fields(project):
    project.rows(["a", "b", "c"]).job(schema=VENUE, confidence=True)
    label(project, "text,gold_kind,gold_near,gold_seats\na,coffee shop,,\nb,,,\nc,,null,\na,,,7\n").run(venue)
    assert cells(project, "kind", "near", "seats", "_source") == [
        ("coffee shop", "mill", 7, "label"),
        ("pub", "mill", 1, "model"),
        ("pub", None, 1, "label"),
    ]
    assert project.column("_confidence")[0]["kind"] == 1


def test_labelled_cells_stand_where_the_model_fails_or_disagrees(project):
    project.rows(["q z " * 3000, "b"]).job(
        key="id", schema=VENUE | {"not": obj(kind={"const": "pub"}, near={}, seats={"const": 9})}
    )
    label(project, "id,gold_seats\n0,5\n1,9\n").run(
        lambda prompt: '{"kind": "pub", "near": null, "seats": 1}'
    )
    assert cells(project, "kind", "seats", "_status") == [(None, 5, "error"), (None, 9, "error")]
    assert "with the labelled fields" in project.column("_error")[1]


@pytest.mark.parametrize(
    ("header", "keys", "expected"),
    [
        ("note", {}, [None, "inn"]),
        ("note", {"skip_null": True}, ["mill", "inn"]),
        ("_status", {}, ["mill", "inn"]),  # an output, with corrections typed into it
        ("_status", {"skip_null": False}, [None, "inn"]),
    ],
)
def test_what_a_blank_means_for_a_field_that_may_be_null(project, header, keys, expected):
    project.rows(["a", "b"]).job(schema=VENUE)
    label(project, f"text,{header},gold_near\na,ok,\nb,ok,inn\n", **keys).run(venue)
    assert project.column("near") == expected


def test_another_jobs_output_gives_labels_but_for_its_failures(project):
    rows = {
        "text": ["red", "green", "blue"],
        "said": ["moss", None, "fo"],
        "_status": ["ok", "error", "truncated"],
    }
    pq.write_table(pa.table(rows | {"_filled": [None, None, ["said"]]}), project.folder / "large.parquet")
    project.rows(TEXTS).job(labels={"input": "large.parquet", "prefix": ""}).run()
    assert project.column("said") == ["moss", "green", "blue", "moss"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,gold_kind\na,pub\nb,inn\nc,barn\n", r"(?s)row 2: .*inn.*row 3: .*barn"),
        ("text,gold_seats\na,2.5\n", r"row 1: .*gold_seats|row 1: .*seats"),
        ("text,gold_kind\na,pub\nb,pub\na,coffee shop\n", r"rows 1 and 3 .*`kind`"),
        ("text,kind\na,pub\n", r"gold_kind"),
    ],
)
def test_wrong_labels_are_named_with_their_rows_before_the_model_runs(project, text, message):
    with pytest.raises(JobError, match=message):
        label(project.rows(["a"]).job(schema=VENUE), text).run()
    assert not project.engine.starts


def test_corrections_can_be_typed_into_a_copy_of_a_workbook(project):
    project.rows(["a", "b", "007"]).job(schema=VENUE, output="out/answers.xlsx").run(venue)
    book = openpyxl.load_workbook(project.folder / "out/answers.xlsx")
    sheet, first = book.active, book.active.max_column + 1
    for row, cells_typed in {1: ["gold_near", "gold_seats"], 2: ["Inn", None], 4: [None, 12]}.items():
        for column, value in enumerate(cells_typed, first):
            sheet.cell(row, column, value)
    book.save(project.folder / "fixed.xlsx")
    assert project.job(labels="fixed.xlsx", output="out/answers.parquet").run(venue).generated == 0
    assert cells(project, "near", "seats") == [("Inn", 1), ("mill", 1), ("mill", 12)]


def test_the_output_cannot_be_its_own_labels(project):
    project.rows(TEXTS).run()
    with pytest.raises(JobError, match="would replace"):
        project.job(labels={"input": "out/answers.parquet", "prefix": ""}).run()


def test_labels_come_in_any_form_that_an_input_does(project):
    query = "SELECT 'red' AS text, $word AS gold_said"
    project.rows(TEXTS).job(labels={"query": query}, params={"word": "moss"}).run()
    assert project.column("said") == ["moss", "green", "blue", "moss"]


def test_each_question_has_its_own_labels(project):
    questions = {name: {"prompt": name, "choices": ["yes", "no"]} for name in ("big", "old")}
    project.rows(["a", "b"]).job(schema=None, questions=questions)
    summary = label(project, "text,gold_big,gold_old\na,yes,\nb,,\n").run(lambda prompt: "no")
    assert [
        (big["result"], old["result"], source) for big, old, source in cells(project, "big", "old", "_source")
    ] == [
        ("yes", "no", "label"),
        ("no", "no", "model"),
    ]
    assert summary.generated == 3


class Said(BaseModel):
    said: str

    @field_validator("said")
    @classmethod
    def _short(cls, said):
        assert len(said) < 6, "too long"
        return said


def test_generate_takes_labels_in_memory_and_holds_them_to_the_type(project, monkeypatch):
    monkeypatch.setattr(api, "Options", partial(api.Options, start_engine=Replier(echo)))
    keys = {"model": project.keys["model"], "prompt": "{{ text }}", "schema": Said}
    for labels in (
        pd.DataFrame({"text": ["red"], "gold_said": ["moss"]}),
        [{"text": "red", "gold_said": "moss"}],
    ):
        table = batchgen.generate({"text": TEXTS}, labels=labels, **keys)
        assert table["said"].to_pylist() == ["moss", "green", "blue", "moss"]
    with pytest.raises(JobError, match="row 1: .*too long"):
        batchgen.generate({"text": TEXTS}, labels={"text": ["red"], "gold_said": ["crimson"]}, **keys)


def test_a_job_in_sql_and_on_a_cluster_has_them_too(project, monkeypatch):
    label(project.rows(TEXTS), "text,gold_said\nred,moss\n")
    run_on(project, InProcess(), 2, reply=echo)
    monkeypatch.setattr(registration, "_threads", AnsweringThreads(Replier(echo)))
    with duckdb.connect() as con:
        activity = batchgen.register(con, "f", project.file)
        rows = con.execute(
            "SELECT r.said, r._source FROM (SELECT f(x) r FROM unnest(?) t(x))", [TEXTS]
        ).fetchall()
    assert (
        rows == cells(project, "said", "_source") and rows[0] == ("moss", "label") and activity.generated == 2
    )


def folder_of(project, **files):
    (project.folder / "labels").mkdir()
    for name, text in files.items():
        (project.folder / "labels" / f"{name}.csv").write_text(text)
    return project.job(labels="labels/")


def test_each_file_of_a_folder_labels_only_the_fields_that_it_has(project, caplog):
    folder_of(
        project.rows(["a", "b", "c", "d"]).job(schema=VENUE),
        copy="text,_status,gold_near\nc,ok,\n",
        empty="",
        fixed="gold_kind,text\ncoffee shop,a\n",
        notes="text,kind\nd,coffee shop\n",
        old="text,gold_kind,gold_near\nb,pub,\n",
    ).run(venue)
    assert cells(project, "kind", "near") == [("coffee shop", "mill"), ("pub", None), *[("pub", "mill")] * 2]
    assert "notes.csv has no column of labels" in caplog.text


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("text,gold_kind\nb,inn\n", r"row 1 of labels/b\.csv: "),
        ("text,gold_kind\nb,pub\na,coffee shop\n", r"row 1 of labels/a\.csv and row 2 of labels/b\.csv are"),
        ("id,gold_kind\n0,pub\n", r"labels/b\.csv has no column `text`"),
    ],
)
def test_a_fault_in_a_folder_names_its_file(project, second, message):
    folder_of(project.rows(["a"]).job(schema=VENUE, key="id"), a="text,gold_kind\na,pub\n", b=second)
    with pytest.raises(JobError, match=message):
        project.run(venue)


def test_a_folder_of_labels_passes_over_the_jobs_own_output(project):
    folder_of(project.rows(["a", "b"]), fixed="text,said\na,moss\n")
    project.job(labels={"input": "labels/", "prefix": ""}, output="labels/answers.csv").run()
    project.run(limit=1)
    assert project.job(system="Other.").run().by_label == 1


@pytest.mark.parametrize("text", ["", "text,gold_said\n"])
def test_an_empty_file_has_no_labels(project, text):
    label(project.rows(["a"]), text).run()
    assert cells(project, "said", "_source") == [("a", "model")]


def test_a_misspelt_column_of_labels_is_pointed_out(project, caplog):
    label(project.rows(["a"]).job(schema=VENUE), "text,gold_kind,gold_saets\na,pub,3\n").run(venue)
    assert "`gold_saets` is no field's column" in caplog.text


@pytest.mark.parametrize("status", ["_status", "note"])
def test_a_copy_of_a_csv_output_matches_text_that_looks_like_a_formula(project, status):
    project.rows(["@shop thanks", "- late"]).job(output="out/answers.csv").run()
    header, *lines = (project.folder / "out/answers.csv").read_text().replace("_status", status).splitlines()
    assert "'@shop" in lines[0]
    label(project, "\n".join([f"{header},gold_said", *(f"{line},moss" for line in lines)]))
    project.job(output="out/answers.parquet").run()
    assert project.column("said") == ["moss", "moss"]


def test_the_inputs_own_unlabelled_rows_go_to_the_model(project):
    project.rows(["a", "b", "c"], gold_near=["inn", None, "null"]).job(schema=VENUE, labels="in.parquet")
    project.run(venue)
    assert cells(project, "near", "_source") == [("inn", "label"), ("mill", "model"), (None, "label")]


def test_skip_null_passes_over_empty_text(project):
    project.rows(["a", "b", "c"], gold_said=["moss", "", " "])
    project.job(labels={"input": "in.parquet", "skip_null": True}).run()
    assert project.column("said") == ["moss", "b", "c"]


@pytest.mark.parametrize("prefix", ["", "llm_"])
def test_a_value_typed_into_a_failed_row_of_an_output_is_a_label(project, prefix):
    text = "text,llm_near,_status,_filled\na,inn,error,\nb,,error,\nc,,ok,\n"
    text += 'd,mi,truncated,"[""llm_near""]"\ne,\'=inn,ok,\n'
    label(project.rows(list("abcde")).job(schema=VENUE, prefix="llm_"), text, prefix=prefix).run(venue)
    assert project.column("llm_near") == ["inn", "mill", None, "mill", "=inn"]


def test_one_failed_question_in_a_csv_output_leaves_the_others_labels(project):
    questions = {name: {"prompt": name, "choices": ["yes", "no"]} for name in ("big", "old")}
    project.rows(["a"]).job(schema=None, questions=questions)
    big, old = '"{""result"": ""yes"", ""_status"": ""ok""}"', '"{""result"": null, ""_status"": ""error""}"'
    label(project, f"text,big,old,_status\na,{big},{old},error\n", prefix="").run(lambda prompt: "no")
    assert [each["result"] for each in cells(project, "big", "old")[0]] == ["yes", "no"]


def test_a_blank_row_labels_a_record_that_may_be_null(project):
    project.rows(["a"]).job(schema=VENUE | {"type": ["object", "null"]})
    label(project, "text,gold_kind,gold_near,gold_seats\na,,,\n").run(venue)
    assert cells(project, "kind", "_status", "_source") == [(None, "ok", "label")]


def test_sql_matches_labels_in_its_arguments_types(project, monkeypatch):
    label(project.job(prompt="{{ n }} {{ paid }}"), "n,paid,gold_said\n1,true,moss\n")
    monkeypatch.setattr(registration, "_threads", AnsweringThreads(Replier(echo)))
    with duckdb.connect() as con:
        batchgen.register(con, "f", project.file, args=["n", "paid"])
        assert con.execute("SELECT f(1::DOUBLE, true).said, f('1', 'true').said").fetchone() == (
            "moss",
            "moss",
        )


def test_preview_says_which_rows_have_labels(project, cli):
    label(project.rows(["red"]), "text,gold_said\nred,moss\n")
    [row] = cli("preview", project.file, "--json").json["rows"]
    assert row["answer"]["said"] == "moss" and row["prompts"][0]["problem"] == "it has a label"
