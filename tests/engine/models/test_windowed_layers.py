"""Real layers give the same logits when the pages behind their windows are freed."""

import pytest
import torch

from batchgen.engine.balance import Balance, Division
from batchgen.engine.loader import start_engine
from batchgen.engine.pages import pages_for
from batchgen.engine.settings import Demand, EngineSettings
from batchgen.engine.windows import pages_in_sight
from tests.engine.models import running, zoo

pytestmark = pytest.mark.xdist_group("transformers")


def divide(engine):
    """With as few twins as will do, which all hold NaN until they are written."""
    window = Balance.of(engine.model.attention_layers, 1).window
    twins = pages_in_sight(window) + pages_for(engine.scheduler.limits.max_batch_tokens) + 3
    assert twins < pages_for(len(running.branching_prompts()[0]))
    engine._divide_cache(Division(48, twins), window)
    layers = engine.cache.attention
    for layer in layers.values() if isinstance(layers, dict) else layers:
        layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)


class Divided(running.RecordingEngine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        divide(self)


@pytest.fixture(scope="module", params=["gemma3-text", "gpt-oss", "mistral"])
def folder(request, tmp_path_factory):
    return zoo.save(zoo.build(zoo.ZOO[request.param]), tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("kernels", "dtype", "quantize"),
    [
        ("cpu", "float32", None),
        ("cpu", "auto", None),
        ("cpu", "auto", "int8"),
        ("reference", "float32", None),
    ],
)
def test_logits_do_not_change(folder, monkeypatch, kernels, dtype, quantize):
    model = running.load(folder, kernels, dtype, quantize)
    _, expected, _ = running.run(model, running.branching_prompts())
    monkeypatch.setattr(running, "RecordingEngine", Divided)
    _, logits, _ = running.run(model, running.branching_prompts())
    is_exact = (
        kernels == "cpu" and "gpt_oss" not in model.config.model_type and "amx" not in model.kernels_name
    )
    torch.testing.assert_close(logits, expected, atol=0 if is_exact else 2e-4, rtol=0)


def test_the_engine_of_a_job_may_divide_its_cache(folder):
    engine = start_engine(running.load(folder), EngineSettings(), Demand(4, 200, 0))
    assert engine.balance.window == max(each.window or 0 for each in engine.model.attention_layers)
