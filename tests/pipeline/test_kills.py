"""`kill -9` at any moment: the real command, on the real model."""

import json
import os
import random
import signal
import subprocess
import time

import pyarrow.parquet as pq
import pytest

from batchgen.store.answers import AnswerStore
from tests.support.jobs import BATCHGEN, Project, obj

pytestmark = pytest.mark.slow

THINGS = ["rain", "sand", "a lake", "toast", "a towel", "soup", "chalk", "fog", "a desert", "the sea"]
MOMENTS = ["starting"] + ["planning"] * 4 + ["loading"] + ["generating"] * 3 + ["committing"] * 4
MOMENTS += ["publishing"] * 4 + ["renaming"] * 3
WINDOWS = {"planning": 0.1, "generating": 0.4, "publishing": 0.03}  # seconds


def kill_at(project, moment, rng, patience):
    """Runs the job until `moment`. Returns whether the signal found it alive."""
    command = [BATCHGEN, "run", project.file, "--log-format", "json"]
    watched = {"committing": project.state / "answers", "renaming": project.output.parent}.get(moment)
    phase = {"committing": "generating", "renaming": "publishing"}.get(moment, moment)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        if moment != "starting":
            for line in process.stderr:
                if json.loads(line).get("phase") == phase:
                    break
        if watched:  # a file under a new name means that one is being written
            known = set(os.listdir(watched))  # noqa: PTH208
            while process.poll() is None and known.issuperset(os.listdir(watched)):  # noqa: PTH208
                time.sleep(0.0002)
            time.sleep(rng.uniform(0, 0.002))
        else:
            time.sleep(patience * rng.uniform(0, WINDOWS.get(moment, 1.0)))
        process.kill()
    return process.returncode == -signal.SIGKILL


def test_twenty_kills_end_in_the_output_of_an_undisturbed_run(tmp_path, smol):
    rng = random.Random(4)
    texts = [f"{rng.choice(THINGS)} on day {n}" for n in range(16 * len(MOMENTS))]
    projects = []
    for name in ("calm", "killed"):
        (tmp_path / name).mkdir()
        schema = obj(wet={"type": "boolean"}, word={"type": "string", "maxLength": 5})
        projects.append(Project(tmp_path / name, smol).job(schema=schema, prompt="Is {{ text }} wet?"))
    calm, killed = projects

    def grow(project, count):
        return project.rows([texts[n % count] for n in range(40_000 + count)])

    grow(calm, len(texts)).run(reply=None)
    expected = dict(
        zip(calm.column("text"), zip(calm.column("wet"), calm.column("word"), strict=True), strict=True)
    )

    count, stored, patience, moments = 4, 0, 1.0, rng.sample(MOMENTS, len(MOMENTS))
    grow(killed, count).run(reply=None)
    while moments:
        moment, previous, count = moments[-1], killed.table(), count + 7
        assert count < len(texts), "too many runs finished before their kill"
        grow(killed, count)
        if moment in ("publishing", "renaming"):  # the same work in this process, which has the model loaded
            killed.job(output="out/other.parquet").run(reply=None)
            killed.job(output="out/answers.parquet")
        if kill_at(killed, moment, rng, patience):
            patience, moments = 1.0, moments[:-1]
        else:  # the run was quicker, so the same moment is tried sooner
            patience /= 4

        table = pq.read_table(killed.output)  # whole, and either the previous output or the new one
        assert table.equals(previous) or table["id"].to_pylist() == list(range(40_000 + count))
        for row in table.slice(0, count).to_pylist():
            assert (row["wet"], row["word"]) == expected[row["text"]]
        now = AnswerStore(killed.state).stats().answers
        assert now >= stored
        stored = now

    done = grow(killed, len(texts)).command("run", "--json")
    assert json.loads(done.stdout)["generated"] == len(texts) - stored
    assert killed.table().equals(calm.table())
    leftovers = {path.name for path in killed.output.parent.iterdir()} - {"answers.parquet", "other.parquet"}
    assert all(name == ".batchgen" or name.endswith(".lock") for name in leftovers), leftovers
    assert not list(killed.state.glob("scratch/*"))
