"""Against a real S3 server, SeaweedFS, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyarrow import fs
from pyiceberg.catalog.sql import SqlCatalog

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.io.sources.opening import source_stamp
from batchgen.io.specs import InputSpec
from tests.io.support import ROOT, awkward_table, publish, read, sink, source, start, whole

WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / ".venv" / "tools" / "bin")
OLD, NEW = pa.table({"text": ["old"] * 5}), pa.table({"text": ["new"] * 3})

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        WEED is None, reason="needs `weed`: micromamba create -p .venv/tools -c conda-forge seaweedfs"
    ),
]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    users = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": "secret"}], "actions": actions}
        for name, actions in {"key": ["Admin"], "writer": ["List", "Write"]}.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": users}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
    }
    options |= {"s3": "true", "master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 50}
    options |= {"s3.port.iceberg": 0, "master.peers": "none"}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        command = [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        settings = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "REGION": "us-east-1"}
        settings |= {"ENDPOINT_URL": endpoint, "EC2_METADATA_DISABLED": "true"}
        settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        try:
            wait_for(endpoint, process, folder / "log")
            files = fs.S3FileSystem(
                endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
            )
            files.create_dir("data")
            yield files
        finally:
            process.kill()
            process.wait()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def wait_for(endpoint, process, log):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(1200):
        try:
            opener.open(f"{endpoint}/healthz", timeout=5).close()
        except OSError:
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        else:
            return
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()}")


def put(server, key, text):
    with server.open_output_stream(f"data/{key}") as file:
        file.write(text.encode())


def staged(server, folder):
    infos = server.get_file_info(fs.FileSelector(f"data/{folder}", recursive=True))
    return [info.path for info in infos if info.is_file and "batchgen-tmp" in info.path]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.csv", "a.jsonl", "parts/"])
def test_each_output_is_replaced_recorded_and_read_back(server, tmp_path, name):
    spec = {"path": f"s3://data/each/{name}", "rows_per_part": 2}
    target = sink(tmp_path, spec)
    assert (target.exists(), target.stamp(), target.metadata()) == (False, None, None)
    first = publish(tmp_path, spec, OLD, {"run": 1}).stamp()
    assert target.stamp() == first and read(tmp_path, spec["path"]).equals(OLD)
    publish(tmp_path, spec, NEW, {"run": 2})
    assert target.stamp() not in (first, None) and target.metadata() == {"run": 2}
    assert read(tmp_path, spec["path"]).equals(NEW)
    assert target.beside("limit").name.replace(".limit", "") == spec["path"] != target.beside("limit").name
    assert not staged(server, "each")


def test_types_and_values_are_unchanged(server, tmp_path):
    publish(tmp_path, "s3://data/types/a b+é.parquet", awkward_table())
    assert read(tmp_path, "s3://data/types/a b+é.parquet").equals(awkward_table())


def test_folders_globs_partitions_and_the_jobs_own_output(server, tmp_path):
    put(server, "in/day=2/b.csv", "id\n008\n")
    put(server, "in/day=1/a.csv", "id\n007\n")
    put(server, "in/_temporary/a.csv", "id\nhidden\n")
    own = publish(tmp_path, "s3://data/in/out.csv", NEW).paths
    for path in ("in", "in/", "in/*/*.csv", "in/**/*.csv", "in/day=?"):
        found = read(tmp_path, f"s3://data/{path}", exclude=own)
        assert found.to_pydict() == {"id": ["007", "008"], "day": [1, 2]}, path


def test_a_changed_object_is_noticed(server, tmp_path):
    def stamp():
        return source_stamp(InputSpec(path="s3://data/change/"), base=tmp_path, params={})

    put(server, "change/a.csv", "id\n1\n")
    opened, first = source(tmp_path, "s3://data/change/"), stamp()
    assert stamp() == first and whole(opened).num_rows == 1
    put(server, "change/a.csv", "id\n1\n2\n")
    assert stamp() != first
    with pytest.raises(BatchgenError, match="s3://data/change/a.csv changed during the run"):
        whole(opened)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit(9)"])
def test_an_upload_that_is_cut_short_keeps_the_previous_output(server, tmp_path, ending):
    code = f"""
        import os, shutil
        def half(source, target, size):
            target.write(source.read(6 << 20))
            {ending}
        shutil.copyfileobj = half
        table = pa.table({{"text": [os.urandom(12 << 20)]}})
        sink(Path(args[0]), "s3://data/cut/a.arrow").publish(table.schema, table.to_batches(), {{}})
    """
    publish(tmp_path, "s3://data/cut/a.arrow", OLD)
    stopped = start(code, tmp_path)
    assert stopped.communicate() and abs(stopped.returncode) == 9
    assert read(tmp_path, "s3://data/cut/a.arrow").equals(OLD)
    publish(tmp_path, "s3://data/cut/a.arrow", NEW)
    assert not staged(server, "cut")


def test_a_folder_that_was_left_half_replaced_is_not_read(server, tmp_path):
    spec = {"path": "s3://data/half/out/", "rows_per_part": 2}
    target = publish(tmp_path, spec, OLD)

    class FailsAfterOneMove:
        def __getattr__(self, name):
            return getattr(server, name)

        def move(self, source, destination):
            server.move(source, destination)
            raise OSError("the connection was lost")

    target._files = FailsAfterOneMove()
    with pytest.raises(BatchgenError, match="connection was lost"):
        target.publish(NEW.schema, NEW.to_batches(), {})
    assert {Path(key).suffix for key in staged(server, "half")} == {".tmp"}
    for path in ("half/out/", "half/**/*.parquet"):
        with pytest.raises(BatchgenError, match="s3://data/half/out may hold parts of two outputs"):
            read(tmp_path, f"s3://data/{path}")
    put(server, "half/in.csv", "id\n1\n")
    assert read(tmp_path, "s3://data/half/", exclude=target.paths).num_rows == 1
    publish(tmp_path, spec, NEW)
    assert read(tmp_path, spec["path"]).equals(NEW)


def test_a_file_too_large_to_copy_is_refused_and_the_old_one_kept(server, tmp_path, monkeypatch):
    publish(tmp_path, "s3://data/large/a.csv", NEW)
    monkeypatch.setattr("batchgen.io.sinks.remote_sink.LARGEST_COPY", 10)
    with pytest.raises(JobError, match="over the 5 GB.*write parts"):
        publish(tmp_path, "s3://data/large/a.csv", OLD)
    assert read(tmp_path, "s3://data/large/a.csv").equals(NEW) and not staged(server, "large")


def test_refusals_say_what_to_check(server, tmp_path, monkeypatch):
    put(server, "theirs/notes.txt", "mine")
    with pytest.raises(JobError, match="s3://data/nothing.csv does not exist"):
        source(tmp_path, "s3://data/nothing.csv")
    with pytest.raises(JobError, match="holds notes.txt"):
        sink(tmp_path, "s3://data/theirs/").check(NEW.schema)
    with sink(tmp_path, "s3://data/a.csv").lock(), pytest.raises(Unfinished, match=f"process {os.getpid()}"):
        publish(tmp_path, "s3://data/a.csv", NEW)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(JobError, match="credentials"):
        source(tmp_path, "s3://data/theirs/")
    with pytest.raises(JobError, match="credentials"):
        sink(tmp_path, "s3://data/a.csv").check(NEW.schema)


def test_the_jobs_endpoint_wins_and_a_server_that_is_down_is_worth_a_retry(server, tmp_path):
    with pytest.raises(BatchgenError, match="Cannot list s3://data/a.csv") as caught:
        source(tmp_path, {"path": "s3://data/a.csv", "endpoint": f"http://127.0.0.1:{free_ports(1)[0]}"})
    assert caught.value.exit_code == 1


def test_a_key_with_brackets_is_not_a_glob(server, tmp_path):
    put(server, "odd [2]/a[1].csv", "id\n1\n")
    put(server, "odd [2]/a1.csv", "id\n2\n")
    for path, ids in [("a[1].csv", ["1"]), ("", ["2", "1"]), ("*.csv", ["2", "1"]), ("a[0-9].csv", ["2"])]:
        assert read(tmp_path, f"s3://data/odd [2]/{path}")["id"].to_pylist() == ids, path


def test_workbooks_and_lake_tables(server, tmp_path):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    publish(tmp_path, "s3://data/lake.xlsx", NEW)
    for table in (OLD, NEW):
        options = {"allow_http": "true"}
        write_deltalake("s3://data/lake/delta", table, mode="overwrite", storage_options=options)
    catalog = SqlCatalog(
        "test", uri="sqlite://", warehouse="s3://data", **{"s3.endpoint": endpoint, "s3.region": "us-east-1"}
    )
    catalog.create_namespace("lake")
    iceberg = catalog.create_table("lake.iceberg", OLD.schema)
    iceberg.append(OLD)
    iceberg.overwrite(NEW)
    for path in ("lake.xlsx", "lake/delta/", "lake/iceberg"):
        assert read(tmp_path, f"s3://data/{path}").to_pylist() == NEW.to_pylist(), path
    for path in ("lake/", "lake/delta/*.parquet", "lake/iceberg/data/"):
        with pytest.raises(JobError, match="s3://data/lake/.* keeps deleted"):
            source(tmp_path, f"s3://data/{path}")


def test_a_part_that_may_not_be_read_names_the_refusal(server, tmp_path, monkeypatch):
    publish(tmp_path, "s3://data/denied/out/", NEW)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "writer")
    with pytest.raises(
        JobError, match="Cannot read s3://data/denied/out/part-00000.parquet: .*ACCESS_DENIED"
    ):
        sink(tmp_path, "s3://data/denied/out/").check(NEW.schema)


def test_documents(server, tmp_path):
    put(server, "letters/a.md", "# One")
    put(server, "letters/old/b.html", "<p>Two</p>")
    put(server, "letters/c.pdf", "no PDF")
    rows = read(tmp_path, {"path": "s3://data/letters/", "format": "documents"}).to_pylist()
    assert [row["text"] for row in rows] == ["# One", None, "Two"]
    assert rows[1]["_error"].startswith("s3://data/letters/c.pdf is damaged")
