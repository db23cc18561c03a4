"""The most rows a second that a job could reach here if matrix products were its only cost."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from batchgen.engine.kernels.builds import WITH_INT16, usable_builds
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.onednn import OneDnnLinear, has_onednn_bf16
from batchgen.engine.models.config import DecoderConfig

ROWS = 256
ENOUGH_WEIGHTS = 200_000_000  # more than a cache holds, so that further layers would only take time
Product = Callable[[Tensor], Tensor]


def layer_flops(config: DecoderConfig) -> int:
    """For one token."""
    return 2 * config.num_layers * sum(outputs * inputs for outputs, inputs in config.layer_shapes)


class MatrixRates:
    """Passes through a model's layer matrices at 256 rows, in each way that this machine has.

    Packed bf16 is the fastest where the processor has bf16 instructions. Elsewhere it is emulated and would
    set a ceiling that is too easy, so the fastest way counts. The int16 products of `avx512_zen` are left
    out, so that a share means the same on every processor with bf16.
    """

    def __init__(self, config: DecoderConfig) -> None:
        layers = min(config.num_layers, -(-2 * ENOUGH_WEIGHTS * config.num_layers // layer_flops(config)))
        self._flops = layer_flops(config) * layers / config.num_layers * ROWS
        shapes = config.layer_shapes * layers
        weights = [torch.randn(shape).bfloat16() for shape in shapes]
        ways: dict[str, tuple[torch.dtype, Callable[[Tensor], Product]]] = {
            "torch float32": (torch.float32, _torch_product)
        }
        if has_onednn_bf16():
            ways["packed bf16"] = torch.bfloat16, lambda weight: OneDnnLinear(weight, None)
        for build in usable_builds()[-1:]:
            operands = torch.int16 if build in WITH_INT16 else torch.float32
            ways["native"] = torch.float32, partial(_native_product, NativeKernels(build, operands))
        self._passes = {
            name: [(make(weight), inputs[weight.shape[1]]) for weight in weights]
            for name, (dtype, make) in ways.items()
            for inputs in [{depth: torch.randn(ROWS, depth).to(dtype) for _, depth in config.layer_shapes}]
        }
        first = {name: self._rate(name, 2) for name in self._passes}
        self._passes = {
            name: way for name, way in self._passes.items() if first[name] > max(first.values()) / 2
        }

    def measure(self, passes: int = 5) -> dict[str, float]:
        """FLOP/s, as the median of `passes`."""
        return {name: self._rate(name, passes) for name in self._passes}

    def _rate(self, name: str, passes: int) -> float:
        seconds = []
        with torch.inference_mode():
            for _ in range(passes):
                start = time.perf_counter()
                for product, x in self._passes[name]:
                    product(x)
                seconds.append(time.perf_counter() - start)
        return self._flops / statistics.median_low(seconds)


def _torch_product(weight: Tensor) -> Product:
    wide = weight.float()
    return lambda x: torch.nn.functional.linear(x, wide)


def _native_product(kernels: NativeKernels, weight: Tensor) -> Product:
    return kernels.linear(weight, None)
