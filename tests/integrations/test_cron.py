"""batchgen as cron runs it: no environment, no terminal, another working folder, and output sent by mail."""

import json
import os
import shlex
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest
import yaml
from filelock import FileLock

from tests.support.jobs import BATCHGEN, ROOT


class Nightly:
    """The example, installed in a folder as its crontab asks."""

    def __init__(self, folder, model):
        self.home = folder / "café reviews"
        shutil.copytree(ROOT / "examples" / "scheduling", self.home, ignore=shutil.ignore_patterns("out"))
        self.elsewhere = folder / "elsewhere"
        self.elsewhere.mkdir()
        self.output = self.home / "out" / "reviews.parquet"
        job = self.home / "nightly.yaml"
        job.write_text(job.read_text().replace(yaml.safe_load(job.read_text())["model"], str(model)))

    def run(self):
        (line,) = [line for line in (self.home / "crontab").read_text().splitlines() if line[0] != "#"]
        assert "%" not in line, "cron would read it as the end of the command"
        command = line.split(maxsplit=5)[5].replace("/opt/batchgen/bin/batchgen", shlex.quote(BATCHGEN))
        result = subprocess.run(
            ["/bin/sh", "-c", command.replace("/srv/reviews", shlex.quote(str(self.home)))],
            env={},
            cwd=self.elsewhere,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            encoding="utf-8",
            timeout=600,
        )
        assert not any(self.elsewhere.iterdir())
        return result.returncode, result.stdout

    def last_summary(self):
        (note,) = (self.home / "out" / ".batchgen" / "nightly" / "notes").glob("run%20*")
        return json.loads(note.read_text())["summary"]


@pytest.mark.slow
def test_the_crontab_line_answers_only_new_reviews_and_says_nothing(tmp_path, smol):
    nightly = Nightly(tmp_path, smol)
    second_day = nightly.home / "incoming" / "2026-01-31.csv"
    held_back = second_day.rename(tmp_path / "later.csv")

    assert nightly.run() == (0, "")
    first = pq.read_table(nightly.output).to_pylist()
    assert [row["_status"] for row in first] == ["ok"] * 4
    assert "Lamplighter" in first[0]["venue"]

    held_back.rename(second_day)
    assert nightly.run() == (0, "")
    rows, summary = pq.read_table(nightly.output).to_pylist(), nightly.last_summary()
    assert rows[:4] == first
    assert [row["id"] for row in rows[4:]] == ["105", "106", "107"]
    assert (summary["generated"], summary["reused"]) == (2, 5)  # one of the new reviews repeats an old one

    written = nightly.output.stat().st_mtime_ns
    assert nightly.run() == (0, "")
    assert nightly.output.stat().st_mtime_ns == written


def test_the_crontab_line_speaks_up_when_last_night_is_still_running(tmp_path, tiny_model):
    nightly = Nightly(tmp_path, tiny_model)
    with FileLock(nightly.output.parent / ".batchgen" / "reviews.parquet.lock"):
        code, mail = nightly.run()
    assert code == 75
    assert mail.count("\n") == 1 and f"{nightly.output} is in use" in mail


def test_the_crontab_line_speaks_up_when_the_input_is_gone(tmp_path, tiny_model):
    nightly = Nightly(tmp_path, tiny_model)
    shutil.rmtree(nightly.home / "incoming")
    code, mail = nightly.run()
    assert code == 2
    assert mail.startswith("Error: ") and "incoming" in mail and "Traceback" not in mail


# Stands for whatever libraries say in the middle of a run: a warning, a log record, and one from a library
# that gives its logger a handler of its own, as huggingface_hub and torch do.
NOISE = """
import logging, sys, warnings

def once(event, arguments, done=[]):
    if event == "import" and arguments[0] == "torch" and not done:
        done.append(True)
        warnings.warn("first noise\\non two lines")
        logging.getLogger("some.library").warning("second noise")
        from huggingface_hub.utils import logging as hub_logging
        hub_logging.get_logger("huggingface_hub.some_module").warning("third noise")

sys.addaudithook(once)
"""


def records(result):
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert lines and all({"time", "level", "message"} <= set(line) for line in lines)
    return lines


def test_json_logs_take_in_what_libraries_say(project):
    (project.folder / "sitecustomize.py").write_text(NOISE)
    noisy = os.environ | {"PYTHONPATH": str(project.folder)}
    result = project.rows(["one", "two"]).command("run", "--log-format", "json", env=noisy)

    assert (result.returncode, result.stdout) == (0, "")
    lines = records(result)
    for noise in ("first noise", "second noise", "third noise"):
        assert [line["level"] for line in lines if noise in line["message"]] == ["warning"]
    assert {"planning", "generating"} <= {line.get("phase") for line in lines}
    assert (lines[-1]["phase"], lines[-1]["ok"] + lines[-1]["truncated"], lines[-1]["output"]) == (
        "done",
        2,
        str(project.output),
    )


def test_quiet_json_logs_hold_only_what_went_wrong(project):
    project.rows(["one", "two"]).job(prompt="{{ text ~ 1 // 0 }}")
    result = project.command("run", "--log-format", "json", "--quiet")
    assert (result.returncode, result.stdout) == (3, "")
    lines = records(result)
    assert {line["level"] for line in lines} == {"warning", "error"}
    assert "max_error_rate" in lines[-1]["message"]


def test_a_message_of_several_lines_is_one_json_line(project):
    result = project.job(max_token=5, temperatur=1).command("run", "--log-format", "json", "--json")
    (line,) = records(result)
    assert line["level"] == "error" and line["message"].count("\n") == 1
    assert json.loads(result.stdout)["exit_code"] == result.returncode == 2
