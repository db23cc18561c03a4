"""The driver and real workers, with no Ray between them."""

import json
import subprocess
import sys

import pytest

from batchgen.cluster import driver, worker
from batchgen.cluster import pool as pool
from batchgen.cluster.allocation import Machine, allocate
from batchgen.engine.scheduler import Scheduler
from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.job.file import load_job
from tests.cluster.support import InProcess, documents, run_on
from tests.support.jobs import ROOT, echo, obj
from tests.support.scripted import last_user_turn

ENGINE = {"max_sequences": 16, "max_batch_tokens": 128, "threads": 1}


@pytest.fixture(autouse=True)
def one_step_a_call(monkeypatch):
    """So that no outcome depends on the clock."""
    monkeypatch.setattr(worker, "CALL_SECONDS", 0)
    monkeypatch.setattr(worker, "SHORTEST_CALL_SECONDS", 0)
    monkeypatch.setattr(driver, "LATECOMER_SECONDS", 600)


@pytest.fixture
def docqa(project):
    """A job of the tiny model, with its output and summary from one process."""
    project.job(schema=obj(said={"type": "string", "maxLength": 6}), engine=ENGINE).rows(documents(40, 5))
    project.alone = project.run(None)
    project.expected = project.table()
    return project


def numbered(project, count):
    return project.job(engine=ENGINE).rows([f"row {n}" for n in range(count)])


def killer(method, *at):
    """Kills whichever process is about to run the `at`th calls of `method`."""
    seen = []

    def before(process, called, arguments):
        if called == method:
            seen.append(process)
            process.dead |= len(seen) in at

    return before


def crash_on(*texts):
    def reply(prompt):
        if last_user_turn(prompt) in texts:
            raise ZeroDivisionError("a bad row")
        return echo(prompt)

    return reply


@pytest.mark.parametrize("seed", range(3))
def test_four_workers_give_the_same_output_for_about_the_same_tokens(docqa, seed):
    summary = run_on(docqa, InProcess(seed=seed), 4, fresh=True)
    assert docqa.table().equals(docqa.expected)
    assert summary.computed_tokens < 1.1 * docqa.alone.computed_tokens
    for name in ("generated", "prompt_tokens", "output_tokens", "forced_tokens", "kernels"):
        assert summary[name] == docqa.alone[name]
    assert all(each["generated"] > 20 for each in summary.workers)
    assert sum(each["computed_tokens"] for each in summary.workers) == summary.computed_tokens


def test_the_model_loads_once_and_the_engine_stays_full_across_units(project, monkeypatch):
    running, loads, schedule = [], [], Scheduler.schedule

    def before(process, method, arguments):
        loads.extend([method] * (method == "load"))

    def counted(scheduler):
        running.append(len(scheduler.running) + len(scheduler.waiting))
        return schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", counted)
    run_on(numbered(project, 200), InProcess(before), 1, reply=echo)
    assert len(loads) == 1
    assert set(running[1 : len(running) * 3 // 4]) == {16}


def test_rows_that_a_slow_worker_has_not_begun_go_to_another(project):
    backend = InProcess(speeds=[1, 8])
    project.job(engine={"max_batch_tokens": 32}).rows([f"row {n} of the table" for n in range(120)])
    summary = run_on(project, backend, 2, reply=echo)
    assert summary.generated == 120 and summary.workers[1]["generated"] > 75
    assert project.column("said") == project.column("text")


def test_a_worker_that_hangs_is_overtaken(project, monkeypatch):
    def before(process, method, arguments):
        process.frozen = method == "work" and process.number == 0

    monkeypatch.setattr(driver, "STRAGGLER_SECONDS", 0)
    summary = run_on(numbered(project, 100), InProcess(before), 2, reply=echo)
    assert [each["generated"] for each in summary.workers] == [0, 100]
    assert project.column("said") == project.column("text")


def test_a_row_that_two_workers_answer_counts_once(project, monkeypatch):
    monkeypatch.setattr(driver, "STRAGGLER_SECONDS", 0)
    summary = run_on(numbered(project, 90), InProcess(), 3, reply=echo)
    assert (summary.generated, summary.remaining) == (90, 0)
    assert project.column("said") == project.column("text")


@pytest.mark.parametrize("at", [(1,), (40, 90), (30, 31, 33, 60)])
def test_killed_workers_cost_only_the_rows_that_they_held(docqa, at):
    summary = run_on(docqa, InProcess(killer("work", *at)), 2, fresh=True)
    assert docqa.table().equals(docqa.expected)
    assert summary.generated == 200
    assert sum(each["restarts"] for each in summary.workers) == len(at)
    assert summary.computed_tokens < (1.1 + 0.1 * len(at)) * docqa.alone.computed_tokens


@pytest.mark.parametrize("workers", [1, 3])
def test_rows_that_crash_workers_become_errors(project, workers):
    backend = InProcess()
    summary = run_on(numbered(project, 80), backend, workers, reply=crash_on("row 7", "row 50"))
    failed = {row["text"]: row["_error"] for row in project.table().to_pylist() if row["_status"] != "ok"}
    assert failed.keys() == {"row 7", "row 50"}
    assert all("the last two alone: a bad row" in error for error in failed.values())
    assert summary.generated == 78 and len(backend.processes) <= workers + 10

    assert project.run().generated == 0
    assert project.run(retry_errors=True).generated == 2


def test_workers_that_crash_on_everything_end_the_run_and_condemn_no_row(project):
    with pytest.raises(BatchgenError, match="no answer in between"):
        run_on(numbered(project, 60), InProcess(), 1, reply=crash_on(*(f"row {n}" for n in range(60))))
    assert project.run().ok == 60


def test_a_worker_that_cannot_load_is_left_out_and_with_none_the_run_fails(project, caplog):
    def before(process, method, arguments):
        process.dead |= method == "load" and process.number != healthy

    healthy = None
    with pytest.raises(BatchgenError, match="Every worker failed to load the model 3 times"):
        run_on(numbered(project, 30), InProcess(before), 2, reply=echo)
    healthy = 1
    assert run_on(project, InProcess(before), 2, reply=echo).ok == 30
    assert "Worker 0 failed to load the model" in caplog.text


def test_a_cluster_with_no_room_is_reported_and_then_given_up(project, monkeypatch, caplog):
    class Full(InProcess):
        def finished(self, calls, timeout):
            return []

    monkeypatch.setattr(pool, "MENTION_WAIT_SECONDS", 0)
    monkeypatch.setattr(pool, "LONGEST_WAIT_SECONDS", 0.05)
    with pytest.raises(Unfinished, match="no room for a worker with 1 core"):
        run_on(numbered(project, 3), Full(), 2)
    assert "make room for 2 of 2 workers" in caplog.text


def test_a_wrong_setting_is_reported_from_the_worker_and_not_retried(project):
    backend = InProcess()
    with pytest.raises(JobError, match="less than one page"):
        run_on(project.job(engine={"kv_cache": 10}).rows(["a"]), backend, 1)
    assert [process.dead for process in backend.processes] == [True]


@pytest.mark.parametrize("workers", [0, 3])
def test_a_stopped_run_goes_on_with_other_workers_or_none(project, workers):
    def watch(summary):
        if summary.generated >= 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_on(numbered(project, 100), InProcess(), 2, reply=echo, watch=watch)
    summary = run_on(project, InProcess(), workers, reply=echo) if workers else project.run()
    assert 0 < summary.generated <= 70 and summary.generated + summary.reused == 100
    assert project.column("said") == project.column("text")


def test_rows_that_cannot_be_asked_start_no_worker_and_mix_with_the_rest(project):
    backend = InProcess()
    project.job(prompt="{{ 6 // text | int }}", max_error_rate=1).rows(["0", None])
    assert run_on(project, backend, 2, reply=echo).errors == 1 and not backend.processes
    run_on(project.rows(["2", "00", None, "3"]), backend, 2, reply=echo)
    assert project.column("_status") == ["ok", "error", "skipped", "ok"]


@pytest.mark.parametrize(
    "keys",
    [
        {"schema": "shape.json"},
        {"schema": "shapes:Said"},
        {"schema": "shapes:Size"},
        {"choices": ["red", 1, None]},
        {"regex": "[a-z]{3}"},
        {"grammar": "words.lark"},
        {"temperature": 0.9, "samples": 2, "seed": 5},
        {"questions": {"a": {"prompt": "A?", "choices": ["yes", "no"]}, "b": {"prompt": "B?", "top_k": 3}}},
    ],
    ids=str,
)
def test_workers_need_none_of_the_jobs_files(project, keys):
    files = {
        "shape.json": json.dumps(obj(good={"type": "boolean"})),
        "words.lark": 'start: "fox" | "dog"\n',
        "shapes.py": "import pydantic, typing\nSize = typing.Literal[1, 2.5]\n"
        "class Said(pydantic.BaseModel):\n    good: bool\n",
    }
    for name, text in files.items():
        (project.folder / name).write_text(text)

    def before(process, method, arguments):
        for name in files:
            (project.folder / name).unlink(missing_ok=True)

    project.job(**{"schema": None, "max_tokens": 24, "max_error_rate": 1} | keys).rows(documents(3, 2, 5))
    project.run(None)
    expected = project.table()
    assert run_on(project, InProcess(before), 2, fresh=True).generated >= 6
    assert project.table().equals(expected)


def test_a_job_without_cluster_never_imports_ray(project):
    code = "import batchgen, sys; batchgen.run(sys.argv[1]); sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, project.job(max_tokens=12).rows(["a"]).file], check=True)


class TestSeparatePrefill:
    @pytest.mark.parametrize("kernels", ["auto", "reference"])
    def test_the_answers_are_the_same_and_decode_workers_compute_no_prompts(self, docqa, kernels):
        alone = docqa.job(engine=ENGINE | {"kernels": kernels}).run(None, fresh=True)
        expected = docqa.table()
        summary = run_on(docqa, InProcess(), 2, 1, fresh=True)
        assert docqa.table().equals(expected)
        *decode, prefill = summary.workers
        assert prefill["generated"] == 0
        assert sum(each["computed_tokens"] for each in decode) <= summary.output_tokens + 200
        assert sum(each["pages"] for each in decode) == prefill["pages"]
        assert summary.computed_tokens < 1.15 * alone.computed_tokens

    def test_pages_of_8_bits_give_the_same_answers(self, project, monkeypatch):
        monkeypatch.setattr("batchgen.engine.models.smoothing.ATTENTION_ERROR", float("inf"))
        model = {"name": project.keys["model"], "quantize": "int8"}
        project.job(model=model, schema=obj(said={"type": "string", "maxLength": 6}), engine=ENGINE)
        project.rows(documents(4, 3)).run(None)
        expected = project.table()
        decode, prefill = run_on(project, InProcess(), 1, 1, fresh=True).workers
        assert decode["pages"] == prefill["pages"] > 0 and project.table().equals(expected)

    def test_a_shared_prefix_travels_once_to_each_decode_worker(self, project):
        project.job(system="moss " * 320, choices=["yes", "no"], schema=None, engine=ENGINE)
        summary = run_on(project.rows([f"{n}" for n in range(100, 400)]), InProcess(), 2, 2)
        prefix_pages = summary.prompt_tokens // 300 // 16
        assert prefix_pages >= 20
        for each in summary.workers[:2]:
            assert (
                each["generated"] + prefix_pages - 1 <= each["pages"] <= 2 * each["generated"] + prefix_pages
            )

    def test_prefill_waits_for_a_decode_worker_that_is_behind(self, docqa):
        class Counting(InProcess):
            unfetched = peak = 0

            def _put(self, owner, value):
                self.unfetched += 1
                self.peak = max(self.peak, self.unfetched)
                return super()._put(owner, value)

            def _get(self, name):
                self.unfetched -= 1
                return super()._get(name)

        docqa.job(engine=ENGINE | {"max_batch_tokens": 16, "max_sequences": 500})
        run_on(docqa, backend := Counting(), 1, 2, fresh=True)
        assert 2 <= backend.peak <= driver.PARCELS_AHEAD < len(backend._objects)

    @pytest.mark.parametrize(("method", "at"), [("prefill", (1, 4, 5)), ("work", (3, 50))])
    def test_the_answers_are_the_same_when_either_side_dies(self, docqa, method, at):
        summary = run_on(docqa, InProcess(killer(method, *at)), 2, 1, fresh=True)
        assert docqa.table().equals(docqa.expected)
        assert sum(each["restarts"] for each in summary.workers) == len(at)

    def test_a_cache_that_barely_holds_one_row_still_gives_the_same_answers(self, docqa):
        run_on(docqa.job(engine=ENGINE | {"kv_cache": 24 * 16 * 512}), InProcess(), 1, 1, fresh=True)
        assert docqa.table().equals(docqa.expected)

    def test_a_cache_of_another_kind_is_refused(self, project):
        with pytest.raises(JobError, match="only those can be moved"):
            run_on(numbered(project, 3), InProcess(), 1, 1, reply=echo)


def test_the_multi_gpu_example_fills_eight_gpus():
    job = load_job(ROOT / "examples/cluster/multi_gpu.yaml")
    allocation = allocate(job, [Machine(cores=64, gpus=8)], local=True)
    assert (allocation.workers, allocation.gpus) == (4, 2)
    with pytest.raises(JobError, match="need 8 GPUs, and this machine has 4"):
        allocate(job, [Machine(cores=64, gpus=4)], local=True)


def test_workers_get_the_priors_of_a_calibrated_job(project):
    numbered(project, 40).job(schema=None, choices=["red", "green", "blue"], calibrate=True).run(None)
    expected = project.table()
    assert run_on(project, InProcess(), 2, fresh=True).generated == 40 and project.table() == expected
