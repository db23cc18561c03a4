"""Replays the forward pass as a CUDA graph, so that a small step does not wait for hundreds of launches.

A graph has fixed sizes and addresses. So a step is padded to a bucket, and uploaded to the one buffer that
all the graphs read. A step that fits no bucket runs without a graph.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.gpu.device import taken_on
from batchgen.engine.kernels.faults import AVOID_GRAPHS, raise_if_lost, summary_of
from batchgen.engine.kernels.selfcheck import TOLERANCES, relative_error
from batchgen.engine.kernels.triton.plan import SHARED_LEVELS, TILE_TOKENS
from batchgen.engine.kernels.triton.staging import (
    BY_KIND_OF_LAYER,
    Arrays,
    padded_size,
    planned_batch,
    upload,
)
from batchgen.engine.models.config import DecoderConfig
from batchgen.engine.scheduler import Limits

# Beyond the last, a step lasts long enough to hide its launches.
BUCKETS = (8, 16, *range(32, 512, 32), *range(512, 2049, 128))
BUFFER_BYTES = 48 << 20  # most of it for masks
_FEWEST_ROWS = 128  # room for a draft's choices, however few the sequences
_WAVES = 4  # launches of each recurrent layer: enough to take a snapshot and use it
# Allowances, in bytes, for what torch does not count.
_WORKSPACE = 64 << 20  # cuBLAS's for the capturing stream, and the pool's small blocks
_DRIVER_PER_LAYER = 256 << 10  # the driver's record of one layer's launches in one graph

Forward = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Graph:
    replay: Callable[[], object]
    output: Tensor  # valid until any graph is replayed, since they share their memory


@dataclass(frozen=True)
class GraphBudget:
    """In bytes."""

    pool: int  # for the tensors of one pass, which all the graphs share, and for each one's output
    total: int

    @classmethod
    def of(
        cls, config: DecoderConfig, dtype: torch.dtype, limits: Limits, wanted_tiles: int
    ) -> "GraphBudget":
        """As if all of a layer's tensors were alive at once, which leaves room for gaps between them."""
        buckets = [size for size in BUCKETS if size <= (_bucket(limits.max_batch_tokens) or BUCKETS[-1])]
        queries, rows = config.num_heads * config.head_dim, max(limits.max_sequences, _FEWEST_ROWS)
        deltas = {layer.delta for layer in config.layers if layer.delta}
        values = 4 * config.hidden_size + 2 * queries + sum(map(sum, config.layer_shapes))
        values += sum(each.num_parameters // each.hidden_size for each in deltas)
        a_pass = buckets[-1] * (values * dtype.itemsize + 4 * (config.hidden_size + config.head_dim))
        parts = _most_parts(buckets[-1], wanted_tiles) * 4 * (queries + config.num_heads)
        outputs = sum(min(size, rows) for size in buckets) * config.hidden_size * dtype.itemsize
        pool, driver = a_pass + parts + outputs, len(buckets) * config.num_layers * _DRIVER_PER_LAYER
        return cls(pool, pool + driver + _WORKSPACE + BUFFER_BYTES)


class Graphs:
    """Each is captured when its bucket is first needed, and kept only if it repeats an uncaptured pass.

    What each takes from the device is measured, and none is captured once the budget is spent.
    """

    def __init__(
        self,
        forward: Forward,
        device: torch.device,
        max_sequences: int,
        wanted_tiles: int,
        budget: GraphBudget,
    ) -> None:
        self.captured: dict[int, Graph] = {}
        self.problem: str | None = None  # why no more graphs are used
        self._forward = forward
        self._rows = max(max_sequences, _FEWEST_ROWS)
        self._wanted_tiles = wanted_tiles
        self._buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._spare = budget.total - BUFFER_BYTES
        self._capture = _CudaCapture(device, budget.pool) if device.type == "cuda" else _imitate_capture

    def run(self, batch: Batch, arrays: Arrays) -> tuple[Tensor, Mapping[str, Tensor]] | None:
        """The choosers' states, with rows of padding after them, and `arrays` on the device."""
        bucket = _bucket(len(batch.tokens))
        if self.problem or bucket is None or (bucket not in self.captured and self._spare <= 0):
            return None
        if (padded := self._padded(arrays, bucket)) is None:
            return None
        uploaded = upload(padded, self._buffer.device, into=self._buffer)
        if graph := self.captured.get(bucket):
            graph.replay()
            return graph.output, uploaded
        forward = partial(
            self._forward, planned_batch(batch, uploaded, _most_parts(bucket, self._wanted_tiles))
        )
        if not len(batch.spans):
            return self._first_run(bucket, forward), uploaded
        # A pass would move the recurrent states on, so the trial passes are given no slots.
        slots = uploaded["spans"][:, 1:, 2:]
        real = slots.clone()
        slots.fill_(-1)
        self._first_run(bucket, forward)
        slots.copy_(real)
        return forward(), uploaded

    def _first_run(self, bucket: int, forward: Callable[[], Tensor]) -> Tensor:
        """A pass can be repeated, since it only writes the same keys and values to the same slots again."""
        expected = forward()  # it also compiles and loads the kernels, which a capture must not
        device = self._buffer.device
        try:
            before = taken_on(device)
            graph = self._capture(forward)
            graph.output.fill_(torch.nan)
            graph.replay()
            error = relative_error(graph.output, expected)
            self._spare -= max(0, taken_on(device) - before)
            if error <= TOLERANCES[expected.dtype]:
                self.captured[bucket] = graph
                return expected
            self.problem = f"its result is off by {error:.2g}"
        except Exception as failure:
            raise_if_lost(device, "the capture of a CUDA graph", AVOID_GRAPHS)
            self.problem = summary_of(failure)
        return forward()  # the graph may have written to the cache

    def _padded(self, arrays: Arrays, tokens: int) -> dict[str, NDArray[Any]] | None:
        """Padding is token 0 at position 0 with no slot and no parts, tiles of no tokens and empty copies."""
        rows, parts = min(tokens, self._rows), int(arrays["parts"][-1])
        shapes = {  # each array's length and its filling
            "tokens": (tokens, 0),
            "positions": (tokens, 0),
            "slots": (tokens, -1),
            "parts": (tokens + 1, parts),
            "choosers": (rows, 0),
            "slot_copies": (tokens // 8 + 8, -1),
            "tiles": (rows + tokens // 4 + self._wanted_tiles, 0),
        }
        shapes |= {f"window_{name}": shapes[name] for name in BY_KIND_OF_LAYER if f"window_{name}" in arrays}
        if parts > _most_parts(tokens, self._wanted_tiles) or any(
            len(arrays[name]) > size for name, (size, _) in shapes.items()
        ):
            return None
        padded = {}
        for name, (size, filling) in shapes.items():
            padded[name] = np.full((size, *arrays[name].shape[1:]), filling, np.int32)
            padded[name][: len(arrays[name])] = arrays[name]
        if len(waves := arrays["spans"]):
            if len(waves) > _WAVES or waves.shape[1] > 1 + rows:
                return None
            padded["spans"] = np.zeros((_WAVES, 1 + rows, 4), np.int32)
            padded["spans"][: len(waves), : waves.shape[1]] = waves
        # A graph needs the address of the page tables but not their size, so they come first of the rest.
        padded["page_tables"] = arrays["page_tables"]
        padded |= {name: array for name, array in arrays.items() if name not in padded}
        return padded if sum(padded_size(array.nbytes) for array in padded.values()) <= BUFFER_BYTES else None


def _bucket(tokens: int) -> int | None:
    return next((size for size in BUCKETS if size >= tokens), None)


def _most_parts(tokens: int, wanted_tiles: int) -> int:
    return (SHARED_LEVELS + 1) * tokens + wanted_tiles * min(tokens, TILE_TOKENS)


class _CudaCapture:
    def __init__(self, device: torch.device, pool_bytes: int) -> None:
        self._unreserved = pool_bytes
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, forward: Callable[[], Tensor]) -> Graph:
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        # The outer block also puts the stream back when a capture fails, which the inner one does not.
        with torch.cuda.stream(stream):
            forward()  # cuBLAS sets up a workspace for each stream
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                # One block, freed at once, for every graph to cut its tensors from. Otherwise a bucket that
                # is larger than those before it could reuse none of their blocks.
                torch.empty(self._unreserved, dtype=torch.uint8, device=stream.device)
                self._unreserved, output = 0, forward()
        return Graph(graph.replay, output)


def _imitate_capture(forward: Callable[[], Tensor]) -> Graph:
    """For Triton's interpreter. As a graph does, it runs again on the tensors that it was first given."""
    output = forward()
    return Graph(lambda: output.copy_(forward()), output)
