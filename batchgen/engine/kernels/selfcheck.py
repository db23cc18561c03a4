"""Compares a set of kernels with the reference, on the device where they will run."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.faults import summary_of
from batchgen.engine.kernels.interface import (
    Activation,
    DeltaRule,
    HeadNorm,
    Heads,
    Kernels,
    precision_to_expect,
)
from batchgen.engine.kernels.mixture import GroupingKernels, Mixture, SeparateExperts, Stack
from batchgen.engine.pages import PAGE_SIZE

# Of a row's largest value. Rounding stays several times below these, and a wrong key or mask is far above.
TOLERANCES = {
    torch.float32: 1e-3,
    torch.int16: 5e-3,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
    torch.int8: 5e-2,
}
CHECK_PAGES = 32
_WIDTH = 320
_PREFIX_PAGES = 18  # long enough to be shared, and to be split


@dataclass
class Sizes:
    """The widths to check at, since Triton compiles a kernel anew for each."""

    norm: int = _WIDTH
    gate: int = _WIDTH
    rotary: dict[Heads, int] = field(default_factory=dict)  # by default the whole head


@dataclass(frozen=True, order=True)
class ExpertShape:
    hidden: int
    inner: int
    biased: bool


@dataclass(frozen=True)
class KernelCheck:
    name: str
    error: float | None  # None if it could not run
    tolerance: float
    seconds: float
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @property
    def problem(self) -> str | None:
        if self.passed:
            return None
        return (
            f"{self.name}: {self.failure or f'off by {self.error:.2g}, where {self.tolerance:g} is allowed'}"
        )


def run_check(name: str, tolerance: float, measure: Callable[[], float]) -> KernelCheck:
    """A kernel may fail to compile, load or launch with any exception, and each is a failed check."""
    start = time.perf_counter()
    try:
        with torch.inference_mode():
            return KernelCheck(name, measure(), tolerance, time.perf_counter() - start)
    except Exception as error:
        return KernelCheck(name, None, tolerance, time.perf_counter() - start, summary_of(error))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference in any row, over that row's largest value. Infinite where there is a NaN."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return torch.inf
    differences = (actual.float() - expected.float()).abs().amax(-1)
    return float(
        (differences / expected.float().abs().amax(-1).clamp(min=1e-3)).nan_to_num(torch.inf, torch.inf).max()
    )


def typical_layers() -> list[Heads]:
    """A plain layer, and one with everything that any model asks for."""
    ramp = torch.linspace(0.5, 1.5, 64)
    return [
        Heads(4, 1, 128, 128**-0.5),
        Heads(2, 2, 64, 0.125, 40, 5.0, HeadNorm(ramp, ramp.flip(0), 1e-6), torch.tensor([-1.0, 3.0])),
    ]


def typical_rule(key_dim: int = 128, value_dim: int = 128, key_heads: int = 1) -> DeltaRule:
    """Each key head has two value heads."""
    generator, heads = torch.Generator().manual_seed(0), 2 * key_heads
    noise = partial(torch.randn, generator=generator)
    weights = noise(4, heads * (key_dim + value_dim)) / 2, noise(heads).sigmoid(), noise(heads) - 2
    return DeltaRule(key_heads, heads, key_dim, value_dim, *weights, 1 + noise(value_dim) / 4, 1e-6)


def check_kernels(
    kernels: Kernels,
    reference: Kernels,
    layers: Iterable[Heads],
    sizes: Sizes | None = None,
    rules: Iterable[DeltaRule] = (),
    mixtures: Iterable[ExpertShape] = (),
) -> Iterator[KernelCheck]:
    sizes = sizes or Sizes()
    pair, tolerance = _Pair(kernels, reference), TOLERANCES[kernels.operands]
    yield run_check("residual add and RMS norm", tolerance, partial(pair.norms, sizes.norm))
    yield run_check("gated activations", tolerance, partial(pair.gates, sizes.gate))
    yield run_check("matrix products", TOLERANCES[precision_to_expect(kernels)], pair.matrices)
    for heads in layers:
        rotary = sizes.rotary.get(heads, heads.dim)
        yield run_check(
            f"attention ({_describe(heads)})",
            TOLERANCES[kernels.cached],
            partial(pair.attention, heads, rotary),
        )
    for rule in rules:
        shape = f"{rule.value_heads} heads of {rule.key_dim} by {rule.value_dim}"
        yield run_check(f"recurrent layer ({shape})", tolerance, partial(pair.recurrence, rule))
    for each in mixtures:
        yield run_check(f"experts ({each.hidden} by {each.inner})", tolerance, partial(pair.experts, each))


def sample_steps() -> list[Batch]:
    """A long prompt, and then a step that mixes chunks and single tokens on shared and copied pages."""
    prefix = [(7 * page + 3) % 19 for page in range(_PREFIX_PAGES)]  # out of order, as pages come to be
    end = _PREFIX_PAGES * PAGE_SIZE
    first = sample_batch([([*prefix, 19], 0, end + 9)])
    chunks = [
        ([*prefix, 19], end + 9, end + 10),
        ([*prefix, 20], end + 5, end + 8),
        ([*prefix, 21, 22], end + 7, end + 20),
        ([*prefix, 23], end, end + 1),
        ([24, 25, 26], 0, 35),
    ]
    return [first, sample_batch(chunks, [(19, 20, 5), (20, 21, 7)])]


class _Pair:
    """Gives both sets the same inputs, each on its own device."""

    def __init__(self, kernels: Kernels, reference: Kernels) -> None:
        self._both = (kernels, reference)
        self._dtype = kernels.dtype
        self._generator = torch.Generator().manual_seed(0)

    def matrices(self) -> float:
        x, weight, bias = self._noise(5, _WIDTH), self._noise(96, _WIDTH) / 16, self._noise(96)
        return max(
            self._compare(lambda each, x: each.linear(weight, bias)(x), x),
            self._compare(lambda each, x: each.gated_linear(weight, bias, "silu")(x), x),
            self._compare(lambda each, x: each.output_head(weight)(x, None), x),
            self._compare(lambda each, *both: each.output_head(weight)(*both), x, torch.arange(0, 96, 5)),
        )

    def norms(self, width: int) -> float:
        def both_norms(kernels: Kernels, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
            normed = [kernels.add_rms_norm(x, residual, weight, 1e-5), kernels.rms_norm(x, weight, 1e-5)]
            return torch.cat([*(each.float() for each in normed), residual])

        x, residual, weight = self._noise(5, width), self._noise(5, width), self._noise(width)
        return self._compare(both_norms, x, residual.float(), weight.float())

    def gates(self, width: int) -> float:
        x = self._noise(5, 2 * width) * 2
        return self._compare(
            lambda each, x: torch.cat([each.gate(x, name) for name in get_args(Activation)]), x
        )

    def attention(self, heads: Heads, rotary: int) -> float:
        layers = {each: each.attention(heads, CHECK_PAGES) for each in self._both}

        def attend(batch: Batch, kernels: Kernels, qkv: Tensor, rotation: Tensor) -> Tensor:
            batch = batch.to(kernels.device)
            halves = [half[:, : rotary // 2] for half in rotation.chunk(2, dim=1)]
            return layers[kernels](qkv, torch.cat(halves, dim=1) if rotary else None, batch, batch.choosers)

        steps = [(batch, attention_inputs(heads, len(batch.tokens), self._dtype)) for batch in sample_steps()]
        return max(self._compare(partial(attend, batch), *inputs) for batch, inputs in steps)

    def recurrence(self, rule: DeltaRule) -> float:
        """A snapshot is taken and used in one step, and the next step goes on from the stored states."""
        layers = {each: each.recurrence(rule, 3) for each in self._both}
        width = rule.convolution.shape[1] + rule.value_heads * (rule.value_dim + 2)
        steps = [(0, 19, -1, 0), (19, 19, 0, 1), (19, 21, 1, 2)], [(0, 1, 0, 0), (1, 5, 2, 2)]
        return max(
            self._compare(
                lambda each, *inputs: layers[each](*inputs),
                *(self._noise(spans[-1][1], width), torch.tensor(spans, dtype=torch.int32)),
            )
            for spans in steps
        )

    def experts(self, shape: ExpertShape) -> float:
        """With few tokens and with many, which are tiled differently. The second expert gets none."""
        kernels, reference = self._both
        assert isinstance(kernels, GroupingKernels)
        generator = torch.Generator(kernels.device).manual_seed(0)  # real experts are too large for the host
        noise = partial(torch.randn, generator=generator, dtype=self._dtype, device=kernels.device)
        up, down = (
            Stack(noise(3, outputs, inputs).mul_(inputs**-0.5), noise(3, outputs) if shape.biased else None)
            for outputs, inputs in ((2 * shape.inner, shape.hidden), (shape.hidden, shape.inner))
        )
        gate = partial(reference.gate, activation="silu")
        layers: dict[Kernels, Mixture] = {
            kernels: kernels.mixture(up, gate, down),
            reference: SeparateExperts(up.linears(reference), gate, down.linears(reference)),
        }
        return max(
            self._compare(
                lambda each, *inputs: layers[each](*inputs),
                self._noise(tokens, shape.hidden),
                (torch.arange(tokens)[:, None] + torch.arange(2)) % 2 * 2,
                self._noise(tokens, 2).sigmoid(),
            )
            for tokens in (3, 70)
        )

    def _compare(self, compute: Callable[..., Tensor], *inputs: Tensor) -> float:
        results = [compute(each, *(x.to(each.device, copy=True) for x in inputs)) for each in self._both]
        return relative_error(*(result.cpu() for result in results))

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._dtype)


def attention_inputs(heads: Heads, tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`qkv` and `rotation`, on the CPU."""
    generator = torch.Generator().manual_seed(tokens)
    qkv = torch.randn(tokens, (heads.query + 2 * heads.key_value) * heads.dim, generator=generator)
    # Scores of about one size whatever the scale, so that no softmax is flat or all on one key.
    qkv[:, : heads.query * heads.dim] /= heads.scale * heads.dim**0.5
    angles = torch.rand(tokens, heads.dim // 2, generator=generator) * 6
    return qkv.to(dtype), torch.cat([angles.cos(), angles.sin()], dim=1)


def sample_batch(
    chunks: list[tuple[list[int], int, int]], copies: Sequence[tuple[int, int, int]] = ()
) -> Batch:
    """Each chunk is a page table and a range of positions. Its last tokens choose."""
    positions = [position for _, start, stop in chunks for position in range(start, stop)]
    owners = [owner for owner, (_, start, stop) in enumerate(chunks) for _ in range(start, stop)]
    width = max(len(table) for table, _, _ in chunks)
    tables = [table + [0] * (width - len(table)) for table, _, _ in chunks]
    choosers = [index for index, owner in enumerate(owners) if chunks[owner][2] - positions[index] <= 4]
    ints = partial(torch.tensor, dtype=torch.int32)
    tokens = ints(positions) % 7
    return Batch(
        tokens, ints(positions), ints(owners), ints(tables), ints(copies).view(-1, 3), ints(choosers)
    )


def _describe(heads: Heads) -> str:
    extras = {"window": heads.window, "soft cap": heads.softcap, "norms": heads.norm, "sinks": heads.sinks}
    shape = f"{heads.query} by {heads.key_value} heads of {heads.dim}"
    return ", ".join([shape, *(name for name, value in extras.items() if value is not None)])
