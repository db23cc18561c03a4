"""The names, arguments, flags, job keys and exit codes of a release stay."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import batchgen
from tests.release.kinds import JOB, RELEASES, command, copy_model
from tests.release.surface import broken
from tests.support.jobs import BATCHGEN, ROOT


@pytest.fixture(scope="module")
def surface():
    return json.loads(subprocess.check_output([sys.executable, "-m", "tests.release.surface"], cwd=ROOT))


@pytest.mark.xdist_group("surface")
@pytest.mark.parametrize("part", ["names", "commands", "job"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_all_that_a_release_offered_is_still_offered(surface, release, part):
    released = json.loads((release / "surface.json").read_text(encoding="utf-8"))
    assert list(broken(released[part], surface[part])) == []


@pytest.mark.parametrize(
    ("now", "problems"),
    [
        ({"a": {"required": False, "choices": [1, 2]}, "b": {"required": False}}, []),
        ({}, ["/arguments/a is gone"]),
        ({"a": {"required": True, "choices": [1]}}, ["/arguments/a/required was False, and is True"]),
        ({"a": {"required": False, "choices": [2]}}, ["/arguments/a/choices has lost 1"]),
        (
            {"a": {"required": False, "choices": [1]}, "b": {"required": True}},
            ["/arguments/b is new and required"],
        ),
    ],
)
def test_only_optional_additions_are_allowed(now, problems):
    released = {"a": {"required": False, "choices": [1]}}
    assert list(broken({"arguments": released}, {"arguments": now})) == problems


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ({"model": "m"}, {"model": {"name": "m"}}),
        ({"model": {"name": "m", "dtype": "bf16"}}, {"model": {"name": "m", "dtype": "bfloat16"}}),
        ({"input": "a.csv"}, {"input": {"path": "a.csv"}}),
        ({"output": "a.csv"}, {"output": {"path": "a.csv"}}),
        ({"keep": ["id"]}, {"keep": {"id": "id"}}),
        ({"engine": {"speculate": False}}, {"engine": {"speculate": "off"}}),
        ({"engine": {"speculate": {"model": "m"}}}, {"engine": {"speculate": "m"}}),
        ({"engine": {"kv_cache": "2GB"}}, {"engine": {"kv_cache": 2_000_000_000}}),
    ],
)
def test_a_key_keeps_its_other_spelling(short, full):
    assert batchgen.Job(**JOB | short).as_json() == batchgen.Job(**JOB | full).as_json()


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["--set=on_overflow=truncate"], 0),
        (["--set=state=in.csv/state"], 1),
        (["--set=sytem=x"], 2),
        (["--no-such-flag"], 2),
        (["--set=max_error_rate=0"], 3),
        (["--max-time=0.001s"], 75),
    ],
)
def test_exit_codes(options, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_model()
    Path("in.csv").write_text("text\n" + "far too long " * 2000)
    Path("job.yaml").write_text(json.dumps(JOB | {"input": "in.csv", "output": "out.csv", "choices": ["a"]}))
    done = command("run", "job.yaml", *options)
    assert done.exit_code == code, done.stderr
    assert "unexpected" not in done.stderr


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_exit_codes_after_a_signal(stop, code):
    with subprocess.Popen([BATCHGEN, "sql"], stdin=subprocess.PIPE) as process:
        process.stdin.write(b" " * (1 << 21))  # more than a pipe holds, so the command has begun to read
        process.stdin.flush()
        process.send_signal(stop)
    assert process.returncode == code
