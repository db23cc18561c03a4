import csv
import json
import re
import shutil
from pathlib import Path

import duckdb
import jsonschema
import pytest

from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from batchgen.text.yamlfile import read_yaml
from batchgen.tools.starter import choose_model
from tests.support.jobs import ROOT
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
        "gold_tags": ['["x", "y"]', "[]"] * 3,
        "gold_name": list("abcdef"),
    }
    job, prompts = init(write_csv("in.csv", shop_id=[1] * 6, ticket_id=range(6), text=TEXTS, **gold))
    assert (job.key, prompts, job.output.path) == ("ticket_id", TEXTS, "out/in.csv")
    assert job.schema_["properties"] == {
        "mood": {"enum": ["007", "a: b", "no"]},
        "good": {"type": "boolean"},
        "stars": {"enum": [1, 2]},
        "count": {"type": "integer"},
        "price": {"type": "number"},
        "day": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 2, "uniqueItems": True},
        "name": {"type": "string", "maxLength": 60},
    }
    assert len(cli("eval", "job.yaml", "--json").json["fields"]) == 8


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
    init(write_csv("in.csv", text=TEXTS[:1], gold_day=["2026-01-31"]))
    file = Path("job.yaml")
    file.write_text(re.sub(r"(?m)^# (examples:|  )", r"\1", file.read_text()))
    assert '{"day": "2026-01-31"}' in cli("preview", file, "--no-answers").stdout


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
    assert len(lines) == 8
    printed = [
        cli(*line.split(), f"--model={smol}" if "init" in line else f"--set=model={smol}") for line in lines
    ]
    assert "62 of the 63 rows" in printed[4].stdout and "Against" in printed[7].stdout
    assert len(list(tmp_path.rglob("*.report.html"))) == 1


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.stem)
def test_each_ready_job_plans(file, tiny_model, tmp_path, cli):
    changes = f"--set=model={tiny_model}", f"--output={tmp_path / 'out.parquet'}"
    plan = cli("plan", file, *changes, "--json").json
    assert plan["distinct_prompts"] and not plan["too_long"]
