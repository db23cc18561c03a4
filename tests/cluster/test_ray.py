"""Real Ray, on loopback and with usage reporting off."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest

from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from batchgen.store.answers import AnswerStore
from tests.cluster.support import documents
from tests.support.jobs import BATCHGEN, obj, require_tool

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

ENGINE = {"max_sequences": 8, "max_batch_tokens": 64, "threads": 1, "device": "cpu"}
PATIENCE = 180


def expect(project, passages):
    project.job(schema=obj(said={"type": "string", "maxLength": 12}), engine=ENGINE)
    project.rows(documents(passages, 5)).run(None)
    return project.table()


@pytest.fixture
def nodes():
    """A head with no room for a worker, and two nodes with room for one each."""
    from ray.cluster_utils import Cluster

    from batchgen.cluster.session import on_loopback

    # The dashboard's process would contact the clouds' metadata hosts.
    with on_loopback(), patch("ray._private.node.Node.start_api_server"):
        small = {"object_store_memory": 100 << 20}
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
        try:
            yield cluster, [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
        finally:
            cluster.shutdown()


def test_a_cluster_that_loses_a_node_in_mid_job_gives_the_same_output(project, nodes, caplog):
    (cluster, workers), expected = nodes, expect(project, 120)
    assert cluster.address.startswith("127.0.0.1:")
    lost = []

    def watch(summary):
        if not lost and summary.workers and all(0 < each["generated"] < 200 for each in summary.workers):
            lost.append(summary.generated)
            cluster.remove_node(workers[0], allow_graceful=False)

    project.job(cluster={"address": cluster.address, "workers": 2})
    summary = run_job(load_job(project.file), Options(fresh=True, watch=watch))

    assert lost and "was lost" in caplog.text
    assert project.table() == expected
    assert summary.generated == 600 == sum(each["generated"] for each in summary.workers)


def test_a_killed_driver_leaves_no_worker_and_the_job_resumes_without_ray(project):
    expected = expect(project, 600)
    project.job(state="other-state")
    command = [BATCHGEN, "run", project.file, "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as driver:
        try:
            deadline = time.monotonic() + PATIENCE
            while not list(project.folder.glob("other-state/answers/*.parquet")):
                assert driver.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            started = psutil.Process(driver.pid).children(recursive=True)
            workers = [each for each in started if each.name().startswith("ray::Worker")]
        finally:
            driver.kill()
    assert len(workers) == 2 and not psutil.wait_procs(workers, timeout=PATIENCE)[1]
    for process in started:  # Ray's idle agents would stay for another minute
        with suppress(psutil.NoSuchProcess):
            process.kill()

    saved = AnswerStore(project.folder / "other-state").stats().answers
    assert 0 < saved < 3000 and project.run(None).generated == 3000 - saved
    assert project.table() == expected


def test_separate_prefill_gives_the_same_output_when_that_worker_dies(project):
    expected, killed = expect(project, 120), []

    def watch(summary):
        if not killed and summary.generated > 50:
            killed.extend(each["pid"] for each in summary.workers if each["role"] == "prefill")
            os.kill(*killed, signal.SIGKILL)

    project.job(cluster={"workers": 1, "prefill_workers": 1})
    decode, prefill = run_job(load_job(project.file), Options(fresh=True, watch=watch)).workers
    assert project.table() == expected
    assert decode["pages"] > 0 and prefill["restarts"] == 1


def test_a_local_ray_contacts_nothing_beyond_loopback(project):
    """In a network of its own that has only loopback, so that a failure too sends nothing."""
    strace, unshare, ip = map(require_tool, ("strace", "unshare", "ip"))
    alone = [unshare, "--map-root-user", "--net", "sh", "-c", f'{ip} link set lo up && exec "$@"', "-"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespace")
    trace = project.folder / "trace"
    traced = [strace, "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-o", trace]
    command = [*alone, *traced, BATCHGEN, "run", project.rows(["moss"]).file, "--workers", "1", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and json.loads(done.stdout)["workers"][0]["generated"] == 1, done.stderr
    calls = [line for line in trace.read_text().splitlines() if "connect(" in line and "AF_INET" in line]
    assert calls and [line for line in calls if "127.0.0.1" not in line and '"::1"' not in line] == []
