"""The installed command: its streams, exit codes and signals."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from click.testing import CliRunner

from batchgen.cli import main
from batchgen.cli.progress import Pace
from batchgen.summary import Summary
from batchgen.text.durations import parse_duration
from tests.support.jobs import BATCHGEN, ROOT, obj

SUMMARY_KEYS = {
    *(
        "rows",
        "generated",
        "reused",
        "ok",
        "truncated",
        "skipped",
        "errors",
        "prompt_tokens",
        "computed_tokens",
    ),
    *("output_tokens", "forced_tokens", "load_seconds", "run_seconds", "kernels", "output"),
}
HEAVY = {"torch", "transformers", "pyarrow", "duckdb", "pydantic", "numpy", "ray", "triton"}


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "batchgen", *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    return set(re.findall(r"\| +(\w+)$", done.stderr, re.M))


@pytest.fixture
def job(project):
    return project.job(schema=obj(wet={"type": "boolean"})).rows(["rain", "sand", "rain"])


def test_json_is_alone_on_standard_output(job):
    done = invoke("run", job.file, "--json")
    summary = json.loads(done.stdout)
    assert done.exit_code == 0 and summary.keys() >= SUMMARY_KEYS
    assert (summary["rows"], summary["generated"]) == (3, 2) and summary["kernels"].startswith("cpu")
    assert "3 rows in" in done.stderr


def test_a_wrong_job_exits_2_with_no_traceback(job):
    done = job.job(promt="x").command("run", "--json")
    assert done.returncode == 2 and "Did you mean `prompt`" in done.stderr and "Traceback" not in done.stderr
    assert json.loads(done.stdout)["exit_code"] == 2


def test_too_many_failures_exit_3_with_the_output_written(job):
    job.job(prompt="{{ 1 // (text | length - 4) }}").rows(["rain", "ice"])
    assert invoke("run", job.file).exit_code == 3 and job.column("_status") == ["error", "ok"]
    assert invoke("run", job.file, "--fresh", "--set", "max_error_rate=0.5").exit_code == 0


def test_max_time_exits_75(job):
    done = invoke("run", job.file, "--max-time", "0s", "--json")
    assert done.exit_code == json.loads(done.stdout)["exit_code"] == 75
    assert invoke("run", job.file, "--max-time", "soon").exit_code == 2
    assert [parse_duration(text) for text in ("45", "90m", "1h30m", "1.5H")] == [45, 5400, 5400, 5400]


def test_status_and_gc(job):
    assert "0 of 3" in invoke("status", job.file).stdout
    invoke("run", job.file)
    assert json.loads(invoke("status", job.file, "--json").stdout)["answered_rows"] == 3
    job.rows(["rain"])
    assert "1 of the 2 answers" in invoke("gc", job.file).stdout
    assert "Dropped 1 of the 2" in invoke("gc", job.file, "--yes").stdout
    assert "0 of the 1 answers" in invoke("gc", job.file).stdout


def test_row_text_cannot_drive_the_terminal(job):
    done = invoke("run", job.job(key="text", prompt="{{ text / 2 }}").rows(["\x1b]0;title\x07"]).file)
    assert "\\x1b]0;title" in done.stderr and "\x1b" not in done.stderr


def test_nothing_heavy_is_imported_before_it_is_needed(job):
    assert "click" in (modules := imported_by("--help")) and not modules & HEAVY
    assert "torch" not in imported_by("plan", job.file)
    assert imported_by("run", job.file) & {"torch", "transformers", "ray", "triton"} == {"torch"}
    assert "torch" not in imported_by("run", job.rows(["sand", "rain"]).file)


def test_a_terminal_gets_a_live_bar(job):
    job.job(schema=None, regex="[a-z]{300}", engine={"max_sequences": 1}).rows(list("abcdefgh"))
    leader, follower = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([BATCHGEN, "run", job.file], stderr=follower, env=environment) as process:
        os.close(follower)
        screen = b""
        with suppress(OSError):  # how a terminal reports that its writer has gone
            while piece := os.read(leader, 65536):
                screen += piece
    os.close(leader)
    assert process.returncode == 0 and "━" in screen.decode() and b"8 rows in" in screen
    assert {len(text) for text in job.table()["result"].to_pylist()} == {300}


def test_progress_gives_speed_saving_and_time_left():
    pace, summary = Pace(), Summary(rows=100, rows_done=10, remaining=90)
    assert pace.describe(summary, 0) == "10/100 rows"
    summary = Summary(
        rows=100, rows_done=40, remaining=60, prompt_tokens=900, output_tokens=100, computed_tokens=250
    )
    assert pace.describe(summary, 60) == "40/100 rows, 0.5 rows/s, 75% of tokens saved, 2m00s left"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(job, number):
    job.job(schema=None, regex="[a-z]{40}", engine={"max_sequences": 2}).rows([str(n) for n in range(5000)])
    with subprocess.Popen([BATCHGEN, "run", job.file, "--json"], stdout=subprocess.PIPE) as process:
        while not list(job.state.glob("answers/*.parquet")):
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.3)
        process.send_signal(number)
        summary = json.loads(process.stdout.read())
    assert process.returncode == summary["exit_code"] == 128 + number
    saved = json.loads(invoke("status", job.file, "--json").stdout)["answered_rows"]
    assert 0 < summary["generated"] - 2 <= saved <= summary["generated"]  # one step's may be in hand


@pytest.mark.parametrize("name", sorted(main.commands))
def test_every_command_and_option_is_documented(name):
    manual = (ROOT / "docs" / "commands.md").read_text()
    options = [
        max(param.opts, key=len) for param in main.commands[name].params if param.opts[0].startswith("-")
    ]
    assert [word for word in (f"batchgen {name}", *options) if word not in manual] == []
    assert "Example" in invoke(name, "--help").stdout
