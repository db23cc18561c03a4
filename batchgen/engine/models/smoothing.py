"""Builds an int8 model in which large input channels have handed part of their size to the weights.

This is SmoothQuant (Xiao et al., 2023). Which channels are large depends on the model and hardly on the text,
so a first build reads some random tokens to find them. No row of a job is involved, and the sums here are
numpy's, which no thread count changes. So the same model always gets the same factors.

The same tokens show whether the model can bear a cache of 8 bits. One with very large keys cannot.
"""

import gc
import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.int8 import NativeInt8Kernels
from batchgen.engine.kernels.interface import Activation, Heads, Kernels, Linear, OutputHead, PagedAttention
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.pages import pages_for
from batchgen.engine.scheduler import NO_STATE

log = logging.getLogger(__name__)

TOKENS = 96
# The most that an 8-bit cache may change a layer's attention by, as a share of its size. With every layer at
# this limit it would cost about as much accuracy as the 8-bit products do. SmolLM2 and GPT-2 stay under 0.03.
ATTENTION_ERROR = 0.05
WEIGHT_ROWS = 1024  # about as many as it takes to tell the size of a weight's channels


def build_smoothed(build: Callable[[Kernels], BuiltModel], plain: NativeInt8Kernels) -> BuiltModel:
    """Both builds ask for their matrices in the same order. The first is gone before the second begins."""
    observer = _Observer(plain.library.build, plain.operands)
    _read_random_tokens(build(observer))
    gc.collect()  # transformers' modules may refer to each other
    inputs = iter(observer.squares)

    def factors(weight: Tensor) -> Tensor:
        sample = weight[:: max(1, len(weight) // WEIGHT_ROWS)].float().numpy()
        weights = np.einsum("ij,ij->j", sample, sample)
        return torch.from_numpy((_evened(weights) / _evened(next(inputs))) ** 0.25).float()

    smoothed = NativeInt8Kernels(plain.library.build, plain.operands, factors)
    if all(error <= ATTENTION_ERROR for error in observer.attention_errors):
        return build(smoothed.with_byte_cache())
    log.info("This model's attention is too sensitive for a KV cache of 8 bits, so it keeps a wider one.")
    return build(smoothed)


class _Observer(NativeInt8Kernels):
    """Adds up the squares of each matrix's input channels. Every token counts alike, however large."""

    def __init__(self, build: str, operands: torch.dtype) -> None:
        super().__init__(build, operands)
        self.squares: list[NDArray[np.float64]] = []
        self.attention_errors: list[float] = []

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention:
        wide, narrow = super().attention(heads, num_pages), self.with_byte_cache().attention(heads, num_pages)

        def observed(qkv: Tensor, rotation: Tensor | None, batch: Batch, queries: Tensor) -> Tensor:
            results = [each(qkv, rotation, batch, queries) for each in (wide, narrow)]
            exact, rounded = (each.double().numpy() for each in results)
            shares = np.square(rounded - exact).sum(axis=1) / (np.square(exact).sum(axis=1) + 1e-30)
            self.attention_errors.append(float(np.sqrt(shares.mean())))
            return results[0]

        return observed

    def output_head(self, weight: Tensor) -> OutputHead:
        observed = self._int8_matrix(weight[:1], None, torch.float32)  # its logits are not needed
        return lambda hidden, tokens: observed(hidden).expand(-1, len(weight if tokens is None else tokens))

    def _int8_matrix(
        self, weight: Tensor, bias: Tensor | None, result: torch.dtype, activation: Activation | None = None
    ) -> Linear:
        matrix, squares = super()._int8_matrix(weight, bias, result, activation), np.zeros(weight.shape[1])
        self.squares.append(squares)

        def observed(x: Tensor) -> Tensor:
            own = np.square(x.float().nan_to_num(0, 0, 0).numpy(), dtype=np.float64)
            squares[:] += (own / (own.sum(axis=1, keepdims=True) + 1e-30)).sum(axis=0)
            return matrix(x)

        return observed


def _read_random_tokens(model: BuiltModel) -> None:
    """They are from the start of the vocabulary, where tokenizers keep the common ones."""
    count = min(TOKENS, model.config.context_length)
    generator, places = torch.Generator().manual_seed(0), torch.arange(count, dtype=torch.int32)
    batch = Batch(
        tokens=torch.randint(max(1, model.config.vocab_size // 4), (count,), generator=generator).int(),
        positions=places,
        owners=torch.zeros_like(places),
        page_tables=places[None, : pages_for(count)],
        copies=places.new_empty(0, 3),
        choosers=places,
        spans=places.new_tensor([[0, count, NO_STATE, 0]]),
    )
    with torch.inference_mode():
        model.head(model.forward(batch, model.new_cache(pages_for(count), 1)), None)


def _evened(squares: NDArray[np.floating]) -> NDArray[np.float64]:
    """So that a channel that was idle in the sample, or an expert that was, is not taken to be so always."""
    wide = squares.astype(np.float64)
    floor = max(float(np.median(wide)), 1e-3 * float(wide.mean())) or 1.0
    return wide / floor + 1
