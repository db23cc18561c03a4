"""Compares a set of kernels with the reference. A `pair` is the two, each on its own device."""

import random

import torch

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.builds import WITH_INT16, usable_builds
from batchgen.engine.kernels.interface import HeadNorm, Heads
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.pages import PagePool
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Limits, Scheduler
from batchgen.engine.sequence import Sequence
from tests.support.guides import FreeGuide

TOLERANCES = {torch.float32: 2e-5, torch.int16: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
TOLERANCES[torch.int8] = 4e-2
# Every build that this machine can run, with every type of operand that it has.
NATIVE_CASES = [
    (build, operands)
    for build in usable_builds()
    for operands in (torch.float32, torch.bfloat16, *[torch.int16] * (build in WITH_INT16))
]


def assert_close(actual, expected, dtype, slack=1):
    tolerance = TOLERANCES[dtype] * slack
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=tolerance, rtol=tolerance)


def on_a_lost_device(rank):
    """Kernels for a shard's own process, in which every wait for the device fails from now on."""

    def fail(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cpu.synchronize = fail
    return ReferenceKernels(torch.float32)


def check_rowwise(pair, width, rows=37):
    dtype = pair[0].dtype
    x, residual, weight = (
        (torch.randn(rows, width) * 3).to(dtype),
        torch.randn(rows, width),
        torch.randn(width),
    )
    extreme = torch.cat([x, x * torch.where(torch.arange(width) < width // 2, 100, 1)])

    def results(kernels):
        own, total, scales, wide = (t.to(kernels.device, copy=True) for t in (x, residual, weight, extreme))
        normed = [kernels.add_rms_norm(own, total, scales, 1e-5), kernels.rms_norm(own, scales, 1e-5)]
        return [total, *normed, *(kernels.gate(wide, name) for name in ("silu", "gelu_tanh", "sigmoid"))]

    actual, expected = map(results, pair)
    assert torch.equal(actual[0].cpu(), expected[0].cpu())
    for both in zip(actual, expected, strict=True):
        assert_close(*both, dtype)


def ragged_steps(seed, requests=9, budgets=(23, 300)):
    """The batches of real scheduling: chunks, shared pages, copied pages and single tokens, mixed."""
    rng = random.Random(seed)
    scheduler = Scheduler(PagePool(90), Limits(rng.choice(budgets), 8))
    stem = [rng.randrange(9) for _ in range(200)]
    for _ in range(requests):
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


def variant(features):
    """A layer with features such as `window=21 sinks`."""
    named = dict(word.partition("=")[::2] for word in features.split())
    return Heads(
        *(6, 2, 40, 0.2),
        window=int(named["window"]) if "window" in named else None,
        softcap=1.5 if "softcap" in named else None,
        norm=HeadNorm(torch.rand(40) + 0.5, torch.rand(40) + 0.5, 1e-2) if "norm" in named else None,
        sinks=torch.tensor([-200.0, -1, 0, 2, 5, 200]) if "sinks" in named else None,
    )


def check_attention(pair, heads, rotary_dim, batches=None):
    """Every slot that no token has been written to holds NaN."""
    dtype = pair[0].dtype
    layers = [kernels.attention(heads, 90) for kernels in pair]
    for layer in layers:
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
    for number, batch in enumerate(batches or ragged_steps(heads.query + heads.dim + rotary_dim)):
        count, results = len(batch.tokens), []
        qkv = torch.randn(count, (heads.query + 2 * heads.key_value) * heads.dim).to(dtype)
        angles = torch.rand(count, rotary_dim // 2) * 6
        queries = batch.choosers if number % 3 == 2 else torch.arange(count, dtype=torch.int32)
        for layer, device in zip(layers, (kernels.device for kernels in pair), strict=True):
            rotation = torch.cat([angles.cos(), angles.sin()], dim=1).to(device) if rotary_dim else None
            results.append(layer(qkv.to(device), rotation, batch.to(device), queries.to(device)))
        assert_close(*results, pair[0].cached)
