"""The operator under real Airflow, which `.ci/install-airflow` puts into an environment of its own."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.jobs import BATCHGEN, ROOT, require_tool

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ONE_AT_A_TIME = {"max_sequences": 1, "max_batch_tokens": 1, "threads": 1}


class Airflow:
    def __init__(self, folder):
        self.python = require_tool(str(ROOT / ".venv" / "airflow" / "bin" / "python"))
        self.dags = folder / "dags"
        self.process = None
        self._folder = folder

    def start(self, dag_file):
        settings = {
            "AIRFLOW_HOME": str(self._folder),
            "AIRFLOW__CORE__DAGS_FOLDER": str(self.dags),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # the default asks the name server
            "AIRFLOW_VAR_BATCHGEN": BATCHGEN,
        }
        # The checkout under test, and its `batchgen` for a task that names no executable.
        settings |= {
            "PYTHONPATH": str(ROOT),
            "PATH": f"{Path(BATCHGEN).parent}{os.pathsep}{os.environ['PATH']}",
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        command = [self.python, "-P", HERE / "driver.py", self.dags / dag_file, self._folder / "report.json"]
        with (self._folder / "airflow.log").open("w") as log:
            self.process = subprocess.Popen(
                command, env=inherited | settings, cwd=self._folder, stdout=log, stderr=log
            )

    def wait_for(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.05)

    def report(self):
        assert self.process.wait(timeout=600) == 0, self.log()
        return json.loads((self._folder / "report.json").read_text())

    def log(self):
        return (self._folder / "airflow.log").read_text()[-5000:]

    def levels_of(self, words):
        """Of the task log's records that hold these words."""
        text = (self._folder / "airflow.log").read_text()
        records = re.findall(r"\[(\w+) *\] (.*)\[airflow\.task\.operators\.", text)
        return [level for level, message in records if words in message]


@pytest.fixture
def airflow(tmp_path):
    airflow = Airflow(tmp_path)
    yield airflow
    if airflow.process and airflow.process.poll() is None:
        for process in [*psutil.Process(airflow.process.pid).children(recursive=True), airflow.process]:
            process.kill()
        airflow.process.wait()


def change(file, **keys):
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | keys, sort_keys=False))


def test_the_operator_imports_nothing_that_batchgen_depends_on(airflow):
    script = (
        "import importlib.util, json, sys, batchgen.integrations.airflow;"
        "print(json.dumps([name for name in sys.modules if name.startswith('batchgen.')]));"
        "assert not any(map(importlib.util.find_spec, ['torch', 'pyarrow', 'duckdb']))"
    )
    home = {"AIRFLOW_HOME": str(airflow.dags.parent)}
    printed = subprocess.check_output([airflow.python, "-P", "-c", script], env=os.environ | home, text=True)
    loaded = {name.removeprefix("batchgen.") for name in json.loads(printed.splitlines()[-1])}
    assert loaded == {"errors", "version", "integrations", "integrations.airflow"}


def test_the_example_is_killed_and_its_retry_resumes(airflow, tiny_model):
    shutil.copytree(ROOT / "examples" / "scheduling", airflow.dags, ignore=shutil.ignore_patterns("out"))
    job, days, count = airflow.dags / "daily.yaml", airflow.dags / "out" / "days", 1500
    reviews = "".join(f"{number},review number {number}\n" for number in range(count))
    (airflow.dags / "incoming" / "2026-01-31.csv").write_text(f"id,text\n{reviews}")
    # The first try crawls, so that it is still at work when the signal comes.
    change(job, model=str(tiny_model), engine=ONE_AT_A_TIME, params={"day": "overridden by the DAG"})

    airflow.start("reviews_dag.py")
    airflow.wait_for(lambda: any(days.glob(".batchgen/daily/answers/[!.]*")))
    change(job, engine={"threads": 1})
    time.sleep(0.7)  # so that it holds answers that it has not saved yet
    airflow.process.terminate()  # as Airflow's supervisor does to a task: its runner calls `on_kill`
    report = airflow.report()

    assert report["tasks"] == {"extract": ["success", 2], "announce": ["success", 1]}, airflow.log()
    (killed,) = report["retried"]
    assert "exited with code 143" in killed["error"]
    saved, summary = killed["summary"]["generated"], report["xcom"]["extract"]
    assert 0 < saved < count
    assert (summary["reused"], summary["generated"]) == (saved, count - saved)
    assert summary["ok"] + summary["truncated"] == count  # the random model writes past `maxLength`

    output = days / "2026-01-31.parquet"
    assert pq.read_table(output)["id"].to_pylist() == list(map(str, range(count)))
    assert report["xcom"]["announce"] == f"{summary['ok']} of {count} reviews are ready in {output}"
    (event,) = report["events"]
    assert (event["uri"], event["extra"]["output"], event["extra"]["rows"]) == (
        "review_facts",
        str(output),
        count,
    )
    assert airflow.levels_of("Loading the model") == ["info", "info"]
    assert airflow.levels_of("Finished answers are saved") == ["warning"]


def test_the_guides_example_and_a_dag_that_follows_its_alias(airflow, project):
    guide = (ROOT / "docs" / "scheduling.md").read_text()
    (example,), (schedule,) = (
        re.findall(r"```python\n(.*?)```", guide, re.DOTALL),
        re.findall("`(schedule=.*)`", guide),
    )
    airflow.dags.mkdir()
    (airflow.dags / "guide.py").write_text(
        f"{example}\nfrom airflow.sdk import AssetAlias\nfollower = DAG('follower', {schedule})\n"
    )
    project.rows([]).job(input=str(project.folder / "in.parquet"), output="out/{{ params.day }}.parquet")
    shutil.copy(project.file, airflow.dags / "daily.yaml")
    airflow.start("guide.py")
    report = airflow.report()
    assert report["xcom"]["load"] == f"Loading {airflow.dags / 'out' / '2026-01-31.parquet'}", airflow.log()


def test_an_assets_uri_is_ascii(airflow):
    script = """if True:
        from collections import defaultdict
        from unittest.mock import Mock
        from batchgen.integrations.airflow import _EVENT_FIGURES, BatchgenOperator
        task, events = BatchgenOperator(task_id="t", job="j"), defaultdict(Mock)
        for output in ("s3://data/day=1/été #1.csv", "/data/été.csv"):
            task._announce(events, dict.fromkeys(_EVENT_FIGURES, output))
            print(events[task.outlets[0]].add.call_args.args[0].uri)
    """
    settings = {"AIRFLOW_HOME": str(airflow.dags.parent), "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output(
        [airflow.python, "-P", "-c", script], env=os.environ | settings, text=True
    )
    assert printed.split()[-2:] == [
        "s3://data/day=1/%C3%A9t%C3%A9%20%231.csv",
        "file:///data/%C3%A9t%C3%A9.csv",
    ]


def test_each_ending_has_its_effect_on_the_task(airflow, project):
    airflow.dags.mkdir()
    shutil.copy(HERE / "endings_dag.py", airflow.dags)
    project.rows([f"row {number}" for number in range(2000)])
    project.job(
        input=str(project.folder / "in.parquet"), params={"note": ""}, prompt="{{ params.note }} {{ text }}"
    )
    shutil.copy(project.file, airflow.dags / "job.yaml")
    shutil.copy(project.job(engine=ONE_AT_A_TIME, output="out/slow.parquet").file, airflow.dags / "slow.yaml")

    airflow.start("endings_dag.py")
    report = airflow.report()

    assert report["tasks"] == {
        "templated": ["success", 1],
        "mapped[0]": ["success", 1],
        "wrong_job": ["failed", 1],
        "wrong_option": ["failed", 1],
        "no_executable": ["failed", 1],
        "failed_rows": ["failed", 1],
        "out_of_time": ["failed", 2],
        "timed_out": ["failed", 1],
    }, airflow.log()

    output, summary = airflow.dags / "out" / "20260131 a.parquet", report["xcom"]["templated"]
    assert (summary["output"], summary["rows"]) == (str(output), 2)
    assert summary["state"] == str(airflow.dags / "templated-state")
    written = json.loads(pq.read_schema(output).metadata[b"batchgen"])
    assert written["job"]["params"] == {"note": "2026-01-31 $(date) '; --fresh"}

    events = {event["task"]: event for event in report["events"]}
    assert set(events) == {"templated", "mapped"}
    assert events["templated"]["uri"] == output.as_uri()
    extra = events["templated"]["extra"]
    assert (events["templated"]["aliases"], extra["ok"] + extra["truncated"]) == (["endings.templated"], 2)

    assert (report["xcom"]["failed_rows"]["exit_code"], report["xcom"]["failed_rows"]["errors"]) == (3, 2000)
    assert [each["task"] for each in report["retried"]] == ["out_of_time"]
    assert "exited with code 75. The time limit passed" in report["retried"][0]["error"]
    assert airflow.levels_of("Did you mean `max_tokens`") == ["error"]
    assert airflow.levels_of("--limit")  # click's own complaint, which is not JSON
    assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(airflow.dags)]
