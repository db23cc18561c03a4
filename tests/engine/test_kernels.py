"""Every native build that this machine can run, against the torch reference."""

import itertools
import random

import pytest
import torch

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.kernels.interface import HeadNorm, Heads
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.pages import PagePool
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Limits, Scheduler
from batchgen.engine.sequence import Sequence
from tests.support.guides import FreeGuide

CASES = list(itertools.product(usable_builds(), [torch.float32, torch.bfloat16]))


@pytest.fixture(params=CASES, ids=str)
def pair(request):
    build, dtype = request.param
    torch.manual_seed(0)
    return NativeKernels(build, dtype), ReferenceKernels(dtype)


def assert_close(actual, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_the_native_kernels_are_built():
    assert usable_builds()


@pytest.mark.parametrize("width", [2, 30, 576])
def test_norm_and_activation(pair, width):
    native, reference = pair
    x, weight = (torch.randn(37, width) * 3).to(native.dtype), torch.randn(width)
    residuals = torch.randn(37, width).repeat(2, 1, 1)
    normed = [each.add_rms_norm(x, own, weight, 1e-5) for each, own in zip(pair, residuals, strict=True)]
    assert_close(*normed, native.dtype)
    assert torch.equal(*residuals)
    assert_close(*(each.rms_norm(x, weight, 1e-5) for each in pair), native.dtype)
    extreme = torch.cat([x, x * torch.where(torch.arange(width) < width // 2, 100, 1)])
    for activation in ("silu", "gelu_tanh", "sigmoid"):
        assert_close(native.gate(extreme, activation), reference.gate(extreme, activation), native.dtype)


def ragged_steps(seed):
    """The batches of real scheduling: chunks, shared pages, copied pages and single tokens, mixed."""
    rng = random.Random(seed)
    scheduler = Scheduler(PagePool(90), Limits(rng.choice([23, 300]), 8))
    stem = [rng.randrange(9) for _ in range(200)]
    for _ in range(9):
        prompt = stem[: rng.choice([0, 7, 64, 131, 200])] + [
            rng.randrange(9) for _ in range(rng.randint(1, 20))
        ]
        scheduler.waiting.append(Sequence(Request(prompt, FreeGuide(9), rng.randint(1, 4))))
    while scheduler.waiting or scheduler.running:
        step = scheduler.schedule()
        yield Batch.of(step)
        choosers = [chunk.sequence for chunk in step.chunks if chunk.chooses]
        scheduler.complete(step)
        for sequence in choosers:
            sequence.choose(rng.randrange(9))
        scheduler.retire_finished()


@pytest.mark.parametrize(
    "shape", [(9, 3, 64), (4, 4, 128), (8, 1, 32), (7, 1, 80), (2, 1, 256), (4, 2, 96), (2, 2, 6)], ids=str
)
def test_attention_on_ragged_batches_with_poisoned_pages(pair, shape):
    check_attention(pair, Heads(*shape, scale=shape[2] ** -0.5), rotary_dim=shape[2])


@pytest.mark.parametrize(
    ("features", "rotary_dim"),
    [
        ("window=1", 40),
        ("window=21", 40),
        ("window=64", 0),
        ("window=100 sinks", 40),
        ("softcap", 10),
        ("norm", 36),
        ("window=70 softcap norm sinks", 0),
    ],
)
def test_attention_variants(pair, features, rotary_dim):
    named = dict(word.partition("=")[::2] for word in features.split())
    heads = Heads(
        *(6, 2, 40, 0.2),
        window=int(named["window"]) if "window" in named else None,
        softcap=1.5 if "softcap" in named else None,
        norm=HeadNorm(torch.rand(40) + 0.5, torch.rand(40) + 0.5, 1e-2) if "norm" in named else None,
        sinks=torch.tensor([-200.0, -1, 0, 2, 5, 200]) if "sinks" in named else None,
    )
    check_attention(pair, heads, rotary_dim)


def check_attention(pair, heads, rotary_dim):
    dtype = pair[0].dtype
    layers = [kernels.attention(heads, 90) for kernels in pair]
    for layer in layers:
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
    for number, batch in enumerate(ragged_steps(heads.query + heads.dim + rotary_dim)):
        count = len(batch.tokens)
        qkv = torch.randn(count, (heads.query + 2 * heads.key_value) * heads.dim).to(dtype)
        angles = torch.rand(count, rotary_dim // 2) * 6
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if rotary_dim else None
        queries = batch.choosers if number % 3 == 2 else torch.arange(count, dtype=torch.int32)
        assert_close(*(layer(qkv, rotation, batch, queries) for layer in layers), dtype)
