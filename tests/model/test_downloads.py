"""Downloads from a scripted Hub on loopback, which is busy or drops connections."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.job.sections import ModelSpec
from batchgen.model import checkpoint
from batchgen.model.gguf_file import find_gguf
from tests.support.gguf_files import write_small_gguf

NAME, COMMIT = "scripted/model", "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = urlsplit(self.path).path, self.server
        name = path.rpartition("/")[2]
        if status := hub.fault(path):
            return self.send(status, b"{}")
        if "/resolve/" in path:
            return self.send(200, hub.files[name], cut=name in hub.cut)
        listing = [{"type": "file", "path": n, "size": len(d), "oid": etag(d)} for n, d in hub.files.items()]
        return self.send(
            200, json.dumps(listing if "/tree/" in path else {"id": NAME, "sha": COMMIT}).encode()
        )

    do_HEAD = do_GET

    def send(self, status, data, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "ETag": etag(data), "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if cut else data)

    def log_message(self, *arguments):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
        server.fault, server.cut = lambda path: None, ()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        HfFileSystem.clear_instance_cache()  # each knows one address
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def download(tmp_path):
    found = checkpoint.find_checkpoint(ModelSpec(name=NAME), tmp_path)
    found.weight_files()
    return {file.name: file.read_bytes() for file in found.folder.iterdir()}


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_tried_again(hub, tmp_path, status):
    left = [status] * len(checkpoint.HUB_WAITS)
    hub.fault = lambda path: left.pop() if left and "/api/models/" in path else None
    assert download(tmp_path) == hub.files and not left


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("place", ["/api/", "config.json", "model.safetensors"])
def test_a_hub_that_stays_busy_means_try_again(hub, tmp_path, status, place):
    hub.fault = lambda path: status if place in path else None
    with pytest.raises(Unfinished, match=f"busy \\(HTTP {status}\\)"):
        download(tmp_path)
    hub.fault = lambda path: None
    assert download(tmp_path) == hub.files


@pytest.mark.parametrize("file", ["tokenizer_config.json", "model.safetensors"])
def test_a_download_that_fails_midway_is_never_used_and_is_finished_later(hub, tmp_path, file):
    hub.cut = [file]
    with pytest.raises(BatchgenError, match="cannot download") as raised:
        download(tmp_path)
    assert raised.value.exit_code != 2
    hub.fault = lambda path: 503  # what has arrived must not stand in for the whole
    with pytest.raises(Unfinished):
        download(tmp_path)
    hub.fault, hub.cut = lambda path: None, ()
    assert download(tmp_path) == hub.files


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("place", ["/api/", "a.gguf"])
def test_the_header_of_a_gguf_file_is_tried_again_too(hub, tmp_path, caplog, status, place):
    hub.files = {"a.gguf": write_small_gguf(tmp_path / "a.gguf").read_bytes()}
    found = find_gguf(ModelSpec(name=NAME, file="a.gguf"), tmp_path, None)
    hub.fault = lambda path: status if place in path else None
    with pytest.raises(Unfinished, match=f"busy \\(HTTP {status}\\)"):
        found.json("config.json")
    left = [status] * len(checkpoint.HUB_WAITS)
    hub.fault = lambda path: left.pop() if left and place in path else None
    assert found.json("config.json")["model_type"] == "llama" and not left
    assert "No files matched" not in caplog.text


def test_a_gguf_file_that_the_repository_lacks_is_named(hub, tmp_path):
    with pytest.raises(JobError, match="has no file b.gguf"):
        find_gguf(ModelSpec(name=NAME, file="b.gguf"), tmp_path, None).json("config.json")
