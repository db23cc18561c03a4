"""One test that every architecture passes, on tiny random models."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from batchgen.engine.kernels.builds import WITH_INT16, usable_builds
from batchgen.engine.models.decoder import Decoder
from tests.engine.models import zoo
from tests.engine.models.running import assert_matches, branching_prompts, expected_logits, load, run

pytestmark = pytest.mark.xdist_group("transformers")
INT16 = [build for build in usable_builds() if build in WITH_INT16]


@dataclass
class Case:
    specimen: zoo.Specimen
    reference: torch.nn.Module
    folder: Path


@pytest.fixture(scope="module", params=zoo.ZOO)
def case(request, tmp_path_factory):
    reference = zoo.build(zoo.ZOO[request.param])
    return Case(zoo.ZOO[request.param], reference, zoo.save(reference, tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_float32_matches_transformers_with_chunks_sharing_and_preemption(case, kernels):
    model = load(case.folder, kernels)
    assert isinstance(model, Decoder) == case.specimen.fused
    engine = assert_matches(model, case.reference)
    assert engine.scheduler.num_preemptions == 2
    assert engine.totals.computed_tokens < sum(map(len, branching_prompts()))


@pytest.mark.parametrize("precision", ["bfloat16", *["int16"] * bool(INT16)])
def test_16_bits_are_as_close_as_transformers_in_bfloat16_and_independent_of_the_batch(case, precision):
    model = load(case.folder, *((INT16[-1], "auto") if precision == "int16" else ("cpu", precision)))
    assert model.precision == precision
    prompts = branching_prompts()
    tokens, logits, _ = run(model, prompts)
    expected = expected_logits(case.reference, prompts, tokens)
    rounded = expected_logits(copy.deepcopy(case.reference).bfloat16(), prompts, tokens)
    ours, theirs = ((each - expected).norm(dim=-1) for each in (logits, rounded))
    # Rounding may send a token to another expert, which is a large change to that token alone.
    summary = torch.mean if case.specimen.fused else torch.median
    assert summary(ours) < 1.5 * summary(theirs)
    if case.specimen.fused:
        assert torch.equal(logits, run(model, prompts, crowded=False)[1])
