import csv
import json
import re
import shutil
from pathlib import Path

import duckdb
import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
import yaml

from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from batchgen.text.yamlfile import read_yaml
from batchgen.tools.starter import choose_model
from benchmarks.models import EMBEDDER, REVISIONS
from tests.support.embedder import WordEmbedder
from tests.support.jobs import ROOT
from tests.support.pictures import write_seeing_model
from tests.support.scripted import Replier, last_user_turn


@pytest.fixture
def init(cli, tiny_model, tmp_path, monkeypatch):
    """Writes a job and runs it. Returns the job, and the model's side of the run."""
    monkeypatch.chdir(tmp_path)

    def write(source, *options):
        file = Path(cli("init", source, "--model", tiny_model, "--json", *options).json["job"])
        modeline = re.search(r"\$schema=(.*)", file.read_text())[1]
        jsonschema.validate(read_yaml(file).value, json.loads((file.parent / modeline).read_text()))
        engine = Replier(lambda prompt: "")
        job = load_job(file, settings=["max_error_rate=1"])
        assert run_job(job, Options(start_engine=engine)).errors == 0
        return job, sorted(map(last_user_turn, engine.prompts))

    return write


def write_csv(name, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return name


TEXTS = [f"this is text number {n}" for n in range(6)]


def test_gold_columns_become_typed_fields_and_stay_out_of_the_prompt(init, cli):
    gold = {
        "gold_mood": ["no", "007", "no", "007", "", "a: b"],
        "gold_good": ["TRUE", "false"] * 3,
        "gold_stars": [1, 2] * 3,
        "gold_count": range(0, 600, 100),
        "gold_price": [1.5, 2] * 3,
        "gold_day": ["2026-01-31"] * 6,
        "gold_at": ["2026-01-31 09:30:00"] * 6,
        "gold_tags": ['["x", "y"]', "[]"] * 3,
        "gold_name": list("abcdef"),
    }
    job, prompts = init(write_csv("in.csv", shop_id=[1] * 6, ticket_id=range(6), text=TEXTS, **gold))
    assert (job.key, prompts, job.output.path) == ("ticket_id", TEXTS, "out/in.csv")
    assert job.schema_["properties"] == {
        "mood": {"enum": ["007", "a: b", "no", None]},
        "good": {"type": "boolean"},
        "stars": {"enum": [1, 2]},
        "count": {"type": "integer"},
        "price": {"type": "number"},
        "day": {"type": "string", "format": "date"},
        "at": {"type": "string", "format": "date-time"},
        "tags": {"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 2, "uniqueItems": True},
        "name": {"type": "string", "maxLength": 60},
    }
    assert len(cli("eval", "job.yaml", "--json").json["fields"]) == 9


def test_gold_with_nulls_gives_fields_that_may_be_null_and_eval_scores_every_row(init, cli):
    gold = {"gold_city": ["Paris", "", "Rome", "", "", ""], "gold_n": ["", "", 3, "null", "", ""]}
    job, _ = init(write_csv("in.csv", text=TEXTS, **gold))
    assert job.schema_["properties"] == {
        "city": {"enum": ["Paris", "Rome", None]},
        "n": {"type": ["integer", "null"]},
    }
    assert "# null in 4 of 6 rows" in Path("job.yaml").read_text()
    assert cli("eval", "job.yaml", "--json").json["cells"] == 12
    assert "may be null: city, n." in cli("init", "in.csv", "--force").stdout


@pytest.mark.parametrize(
    ("texts", "gold"),
    [([*TEXTS[:4], ""], ["a", "B", "b", "b", ""]), (TEXTS * 10, ["a", "b"] * 3 + [""] * 54)],
)
def test_rows_that_have_no_text_or_are_not_labelled_yet_make_no_field_null(init, texts, gold):
    job, _ = init(write_csv("in.csv", text=texts, gold_kind=gold))
    assert job.schema_["properties"] == {"kind": {"enum": ["a", "b"]}}


@pytest.mark.parametrize("form", ["parquet", "json", "python"])
def test_a_list_of_records_keeps_its_shape(init, cli, form):
    items = [[{"name": f"thing {n}", "count": 100 + n, "note": None if n else "x"}] for n in range(5)] + [[]]
    if form == "parquet":
        pq.write_table(pa.table({"text": TEXTS, "gold_items": items}), name := "in.parquet")
    else:
        items[1] = [{"Name": "thing 1", "count": 101}]
        name = write_csv("in.csv", text=TEXTS, gold_items=map(json.dumps if form == "json" else str, items))
    job, _ = init(name)
    assert job.schema_["properties"]["items"]["items"] == {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 60},
            "count": {"type": "integer"},
            "note": {"type": ["string", "null"], "maxLength": 60},
        },
        "required": ["name", "count", "note"],
    }
    assert cli("eval", "job.yaml", "--json").json["notes"] == []


@pytest.mark.parametrize(("column", "prefix"), [("gold_kind", {}), ("label", {"prefix": ""})])
def test_gold_is_offered_as_labels(init, cli, column, prefix):
    write_csv("in.csv", text=TEXTS, **{column: ["a", "b"] * 3})
    assert "`labels`" in cli("init", "in.csv").stdout
    [offered] = re.findall(r"(?m)^# labels: (.*)", Path("job.yaml").read_text())
    assert yaml.safe_load(offered) == {"input": "in.csv", "nearest": 8} | prefix
    assert "labels" not in cli("init", write_csv("in.csv", text=TEXTS), "--force").stdout


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("1\tcafé one two\n", ["--format", "tsv", "--no-header"]),
        ("1|café one two\n", ["--format=csv", "--no-header", "--delimiter=|", "--names=id, text"]),
        ("A title\ntext\ncafé one two\n", ["--format=csv", "--skip=1", "--encoding=utf-8"]),
        ('{"a": [{"n": 1}], "b": [{"text": "café one two"}]}', ["--format=json", "--records=b"]),
        ("text,n\ncafé one two\n", ["--set=input.format=csv", "--set=input.pad_rows=true"]),
    ],
)
def test_the_inputs_options_go_into_the_job(init, content, options):
    Path("in.dat").write_text(content, encoding="utf-8")
    assert init("in.dat", *options)[1] == ["café one two"]


@pytest.mark.parametrize("sheet", ["2", "Notes"])
def test_a_sheet_by_name_or_number(init, sheet):
    with xlsxwriter.Workbook("in.xlsx") as book:
        book.add_worksheet("Cover").write_column(0, 0, ["title", "not this one"])
        book.add_worksheet("Notes").write_column(0, 0, ["text", TEXTS[0]])
    assert init("in.xlsx", "--sheet", sheet)[1] == TEXTS[:1]


def test_a_query_with_or_without_a_database(init, cli):
    write_csv("in.csv", text=TEXTS)
    query = "SELECT text -- the only one\nFROM 'in.csv' WHERE text LIKE '%' || $end"
    assert init(f"--query={query}", "--param", "end=3")[1] == [TEXTS[3]]
    with duckdb.connect("shop.duckdb") as db:
        db.sql("CREATE TABLE a AS SELECT 'a note to read' AS note; CREATE TABLE b (n INT)")
    assert init("shop.duckdb", "--query", "FROM a", "--job", "jobs/a.yaml")[1] == ["a note to read"]
    for arguments, message in [
        (["--query", "FROM 'in.csv'", "--job", "jobs/b.yaml"], "start from the job's folder"),
        (["in.csv", "--query", "FROM a"], "FROM 'in.csv'"),
        (["shop.duckdb", "--query", "FROM a", "--table", "a"], "exclude each other"),
        (["--query", "SELECT 1", "--no-header"], "`header` is for files"),
        (["in.csv", "--format", "cvs"], "command line: input.format"),
        (["in.csv", "--set", "seed=1"], "a key of the input"),
        ([], "or give --query"),
    ]:
        assert message in cli("init", *arguments, "--force", exit_code=2).stderr


def test_a_label_column_is_predicted_and_scored(init, cli):
    job, prompts = init(write_csv("in.csv", text=TEXTS, label=["spam", "ham"] * 3))
    assert (job.schema_["properties"], prompts) == ({"label": {"enum": ["ham", "spam"]}}, TEXTS)
    assert cli("eval", "job.yaml", "--json").json["fields"]["llm_label"]["gold_column"] == "label"


@pytest.mark.parametrize(
    "name", ["Review Text", 'it\'s "x" }} #\n: y', "row", "for", "None", "topic", "说明", "1"]
)
def test_any_column_name_works(init, name):
    assert init(write_csv("in.csv", **{name: TEXTS[:2], "n": [1, 2]}))[1] == TEXTS[:2]


def test_several_texts_share_what_they_can(init):
    _, prompts = init(write_csv("in.csv", question=TEXTS, passage=["one long passage for all the rows"] * 6))
    assert prompts[0] == f"passage: one long passage for all the rows\nquestion: {TEXTS[0]}"


@pytest.mark.parametrize(
    "columns", [{"a": [1], "b": [2]}, {"id": [1]}, {"text": []}, {"text": ["moss " * 3000]}]
)
def test_a_table_without_ordinary_text_still_gets_a_job(init, columns):
    assert len(init(write_csv("in.csv", **columns))[1]) == len(next(iter(columns.values())))


def test_the_commented_example_is_valid(init, cli):
    init(write_csv("in.csv", text=TEXTS[:2], gold_day=["2026-01-31", ""], gold_at=['{"n": 1}', ""]))
    file = Path("job.yaml")
    file.write_text(re.sub(r"(?m)^# (examples:|  )", r"\1", file.read_text()))
    assert '{"day": "2026-01-31", "at": {"n": 1}}' in cli("preview", file, "--no-answers").stdout


def test_paths_are_relative_to_the_job(init):
    write_csv("my data/a.csv", text=TEXTS[:1])
    job, prompts = init("my data/*.csv", "--job", "jobs/first.yaml")
    assert (job.input.path, prompts) == ("../my data/*.csv", TEXTS[:1])


def test_a_database_needs_its_table_named_only_when_it_has_several(init, cli):
    with duckdb.connect("shop.duckdb") as db:
        db.sql("CREATE TABLE orders AS SELECT 'a note to read' AS note")
    assert init("shop.duckdb")[0].input.table == "orders"
    with duckdb.connect("shop.duckdb") as db:
        db.sql("CREATE TABLE more AS SELECT 'another note' AS note")
    assert "--table. It has: more, orders" in cli("init", "shop.duckdb", "--force", exit_code=2).stderr
    assert init("shop.duckdb", "--table", "more", "--force")[1] == ["another note"]


def test_nothing_is_overwritten(init, cli):
    write_csv("in.csv", text=TEXTS)
    Path("job.yaml").write_text("mine")
    assert "--force" in cli("init", "in.csv", exit_code=2).stderr
    assert "End it in .yaml" in cli("init", "in.csv", "--job", "in.csv", "--force", exit_code=2).stderr
    assert "Did you mean in.csv" in cli("init", "inn.csv", "--force", exit_code=2).stderr
    assert Path("job.yaml").read_text() == "mine"


def test_the_model_suits_the_machine():
    machines = [(32, 64e9), (32, 6e9), (2, 64e9), (4, 2e9), (1, 64e9)]
    sizes = [choose_model(*machine).split("-")[1] for machine in machines]
    assert sizes == ["1.7B", "360M", "360M", "135M", "135M"]


@pytest.mark.slow
def test_the_first_job_page_works_as_it_is_written(tmp_path, smol, cli, monkeypatch):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs", ignore=shutil.ignore_patterns("out"))
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^batchgen ([^#\n]+)", (ROOT / "docs/first-job.md").read_text(), re.MULTILINE)
    assert len(lines) == 9
    pinned = f"--set=model={smol}", f"--set=embedder={EMBEDDER}@{REVISIONS[EMBEDDER]}"
    for name in ("tickets.csv", "ticket_labels/last_month.csv"):  # every row would add a minute to the tests
        file = tmp_path / "jobs/data" / name
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:21]))
    printed = [cli(*line.split(), *([f"--model={smol}"] if "init" in line else pinned)) for line in lines]
    assert "20 of the 20 rows" in printed[4].stdout and "Nothing needed the model" in printed[6].stderr
    assert "This job is better" in printed[8].stdout
    assert len(list(tmp_path.rglob("*.report.html"))) == 1


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.stem)
def test_each_ready_job_plans(file, tiny_model, tmp_path, cli, monkeypatch):
    embedder = WordEmbedder(monkeypatch, tmp_path / "embedder").name
    model = write_seeing_model(tmp_path / "model") if load_job(file).shows_pictures else tiny_model
    changes = (
        f"--set=model={model}",
        f"--set=embedder={embedder}",
        f"--output={tmp_path / 'out.parquet'}",
    )
    plan = cli("plan", file, *changes, "--json").json
    assert plan["distinct_prompts"] and not plan["too_long"]
