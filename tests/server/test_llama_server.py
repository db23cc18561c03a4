"""llama.cpp's real server, with the tiny random model: only the constraint can make its answers valid."""

import re
import socket
import subprocess
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from batchgen.errors import JobError, Unfinished
from batchgen.server import sending
from batchgen.server.client import Client
from tests.support.gguf_files import Type, write_gguf
from tests.support.jobs import obj, require_tool

pytestmark = pytest.mark.slow

KEY = "a-key-for-this-test-only"
SCHEMA = obj(
    kind={"enum": ["pub", "cafe"]},
    name={"type": "string", "pattern": r"^\w{1,6}$"},
    stars={"type": "integer", "minimum": 1, "maximum": 5},
    liked={"type": "boolean"},
) | {"required": ["kind", "name", "stars"]}


@contextmanager
def llama_server(file):
    """Yields its process and a job's `model`, before it has loaded."""
    program = require_tool("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --alias tiny --api-key {KEY} -c 2048 -np 2 -t 1 --offline"
    with file.with_suffix(".log").open("ab") as log:
        process = subprocess.Popen([program, "-m", file, *options.split()], stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with socket.socket() as client:
                if not client.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.05)
        url = f"http://127.0.0.1:{port}/v1"
        yield process, {"name": "tiny", "server": url, "api_key_env": "LLAMA_KEY", "concurrency": 2}
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def gguf_file(tiny_model, tmp_path_factory):
    return write_gguf(
        tiny_model,
        tmp_path_factory.mktemp("gguf") / "tiny.gguf",
        Type.Q8_0,
        lambda writer: writer.add_add_bos_token(False),
        "smollm",
    )


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)


def test_each_form_is_valid(project, gguf_file, monkeypatch, caplog):
    with llama_server(gguf_file) as (_, model):
        summary = project.job(model=model, schema=SCHEMA, confidence=True, max_tokens=400).run(None)
        assert (summary.ok, summary.retries) == (3, 0), project.column("_error")
        for row in project.table().to_pylist():
            assert row["kind"] in ("pub", "cafe") and len(row["name"]) <= 6 and 1 <= row["stars"] <= 5
            assert 0 < row["_confidence"]["kind"] <= 1

        assert project.job(schema=None, confidence=None, choices=["red", "green"]).run(None).ok == 3
        assert project.job(choices=None, regex=r"[a-c]{2}-\d{3}").run(None).ok == 3
        assert all(re.fullmatch(r"[a-c]{2}-\d{3}", each) for each in project.column("result"))
        assert "refuses" not in caplog.text

        long_text = obj(said={"type": "string", "pattern": "^[a-z]{300,400}$"})
        assert project.job(regex=None, schema=long_text, max_tokens=60).run(None).truncated == 3

        project.rows(["red", "q z " * 2000]).job(schema=SCHEMA, max_tokens=400).run(None)
        assert project.column("_status") == ["ok", "error"]
        assert "too long for the server" in project.column("_error")[1]

        monkeypatch.setenv("LLAMA_KEY", "wrong")
        with pytest.raises(JobError, match="refuses the key in LLAMA_KEY"):
            project.run(None, fresh=True)


def test_a_run_resumes_after_the_server_is_killed(project, gguf_file, monkeypatch):
    project.rows([f"row {number}" for number in range(16)]).job(schema=SCHEMA, max_tokens=400)
    complete, replies = Client.complete, []
    with llama_server(gguf_file) as (process, model), pytest.raises(Unfinished, match="has failed for"):

        async def kill_part_way(client, body):
            replies.append(reply := await complete(client, body))
            if len(replies) == 6:
                monkeypatch.setattr(sending, "PATIENCE_SECONDS", 0.5)
                process.kill()
                process.wait()
            return reply

        with patch.object(Client, "complete", kill_part_way):
            project.job(model=model).run(None)
    with llama_server(gguf_file) as (_, model):
        summary = project.job(model=model).run(None)
    assert summary.ok == 16 and 3 <= summary.reused < 16
