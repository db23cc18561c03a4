"""The self-check of the whole Triton path: its kernels, its sampler and a captured graph."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.gpu.graphs import GraphBudget, Graphs
from batchgen.engine.gpu.launcher import Launcher
from batchgen.engine.gpu.toolchain import missing_tool
from batchgen.engine.kernels import selfcheck
from batchgen.engine.kernels.interface import DeltaRule, Heads, PagedAttention
from batchgen.engine.kernels.packed import random_packed
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import (
    CHECK_PAGES,
    TOLERANCES,
    ExpertShape,
    KernelCheck,
    relative_error,
    run_check,
)
from batchgen.engine.kernels.triton import rowwise
from batchgen.engine.kernels.triton.int4 import FEW_ROWS
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.request import Sampling
from batchgen.engine.sampler import choose_tokens
from batchgen.engine.sequence import Choice

_SAMPLINGS = (Sampling(), Sampling(0.7), Sampling(1.0, top_k=5), Sampling(1.3, top_p=0.8, top_k=40))
_ANY_BUDGET = GraphBudget(pool=16 << 20, total=1 << 40)


def check_toolchain(kernels: TritonKernels) -> KernelCheck:
    """By a launch, since a cache that Triton has filled may make up for a missing tool."""

    def launch() -> float:
        ones = torch.ones(1, 32, dtype=kernels.dtype, device=kernels.device)
        rowwise.add_rms_norm(ones, None, ones[0].float(), 0.0).cpu()
        return 0.0

    check = run_check("compiling and launching a kernel", 0, launch)
    return check if check.passed else replace(check, failure=missing_tool() or check.failure)


def check_triton(
    kernels: TritonKernels,
    layers: Iterable[Heads],
    rules: Iterable[DeltaRule],
    mixtures: Iterable[ExpertShape],
    vocab_size: int,
) -> Iterator[KernelCheck]:
    """After a model's first step, the kernels that it checks are the very ones that the model runs."""
    reference = ReferenceKernels(kernels.dtype, kernels.device)
    yield from selfcheck.check_kernels(
        kernels, reference, list(layers), kernels.sizes, list(rules), sorted(mixtures)
    )
    yield run_check("float32 logits", 1e-4, partial(_logits, kernels))
    for depth, group in sorted(kernels.packed):
        name = f"4-bit products ({depth} inputs in groups of {group})"
        yield run_check(name, TOLERANCES[kernels.dtype], partial(_packed, kernels, depth, group))
    yield run_check("grammar mask and sampling", 1e-3, partial(_sampling, kernels, vocab_size))


def check_graph(kernels: TritonKernels, heads: Heads) -> KernelCheck:
    return run_check("CUDA graph", TOLERANCES[kernels.dtype], partial(_graph, kernels, heads))


def _logits(kernels: TritonKernels) -> float:
    """Rounding them to 16 bits would be several times the tolerance."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(2, 48, 128, generator=generator).to(kernels.dtype)
    logits = kernels.output_head(weight)(hidden.to(kernels.device), None)
    return relative_error(logits.cpu(), (hidden.double() @ weight.double().T).float())


def _packed(kernels: TritonKernels, depth: int, group: int) -> float:
    """On both sizes of block."""
    weight, bias = random_packed(144, depth, group, reordered=True), torch.linspace(-1, 1, 144)
    x = torch.randn(FEW_ROWS + 1, depth, generator=torch.Generator().manual_seed(0)).to(kernels.dtype)
    linear, expected = kernels.packed_linear(weight, bias, None), x.float() @ weight.unpacked().T + bias
    results = (linear(x[:rows].to(kernels.device)).cpu().float() for rows in (3, len(x)))
    return max(relative_error(actual, expected[: len(actual)]) for actual in results)


class _FixedLogits:
    """A model whose states are its logits."""

    def __init__(self, table: Tensor) -> None:
        self._table = table

    def forward(self, batch: Batch, cache: None) -> Tensor:
        return self._table

    def logits(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        return hidden if tokens is None else hidden[:, tokens]


def _sampling(kernels: TritonKernels, width: int) -> float:
    """Through the upload and the download of a real step."""
    random = np.random.default_rng(0)
    bits = (random.random(width + -width % 32) < 0.5) & (np.arange(width + -width % 32) < width)
    mask, few = np.packbits(bits, bitorder="little").view(np.uint32), bits.nonzero()[0][:3]
    choices = [Choice(0, mask, None, None, sampling, 0.6, True) for sampling in _SAMPLINGS]
    choices[0].weighs_mask = choices[-1].weighs_mask = True
    choices.append(Choice(0, mask, few, None, Sampling(), 0.0, True))
    # Some tokens hold nearly all the weight, so that rounding cannot move a sample to the next token.
    table = random.normal(size=(len(choices), width)).astype(np.float32)
    table[:, random.integers(width, size=32)] += 30
    logits = torch.from_numpy(table)

    model = _FixedLogits(logits.to(kernels.device))
    actual = Launcher(model, kernels, None)(selfcheck.sample_steps()[-1], choices)()
    errors = []
    for (token, decision), (right, expected) in zip(
        actual, choose_tokens(model.logits, logits, choices), strict=True
    ):
        assert decision and expected
        errors += [float(token != right), abs(decision.probability - expected.probability)]
        errors.append(abs((decision.mass or 0) - (expected.mass or 0)))
    return float(np.max(errors))


def _graph(kernels: TritonKernels, heads: Heads) -> float:
    """One layer is captured on one step, and replayed on another with the same bucket."""
    states, rotations = (x.to(kernels.device) for x in selfcheck.attention_inputs(heads, 8, kernels.dtype))

    def forward(layer: PagedAttention, batch: Batch) -> Tensor:
        return layer(states[batch.tokens], rotations[batch.tokens], batch, batch.choosers)

    reference = ReferenceKernels(kernels.dtype, kernels.device)
    own, other = (partial(forward, each.attention(heads, CHECK_PAGES)) for each in (kernels, reference))
    graphs, errors = Graphs(own, kernels.device, 1, kernels.wanted_tiles, _ANY_BUDGET), []
    for chunks in ([([2], 0, 5), ([0], 0, 1)], [([0], 1, 4), ([1], 0, 2), ([2], 5, 7)]):
        batch = selfcheck.sample_batch(chunks)
        replayed = graphs.run(batch, kernels.arrays(batch, kernels.plan(batch)))
        if graphs.problem or replayed is None:
            raise RuntimeError(graphs.problem)
        errors.append(relative_error(replayed[0][: len(batch.choosers)], other(batch.to(kernels.device))))
    return max(errors)
