"""The Triton kernels and their graphs, where layers with a window have pages of their own."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from batchgen.engine.balance import Division
from batchgen.engine.gpu.start import triton_engine
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.models.build import build_model
from batchgen.engine.pages import PagePool
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Limits
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.engine.models import zoo
from tests.support.guides import FreeGuide
from tests.support.models import write_model


@pytest.mark.slow
def test_tokens_and_their_probabilities_are_the_references(tmp_path, device):
    specimen = zoo.ZOO["gemma3-text"]
    slim = specimen.settings | {"num_key_value_heads": 1}
    folder = zoo.save(zoo.build(replace(specimen, settings=slim)), tmp_path)
    source = find_model(ModelSpec(name=folder), folder).source
    dtype, stem = torch.float32 if device.type == "cpu" else torch.float16, list(range(3, 55))

    def decisions(kernels):
        model = build_model(source, kernels)
        model.new_cache(1)  # which tells the kernels the model's kinds of attention
        engine = triton_engine(model, PagePool(12), Limits(32, 2), None, 1, graphs=True)
        if isinstance(kernels, TritonKernels):
            engine._divide_cache(Division(12, 7), zoo.WINDOW)
            for layer in engine.cache.attention.values():
                layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)
        requests = [Request([*stem, last], FreeGuide(400), 2, record=True) for last in (90, 99)]
        done = {each.request: each for each in engine.generate(requests)}
        probabilities = [each.probability for request in requests for each in done[request].decisions]
        return [done[each].tokens for each in requests], probabilities, engine

    tokens, probabilities, engine = decisions(TritonKernels(dtype, device))
    expected = decisions(ReferenceKernels(dtype, device))
    assert tokens == expected[0] and engine.launch.graphs.captured
    assert probabilities == pytest.approx(expected[1], rel=1e-4 if dtype == torch.float32 else 0.05)


def test_the_old_cache_is_gone_before_the_divided_one_is_made(tmp_path, device):
    """The division follows a step that has just landed, and a GPU has no room for both."""
    folder = write_model(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    model = build_model(find_model(ModelSpec(name=folder), folder).source, TritonKernels(torch.half, device))
    engine = triton_engine(model, PagePool(2), Limits(16, 1), None, 1, graphs=False)
    engine.balance = SimpleNamespace(window=16, review=lambda _, finished: finished and Division(3, 2))
    old, left = weakref.ref(engine.cache), []
    model.new_cache = lambda *_: left.append(old())
    list(engine.generate([Request([3], FreeGuide(400), 1)]))
    assert left == [None]
