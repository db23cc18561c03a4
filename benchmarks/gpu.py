"""Tokens a second for a random-weight model of Llama 3 8B's shape, and their share of the card's matrix rate.

    python -m benchmarks.gpu

Nothing is downloaded. The loads have the lengths and the sharing of three kinds of job. `--tiny` checks
the benchmark itself on any device, and its figures mean nothing.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine import loader
from batchgen.engine.gpu.start import build_checked
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.models.config import DecoderConfig
from batchgen.engine.models.decoder import Decoder
from batchgen.engine.models.families import decoder_config
from batchgen.engine.models.tensors import Tensors
from batchgen.engine.models.weights import Weights
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.tools.doctor import hardware
from benchmarks.ceiling import layer_flops

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
EIGHT_B, TINY = (4096, 14336, 32, 32, 8, 128256), (64, 64, 1, 1, 1, 96)


@dataclass(frozen=True)
class Load:
    """Lengths are in tokens."""

    rows: int
    preamble: int
    document: int  # shared by five rows
    own: int
    answer: str  # a letter for each choice, F among few tokens or M among many, and a dot for a forced token

    def requests(self, width: int) -> Iterator[Request]:
        rng, masks = random.Random(0), {"M": AnyToken(width).allowed(), "F": AnyToken(8).allowed()}

        def text(length: int) -> list[int]:
            return rng.choices(range(width), k=length)

        preamble, document = text(self.preamble), []
        for row in range(self.rows):
            document = document if row % 5 else text(self.document)
            yield Request(
                preamble + document + text(self.own), Scripted(self.answer, masks), len(self.answer)
            )


LOADS = {
    "classify": Load(16384, 700, 0, 20, "..F.F.."),
    "extract": Load(4096, 400, 0, 40, "...MMM" + ".....F." * 6 + "....MM."),
    "docqa": Load(8192, 100, 170, 20, "...MMMMMM"),
}


class Scripted:
    wants_odds = wants_mass = False

    def __init__(self, script: str, masks: dict[str, NDArray[np.uint32]]) -> None:
        self._rest, self._masks = script, masks

    @property
    def done(self) -> bool:
        return not self._rest

    def forced(self) -> list[int]:
        before, self._rest = len(self._rest), self._rest.lstrip(".")
        return [1] * (before - len(self._rest))

    def allowed(self) -> NDArray[np.uint32]:
        return self._masks[self._rest[0]]

    def accept(self, token: int) -> None:
        self._rest = self._rest[1:]

    def fork(self) -> "Scripted":
        return Scripted(self._rest, self._masks)


class RandomWeights(Weights):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__(Tensors([]))
        self._kind = {"device": kernels.device, "dtype": kernels.dtype}

    def get(self, name: str, *shape: int, stored_as: str | None = None) -> Tensor:
        return torch.randn(shape, **self._kind) * shape[1] ** -0.5 if shape[1:] else torch.ones(shape)

    packed = rows = get


def matrix_rate(config: DecoderConfig, kernels: Kernels, rows: int) -> float:
    """FLOP/s over one layer's matrices, repeated for as long as a whole pass."""
    kind = {"device": kernels.device, "dtype": kernels.dtype}
    products = [
        (kernels.linear(torch.randn(shape, **kind), None), torch.randn(rows, shape[1], **kind))
        for shape in config.layer_shapes
    ]
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        for product, x in products * config.num_layers:
            out = product(x)
        out[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return layer_flops(config) * rows / statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU with 24 GB or more, and a CUDA build of torch")
    raw = dict(zip(SIZES, TINY if tiny else EIGHT_B, strict=True))
    config = decoder_config({"model_type": "llama", **raw}, "bfloat16")
    settings = EngineSettings(kernels="triton", speculate="off")
    with torch.inference_mode():
        kernels = loader.choose_kernels(settings, Precision())
        model = build_checked(
            lambda own: Decoder(config, RandomWeights(own), own), kernels, config.vocab_size
        )
        rate = matrix_rate(config, kernels, 8 if tiny else 8192)
    print(
        json.dumps(
            {"card": hardware(kernels.device), "kernels": model.kernels_name, "tflops": round(rate / 1e12, 1)}
        )
    )
    for name, load in ({"tiny": Load(2, 9, 9, 3, ".M.F.")} if tiny else LOADS).items():
        demand = Demand(load.rows, load.preamble + load.document + load.own + len(load.answer), load.preamble)
        engine = loader.start_engine(model, settings, demand)
        for _ in range(2):  # the first pass compiles kernels and captures graphs
            engine.scheduler.pool.forget()
            requests, before, start = (
                list(load.requests(config.vocab_size)),
                engine.totals.computed_tokens,
                time.perf_counter(),
            )
            answered = sum(not done.error for done in engine.generate(requests))
            seconds = time.perf_counter() - start
        tokens = (engine.totals.computed_tokens - before) / seconds
        figures = {"rows_per_second": round(answered / seconds, 1), "tokens_per_second": round(tokens)}
        print(
            json.dumps(
                {
                    "load": name,
                    **figures,
                    "share_of_matrix_rate": round(tokens * layer_flops(config) / rate, 3),
                }
            ),
            flush=True,
        )
        del engine


if __name__ == "__main__":
    main()
