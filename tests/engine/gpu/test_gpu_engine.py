"""Whole jobs on the Triton kernels, and what happens around them."""

import json
import random
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from batchgen.answering import engines
from batchgen.cli import main
from batchgen.engine.gpu import graphs, sizing
from batchgen.engine.gpu.engine import OverlappingEngine
from batchgen.engine.kernels import selfcheck
from batchgen.engine.kernels.triton import rowwise
from batchgen.engine.loader import load_model, start_engine
from batchgen.engine.pages import PagePool, pages_for
from batchgen.engine.request import Request
from batchgen.engine.sampler import choose_tokens
from batchgen.engine.scheduler import Limits
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.errors import JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.engine import test_scheduler as scripted
from tests.engine.models import zoo
from tests.support.guides import FreeGuide
from tests.support.jobs import ROOT, obj
from tests.support.scripted import ScriptedModel

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(engines.PROCESS_ENGINES, "_loaded", {})


@pytest.fixture
def answers(project, device):
    """Runs a small job on some kernels. The interpreter is exact in float32, which a GPU does not offer."""
    dtype = "float32" if device.type == "cpu" else "float16"
    schema = obj(said={"type": "string", "maxLength": 3}, good={"type": "boolean"})
    project.job(model={"name": project.keys["model"], "dtype": dtype}, schema=schema, system="")
    project.rows(["the heron waits", "the heron jumps", "moss"])

    def run(kernels, **changes):
        summary = project.job(engine={"kernels": kernels, "device": str(device)}, **changes).run(
            None, fresh=True
        )
        assert summary.ok + summary.truncated == 3
        return summary.kernels, project.table()

    return run


@pytest.fixture
def short_self_check(monkeypatch, device):
    """The interpreter takes seconds over the usual steps, which the tests of doctor and the benchmark run."""
    if device.type == "cpu":
        first = selfcheck.sample_batch([([2, 0], 0, 27)])
        second = selfcheck.sample_batch([([2, 0], 27, 28), ([2, 1], 21, 24)], [(0, 1, 5)])
        monkeypatch.setattr(selfcheck, "sample_steps", lambda: [first, second])


@pytest.mark.slow
@pytest.mark.usefixtures("short_self_check")
def test_a_job_gives_the_references_answers_greedy_and_sampled(answers, caplog):
    for changes in ({}, {"temperature": 0.9, "top_k": 20}):
        name, table = answers("triton", **changes)
        assert name == "triton" and table == answers("reference")[1]
    assert "self-check" not in caplog.text and "CUDA graphs" not in caplog.text


@pytest.mark.parametrize("fault", ["wrong", "raises", "wrong at the model's width"])
def test_a_faulty_kernel_falls_back_to_the_reference_with_a_warning(answers, monkeypatch, caplog, fault):
    right = rowwise.gate

    def gate(x, activation):
        assert fault != "raises"
        return right(x, activation) * (1.1 if fault == "wrong" or x.shape[1] == 2 * 96 else 1)

    monkeypatch.setattr(rowwise, "gate", gate)
    assert answers("triton") == answers("reference")
    assert "failed their self-check (gated activations" in caplog.text


def tokens_on(folder, device, kernels):
    settings = EngineSettings(kernels=kernels, device=str(device), max_batch_tokens=24, speculate="off")
    source = find_model(ModelSpec(name=folder), folder).source
    model = load_model(source, settings, Precision("float32" if device.type == "cpu" else "float16"))
    assert model.kernels_name == kernels
    engine, stem = start_engine(model, settings, Demand(2, 64, 0)), list(range(3, 33))
    requests = [Request([*stem, last], FreeGuide(400), 2) for last in (50, 60)]
    done = {each.request: list(each.tokens) for each in engine.generate(requests)}
    return [done[each] for each in requests], engine


@pytest.mark.slow
@pytest.mark.usefixtures("short_self_check")
@pytest.mark.parametrize("family", ["gemma3-text", "qwen3.5-text", "gpt-oss"])
def test_other_families_give_the_references_tokens(tmp_path, device, family):
    folder = zoo.save(zoo.build(zoo.ZOO[family]), tmp_path)
    tokens, engine = tokens_on(folder, device, "triton")
    assert tokens == tokens_on(folder, device, "reference")[0]
    if family == "gemma3-text":
        assert engine.launch.graphs.captured


@pytest.mark.slow
@pytest.mark.usefixtures("short_self_check")
def test_a_graph_that_replays_wrongly_is_dropped(tiny_model, device, monkeypatch, caplog):
    real = graphs.Graph
    monkeypatch.setattr(graphs, "Graph", lambda replay, output: real(lambda: output.zero_(), output))
    tokens, engine = tokens_on(tiny_model, device, "triton")
    assert tokens == tokens_on(tiny_model, device, "reference")[0]
    assert engine.launch.graphs is None and "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("seed", range(60))
def test_overlapped_steps_give_each_request_its_own_answer_and_leak_no_page(seed):
    rng, model = random.Random(seed), ScriptedModel(scripted.script)
    prompts = scripted.branching_prompts(rng, rng.randint(8, 25))
    cases = [(prompt, [4] * rng.choice([0, 3]), rng.randint(2, 20)) for prompt in prompts]
    roomy = seed % 2
    pool = PagePool(400 if roomy else rng.choice([pages_for(130), 20]))
    limits = Limits(rng.choice([7, 32, 512]), rng.choice([4, 6]))

    def launch_for(cache):
        def launch(batch, choices):
            chosen = choose_tokens(model.head, model.forward(batch, cache), choices)
            return lambda: chosen

        return launch

    speculator = None if roomy else scripted.random_speculator(rng)
    engine = OverlappingEngine(model, pool, limits, speculator, launch_for, step_cost=1)
    done = scripted.drain(engine, [Request(p, scripted.JumpyGuide(o), n) for p, o, n in cases])
    assert [list(each.tokens) for each in done] == [scripted.one_by_one(*case) for case in cases]
    assert pool.num_available == pool.num_pages
    assert engine.overlapped_steps or not roomy


def test_the_cache_gets_what_a_trial_step_leaves(tiny_model, monkeypatch):
    model = load_model(
        find_model(ModelSpec(name=tiny_model), tiny_model).source, EngineSettings(device="cpu"), Precision()
    )
    limits, free, engines_started = Limits(64, 8), 10**9, []

    def start(pool, own):
        engines_started.append(scripted.Engine(model, pool, own))
        return engines_started[-1]

    monkeypatch.setattr(sizing, "free_on", lambda device: free)
    monkeypatch.setattr(sizing, "peak_bytes", lambda device, work: work() and 10**8)
    assert sizing.gpu_room(model, limits, 10**12, None, start) == (72 * 10**7, limits)
    assert engines_started[0].totals.computed_tokens == limits.max_batch_tokens
    assert sizing.gpu_room(model, limits, 10**6, None, start) == (10**6, limits) and len(engines_started) == 1
    with pytest.raises(JobError, match="is 2.0 GB, but the GPU has 1.0 GB"):
        sizing.gpu_room(model, limits, 10**12, 2 * free, start)


def test_a_gpu_has_larger_batches_unless_the_job_sets_them():
    settings = EngineSettings(max_sequences=5).for_gpu()
    assert (settings.max_batch_tokens, settings.max_sequences) == (8192, 5)


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        pytest.param({"device": "cuda"}, "`engine.device` is cuda, but torch", marks=no_gpu),
        ({"device": "cuda", "kernels": "avx2"}, "is for CPUs"),
        ({"device": "gpu"}, "must be auto, cpu, cuda, mps"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(project, engine, message):
    with pytest.raises(JobError, match=message):
        project.job(engine=engine).rows(["a"]).run(None)


def doctor(*arguments):
    result = CliRunner().invoke(main, ["doctor", "--json", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_doctor_checks_the_kernels_that_a_job_would_use():
    code, found = doctor()
    assert code == 0 and found["kernels"] != "reference" and len(found["checks"]) >= 5


@pytest.mark.slow
def test_doctor_names_the_triton_kernel_that_fails(project, monkeypatch):
    monkeypatch.setattr(rowwise, "gate", lambda x, activation: x[:, : x.shape[1] // 2])
    code, found = doctor(project.file, "--set", "engine.kernels=triton")
    assert code == 1 and "CUDA graph" in [check["name"] for check in found["checks"]]
    assert [check["name"] for check in found["checks"] if not check["ok"]] == [
        "gated activations",
        "matrix products",
    ]


@pytest.mark.slow
def test_the_benchmark_runs():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--tiny"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    card, load = map(json.loads, done.stdout.splitlines())
    assert card["kernels"] == "triton" and "share_of_matrix_rate" in load
