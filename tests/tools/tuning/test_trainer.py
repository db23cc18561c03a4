"""The trainer's losses are transformers' own for each sequence alone, and the engine's with its adapter."""

import random

import numpy as np
import pytest
import torch

from batchgen.engine.settings import EngineSettings
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from batchgen.tools.tuning import packing
from batchgen.tools.tuning import trainer as trainers
from batchgen.tools.tuning.packing import Pack
from batchgen.tools.tuning.recipe import Recipe, TuningOptions
from batchgen.tools.tuning.sequences import TokenTarget, TrainingSequence
from tests.engine.models import zoo
from tests.engine.models.running import load, run

pytestmark = pytest.mark.xdist_group("transformers")

EVEN = np.full(13, 0x55555555, np.uint32)  # allows every second token
FLOAT32 = EngineSettings(kernels="reference")


def sequences(lengths=(0, 3, 70, 70, 9), shared=20):
    rng = random.Random(0)
    stem = [rng.randrange(3, 400) for _ in range(shared)]
    texts = [stem + [rng.randrange(3, 400) for _ in range(length)] for length in lengths]
    return [
        TrainingSequence(text, [TokenTarget(p, 2 * rng.randrange(200), EVEN) for p in range(len(text))[-5:]])
        for text in texts
    ]


def trainer_of(folder, settings=FLOAT32):
    recipe = Recipe.of(TuningOptions(rank=4, learning_rate=0.01), 20, 0)
    return trainers.Trainer(find_model(ModelSpec(name=folder), folder), settings, recipe, 90)


def loss_of(logits, target):
    return -logits[::2].log_softmax(0)[target.token // 2]


FAMILIES = ["llama3", "qwen3", "smollm3", "mistral", "gemma2", "mistral3", "qwen3.5", "mixtral", "gpt2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_that_of_each_sequence_alone_and_the_engine_runs_what_was_trained(tmp_path, family):
    reference, batch = zoo.build(zoo.ZOO[family]), sequences()
    trainer = trainer_of(folder := zoo.save(reference, tmp_path / "base"))
    with torch.no_grad():
        logits = [reference(torch.tensor([each.tokens]), use_cache=False).logits[0] for each in batch]
    alone = [
        loss_of(own[t.position], t) for each, own in zip(batch, logits, strict=True) for t in each.targets
    ]
    first = trainer.step(batch)
    assert first == pytest.approx(torch.stack(alone).mean().item(), abs=1e-4)
    assert trainer.step(batch) < first

    trainer.save_adapter(tmp_path / "adapter")
    _, logits, _ = run(load(folder, adapter=tmp_path / "adapter"), [batch[2].tokens], crowded=False)
    expected = loss_of(logits[0, 0], batch[2].targets[-1]).item()
    assert trainer.losses([batch[2]])[-1].item() == pytest.approx(expected, abs=1e-3)


def test_a_pack_holds_the_common_start_once_and_no_padding():
    assert Pack.of(sequences(), torch.device("cpu")).tokens.shape == (1, 20 + 3 + 70 + 70 + 9)


@pytest.mark.parametrize("shared", [0, 20])
def test_packing_and_recomputing_change_no_step(tiny_model, monkeypatch, shared):
    def losses():
        trainer = trainer_of(tiny_model)
        return [trainer.step(sequences((6, 70, 70, 9), shared)) for _ in range(3)]

    packed = losses()
    monkeypatch.setattr(trainers, "_KEPT_ACTIVATIONS", 10**12)
    monkeypatch.setattr(trainers, "_PACK_TOKENS", 100)
    monkeypatch.setattr(packing, "_MOST_SCORES", 0)
    assert losses() == pytest.approx(packed, abs=1e-3)
    monkeypatch.setattr(trainers, "_can_pack", lambda *_: False)
    assert losses() == pytest.approx(packed, abs=1e-3)
    assert packed[2] < packed[0] - 0.1


def test_a_damaged_checkpoint_is_not_resumed(tiny_model, tmp_path, caplog):
    trainer, path = trainer_of(tiny_model), tmp_path / "checkpoint.pt"
    trainer.step(sequences())
    trainer.save_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-100])
    (other := trainer_of(tiny_model)).load_checkpoint(path)
    assert other.steps_done == 0
    assert "damaged" in caplog.text
