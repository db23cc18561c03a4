"""What docs/sql.md and docs/python.md tell users to do."""

import csv
import re
import runpy
import sys

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import batchgen
from batchgen.cli import main
from batchgen.cli.sql import command
from tests.support.jobs import ROOT, obj

GUIDE = (ROOT / "docs" / "sql.md").read_text()
COUNTED = re.findall(r"^-- ([\d,]+) prompts?\b.*\n((?:.+\n)*?.*;)$", GUIDE, re.MULTILINE)


def test_the_guides_queries_send_the_model_as_many_prompts_as_it_says(con, model, project):
    assert len(COUNTED) == GUIDE.count(" prompts:") > 0
    model.reply = lambda prompt: '{"liked": true}'
    con.execute("CREATE TABLE reviews AS SELECT range AS id, 'r' || range AS text FROM range(200)")
    for prompts, query in COUNTED:
        activity = batchgen.register(con, "venue", project.job(schema=obj(liked={"type": "boolean"})).file)
        con.execute(query).fetchall()
        assert activity.generated == int(prompts), query


def test_the_guide_has_every_option_of_the_command():
    options = [name for option in command.params for name in option.opts if name.startswith("--")]
    assert [name for name in options if name not in GUIDE] == []


@pytest.fixture
def example(smol, tmp_path, monkeypatch):
    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, str(smol)])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run


@pytest.mark.slow
def test_the_functions_example(example, capsys):
    example("sql_functions.py")
    printed = capsys.readouterr().out
    assert "Copper Kettle" in printed and printed.count("│ ok ") == 4
    assert len(re.findall(r"│ (good|bad) +│ (true|false) +│ ", printed)) == 4


@pytest.mark.slow
def test_the_script_example(smol, monkeypatch):
    monkeypatch.chdir(ROOT)
    documented = (ROOT / "examples" / "sql_reviews.sql").read_text().splitlines()[1].split()[2:]

    result = CliRunner().invoke(main, [*documented, "--set", f"model={smol}"])

    assert result.exit_code == 0, result.stderr
    assert sum(int(row["reviews"]) for row in csv.DictReader(result.stdout.splitlines())) == 9


@pytest.mark.slow
def test_the_generate_example(example):
    answers = example("python_generate.py")["answers"].to_pandas()
    assert answers["_status"].to_dict() == {101: "ok", 102: "ok", 103: "skipped", 104: "ok"}
    assert "kettle" in answers.loc[101, "product"].lower()


@pytest.mark.slow
def test_the_run_example(example, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        example("python_run.py")
    assert "12 rows need 10 prompts" in capsys.readouterr().out
    assert pq.read_table("out/reviews.parquet").num_rows == 12
