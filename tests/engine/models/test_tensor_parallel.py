"""Real processes over gloo, on loopback."""

import signal
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from batchgen.answering import engines
from batchgen.answering.local import LocalAnswerer
from batchgen.engine.kernels.faults import DeviceLost
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import sample_batch
from batchgen.engine.loader import load_model
from batchgen.engine.models import followers
from batchgen.engine.models.sharded import ShardedModel, hold_shard
from batchgen.engine.settings import EngineSettings, Precision
from batchgen.errors import BatchgenError, JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.engine.models import zoo
from tests.engine.models.running import branching_prompts, load, run
from tests.support.jobs import ROOT
from tests.support.kernels import on_a_lost_device

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]


def sharded(folder, size):
    source = find_model(ModelSpec(name=folder), folder).source
    return load_model(source, EngineSettings(device="cpu", tensor_parallel=size), Precision("float32"))


@pytest.mark.parametrize(
    ("family", "size"), [("llama-biases", 2), ("llama2", 3), ("gemma2", 2), ("phi3", 2), ("qwen3.5-text", 2)]
)
def test_shards_give_the_unsharded_logits(tmp_path, family, size):
    folder, prompts = zoo.save(zoo.build(zoo.ZOO[family]), tmp_path), branching_prompts()
    whole, model = load(folder), sharded(folder, size)
    expected = run(whole, prompts)
    for crowded in (True, False):  # a second engine, with a cache of its own
        tokens, logits, _ = run(model, prompts, crowded=crowded)
        torch.testing.assert_close(logits, expected[1], atol=1e-4, rtol=0)
        assert tokens == expected[0]
    assert model._own.cache_bytes_per_token == whole.cache_bytes_per_token // 2


def spinning_like_nccl(monkeypatch, model):
    """The leader's sums no longer fail with a follower: they wait to be aborted, and are then wrong."""
    group, aborted = model.followers._abort.__self__, threading.Event()
    waiting = SimpleNamespace(wait=lambda: aborted.wait(60))
    monkeypatch.setattr(group, "_group", SimpleNamespace(allreduce=lambda _: waiting, abort=aborted.set))


def test_a_lost_shard_stops_a_job_which_keeps_its_answers_and_goes_on_when_run_again(project, monkeypatch):
    """One job loses a shard in each of these ways, and each time has answered some more rows."""
    monkeypatch.setattr(engines.PROCESS_ENGINES, "_loaded", {})
    project.job(model={"name": project.keys["model"], "dtype": "float32"}, schema=None, choices=["yes", "no"])
    project.rows([f"row {number}" for number in range(12)]).run(None)
    expected, finish, losses, finished = project.table(), LocalAnswerer._finish, [], []

    def finish_and_lose(self, completion):
        finished.append(completion)
        if len(finished) % 3 == 0 and losses:
            losses.pop()(self._engine.model)
        return finish(self, completion)

    def kill(model):
        model.followers.processes[0].kill()

    def freeze_under_nccl(model):
        spinning_like_nccl(monkeypatch, model)
        monkeypatch.setattr(followers, "LONGEST_SILENCE", 1)
        model.followers.processes[0].send_signal(signal.SIGSTOP)

    monkeypatch.setattr(LocalAnswerer, "_finish", finish_and_lose)
    project.job(engine={"tensor_parallel": 2, "device": "cpu", "max_sequences": 1})
    for lose, message in ((kill, "its process died"), (freeze_under_nccl, "its process has not answered")):
        losses.append(lose)
        with pytest.raises(BatchgenError, match=f"a shard of the model failed: shard 1: {message}"):
            project.run(None, fresh=lose is kill)
        [model] = engines.PROCESS_ENGINES._loaded.values()
        assert model.broken and model.followers.processes[0].wait(60) == -signal.SIGKILL
    summary = project.job(engine={"device": "cpu"}).run(None)
    assert (summary.reused, summary.generated) == (6, 6) and project.table() == expected


def test_a_follower_whose_device_fails_between_launches_says_so(tiny_model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    source = find_model(ModelSpec(name=tiny_model), tiny_model).source
    model = ShardedModel(source, 2, ReferenceKernels(torch.float32), on_a_lost_device)
    model.followers.processes[0].wait(60)
    with pytest.raises(BatchgenError, match="shard 1: the GPU failed .*`engine.kernels: reference`"):
        model.forward(sample_batch([([0], 0, 3)]), model.new_cache(2))


def test_a_follower_that_freezes_while_it_loads_is_not_waited_for_without_end(monkeypatch):
    group = followers.Followers(lambda: None)
    group.start(hold_shard, None)
    group.processes[0].send_signal(signal.SIGSTOP)
    monkeypatch.setattr(followers, "LONGEST_WAIT", 1)
    with pytest.raises(BatchgenError, match="a shard of the model failed: it was waited for over 1 seconds"):
        group.meet(lambda: None)


def test_a_followers_own_error_is_the_one_reported(tiny_model):
    model = sharded(tiny_model, 2)
    cache = model.new_cache(2)
    cache = replace(cache, key=(0, 2**45, 0))  # the follower cannot allocate its part
    with pytest.raises(BatchgenError, match="shard 1: RuntimeError: .*lower `engine.kv_cache`"):
        model.forward(sample_batch([([0], 0, 3)]), cache)


@pytest.mark.parametrize(
    ("earlier", "blamed"), [(None, "^the GPU failed"), ("shard 1: died", "shard 1: died")]
)
def test_a_leader_that_loses_its_gpu_ends_the_sums_and_names_the_first_failure(monkeypatch, earlier, blamed):
    monkeypatch.setattr(followers, "_LAST_WORDS", 0)
    aborted = threading.Event()
    group = followers.Followers(aborted.set)
    with pytest.raises(BatchgenError, match=blamed), group.awaited():
        if earlier:
            group.dismiss(earlier)
        raise DeviceLost("the GPU failed")
    assert aborted.wait(60)


@pytest.mark.parametrize(("family", "size", "message"), [("qwen3", 3, "2 at most"), ("gpt2", 2, "fused")])
def test_what_cannot_be_sharded_is_refused(tmp_path, family, size, message):
    with pytest.raises(JobError, match=message):
        sharded(zoo.save(zoo.build(zoo.ZOO[family]), tmp_path), size)
