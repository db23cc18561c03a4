"""Whole jobs on the Triton kernels, and what happens around them."""

import itertools
import json
import random
import subprocess
import sys
import sysconfig
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from batchgen.answering import engines
from batchgen.cli import main
from batchgen.engine.gpu import graphs, sizing, start
from batchgen.engine.gpu.choosing import Choosing
from batchgen.engine.gpu.engine import OverlappingEngine
from batchgen.engine.gpu.toolchain import missing_tool
from batchgen.engine.kernels import selfcheck
from batchgen.engine.kernels.faults import DeviceLost
from batchgen.engine.kernels.triton import rowwise
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.loader import load_model, start_engine
from batchgen.engine.models.build import build_model
from batchgen.engine.models.sharded import ShardedModel
from batchgen.engine.pages import PagePool, pages_for
from batchgen.engine.request import Request
from batchgen.engine.sampler import choose_tokens
from batchgen.engine.scheduler import Limits
from batchgen.engine.sequence import Sequence
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.errors import BatchgenError, JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.engine import test_scheduler as scripted
from tests.engine.models import zoo
from tests.support.guides import FreeGuide
from tests.support.jobs import ROOT, obj
from tests.support.models import write_model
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
    """The interpreter takes seconds over the usual steps, which the test of the benchmark runs."""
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


def tokens_on(folder, device, kernels, shared=30, **changes):
    settings = EngineSettings(
        kernels=kernels, device=str(device), max_batch_tokens=min(24, shared + 2), speculate="off", **changes
    )
    source = find_model(ModelSpec(name=folder), folder).source
    model = load_model(source, settings, Precision("float32" if device.type == "cpu" else "float16"))
    assert model.kernels_name == kernels
    engine, stem = start_engine(model, settings, Demand(2, 64, 0)), list(range(3, 3 + shared))
    requests = [Request([*stem, last], FreeGuide(400), 2) for last in (50, 60)]
    done = {each.request: list(each.tokens) for each in engine.generate(requests)}
    return [done[each] for each in requests], engine


@pytest.mark.slow
@pytest.mark.usefixtures("short_self_check")
@pytest.mark.parametrize("family", ["gemma3-text", "qwen3.5-text", "gpt-oss", "qwen3-next"])
def test_other_families_give_the_references_tokens(tmp_path, device, family):
    specimen = zoo.ZOO[family]
    slim = {"num_key_value_heads": 1}  # the interpreter's time goes by heads and layers
    if "linear_num_key_heads" in specimen.settings:
        slim |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_hidden_layers": 2}
        slim["layer_types"] = specimen.settings["layer_types"][:2]
    folder = zoo.save(zoo.build(replace(specimen, settings=specimen.settings | slim)), tmp_path)
    shared = 30 if "sliding_window" in specimen.settings else 5  # past the window, or to a snapshot
    tokens, engine = tokens_on(folder, device, "triton", shared)
    assert tokens == tokens_on(folder, device, "reference", shared)[0]
    assert isinstance(engine, OverlappingEngine)  # which samples on the device
    if specimen.fused:
        assert engine.launch.graphs.captured
    else:
        assert engine.model.kernels.mixtures


@pytest.mark.slow
@pytest.mark.usefixtures("short_self_check")
def test_a_graph_that_replays_wrongly_is_dropped(tiny_model, device, monkeypatch, caplog):
    real = graphs.Graph
    monkeypatch.setattr(graphs, "Graph", lambda replay, output: real(lambda: output.zero_(), output))
    tokens, engine = tokens_on(tiny_model, device, "triton", 5)
    assert tokens == tokens_on(tiny_model, device, "reference", 5)[0]
    assert engine.launch.graphs is None and "without CUDA graphs" in caplog.text


@pytest.mark.slow
def test_shards_on_the_triton_kernels_sample_on_the_device(tiny_model, device, monkeypatch):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setattr(start, "check_triton", lambda *_: [])
    monkeypatch.delattr(ShardedModel, "head")  # which brings logits to the host
    tokens, engine = tokens_on(tiny_model, device, "triton", 5, tensor_parallel=2)
    assert tokens == tokens_on(tiny_model, device, "reference", 5)[0]
    # A step that was under way when a shard was lost has wrong sums, and must not be read.
    wait = engine.launch(selfcheck.sample_batch([([0], 0, 1)]), [])
    engine.model.followers.dismiss("shard 1: lost")
    with pytest.raises(BatchgenError, match="shard 1: lost"):
        wait()


@pytest.fixture
def lose_the_gpu(monkeypatch, device):
    """A function that does what an illegal access does: it fails, and so does every wait from then on."""

    def fail(*_):
        monkeypatch.setattr(torch.get_device_module(device), "synchronize", fail)
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging consider")

    return fail


def test_an_illegal_access_in_the_self_check_is_not_fallen_back_from(
    answers, monkeypatch, caplog, lose_the_gpu
):
    monkeypatch.setattr(rowwise, "gate", lose_the_gpu)
    with pytest.raises(DeviceLost, match=r"a first step \(.*illegal memory.*`engine.kernels: reference`"):
        answers("triton")
    assert "reference kernels" not in caplog.text


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_an_illegal_access_in_a_step_saves_the_answers_and_names_the_setting(
    project, device, monkeypatch, lose_the_gpu, cuda_graphs
):
    monkeypatch.setattr(start, "check_triton", lambda *_: [])
    monkeypatch.setattr(start, "_try", lambda model: 0)
    finish = Sequence.completion

    def finish_and_break(self, error):
        monkeypatch.setattr(Choosing, "launch", lose_the_gpu)
        return finish(self, error)

    engine = {"kernels": "triton", "device": str(device), "max_sequences": 1, "cuda_graphs": cuda_graphs}
    small = write_model(project.file.parent / "small", num_hidden_layers=1, num_key_value_heads=1)
    project.job(model=str(small), engine=engine, schema=None, choices=["yes", "no"], system="").rows(
        ["a", "b"]
    )
    monkeypatch.setattr(Sequence, "completion", finish_and_break)
    setting = "cuda_graphs: false" if cuda_graphs else "kernels: reference"
    with pytest.raises(DeviceLost, match=f"again with `engine.{setting}`"):
        project.run(None)
    summary = project.job(engine={"kernels": "reference", "device": "cpu"}).run(None)
    assert (summary.reused, summary.generated) == (1, 1)


def test_doctor_stops_at_an_illegal_access(project, monkeypatch, lose_the_gpu):
    monkeypatch.setattr(rowwise, "gate", lose_the_gpu)
    code, found = doctor(project.file, "--set", "engine.kernels=triton")
    assert code == 1 and found["checks"][-1]["name"] == "gated activations"
    assert "`engine.kernels: reference`" in found["notes"][-1]


@pytest.mark.parametrize(
    ("lacking", "fix"),
    [
        ("gcc", "apt install gcc"),
        ("CC", "unset CC"),
        ("libc", "install libc6-dev"),
        ("Python.h", "install python3"),
    ],
)
def test_what_tritons_own_build_lacks_is_named_with_its_fix(
    project, monkeypatch, tmp_path, caplog, lacking, fix
):
    """In place of a launch, Triton really builds a module, as it does for its launcher."""
    from triton.runtime import build

    def launch(*_):
        getattr(getattr(build, "_find_compiler", None), "cache_clear", list)()
        build.compile_module_from_src("#include <Python.h>", "launcher")

    assert missing_tool() is None
    monkeypatch.setattr(rowwise, "add_rms_norm", launch)
    monkeypatch.delenv("CC", raising=False)
    if lacking == "gcc":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif lacking == "Python.h":
        paths = sysconfig.get_paths() | {"include": str(tmp_path)}
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)
    else:
        monkeypatch.setenv("CC", str(compiler := tmp_path / "cc"))
        if lacking == "libc":
            compiler.write_text('#!/bin/sh\nexec cc -nostdinc "$@"\n')
            compiler.chmod(0o755)
    summary = project.job(schema=None, choices=["a", "b"], engine={"kernels": "triton"}).rows(["a"]).run(None)
    assert summary.kernels == "reference" and fix in caplog.text
    code, found = doctor(project.file)
    assert code == 1 and [fix in check["problem"] for check in found["checks"]] == [True]


def test_no_graph_is_captured_beyond_the_budget(device, monkeypatch):
    kernels, taken = TritonKernels(torch.float16, device), itertools.count(step=6)
    monkeypatch.setattr(graphs, "taken_on", lambda device: next(taken))
    budget = graphs.GraphBudget(1 << 20, graphs.BUFFER_BYTES + 10)
    own = graphs.Graphs(lambda batch: batch.positions[None].float(), device, 1, kernels.wanted_tiles, budget)
    batches = [selfcheck.sample_batch([([0, 1], 0, tokens)]) for tokens in (3, 12, 20, 4)]
    replayed = [own.run(batch, kernels.arrays(batch, kernels.plan(batch))) is not None for batch in batches]
    assert replayed == [True, True, False, True] and not own.problem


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

    def started(pool, own):
        engines_started.append(scripted.Engine(model, pool, own))
        return engines_started[-1]

    monkeypatch.setattr(sizing, "free_on", lambda device: free)
    monkeypatch.setattr(sizing, "peak_bytes", lambda device, work: work() and 10**8)
    assert sizing.gpu_room(model, limits, 10**12, None, started) == (72 * 10**7, limits)
    assert engines_started[0].totals.computed_tokens == limits.max_batch_tokens
    assert (
        sizing.gpu_room(model, limits, 10**6, None, started) == (10**6, limits) and len(engines_started) == 1
    )
    captured = build_model(
        find_model(ModelSpec(name=tiny_model), tiny_model).source, TritonKernels(torch.half)
    )
    room = sizing.gpu_room(model, limits, 10**12, None, started, [captured, None])[0]
    assert room == 72 * 10**7 - sizing.graph_budget(captured, limits).total
    with pytest.raises(JobError, match="is 2.0 GB, but the GPU has 1.0 GB"):
        sizing.gpu_room(model, limits, 10**12, 2 * free, started)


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
@pytest.mark.usefixtures("short_self_check")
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
