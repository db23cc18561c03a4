"""Replays the forward pass as a CUDA graph, so that a small step does not wait for hundreds of launches.

A graph has fixed sizes and addresses. So a step is padded to a bucket, and uploaded to the one buffer that
all the graphs read. A step that fits no bucket runs without a graph.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.selfcheck import TOLERANCES, relative_error, summary_of
from batchgen.engine.kernels.triton.plan import SHARED_LEVELS, TILE_TOKENS
from batchgen.engine.kernels.triton.staging import Arrays, padded_size, planned_batch, upload

# Beyond the last, a step lasts long enough to hide its launches.
BUCKETS = (8, 16, *range(32, 512, 32), *range(512, 2049, 128))
BUFFER_BYTES = 48 << 20  # most of it for masks
_FEWEST_ROWS = 128  # room for a draft's choices, however few the sequences

Forward = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Graph:
    replay: Callable[[], object]
    output: Tensor  # valid until any graph is replayed, since they share their memory


class Graphs:
    """Each is captured when its bucket is first needed, and kept only if it repeats an uncaptured pass."""

    def __init__(self, forward: Forward, device: torch.device, max_sequences: int, wanted_tiles: int) -> None:
        self.captured: dict[int, Graph] = {}
        self.problem: str | None = None  # why no more graphs are used
        self._forward = forward
        self._rows = max(max_sequences, _FEWEST_ROWS)
        self._wanted_tiles = wanted_tiles
        self._buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._capture = _CudaCapture(device) if device.type == "cuda" else _imitate_capture

    def run(self, batch: Batch, arrays: Arrays) -> tuple[Tensor, Mapping[str, Tensor]] | None:
        """The choosers' states, with rows of padding after them, and `arrays` on the device."""
        bucket = next((size for size in BUCKETS if size >= len(batch.tokens)), None)
        if self.problem or bucket is None or (padded := self._padded(arrays, bucket)) is None:
            return None
        uploaded = upload(padded, self._buffer.device, into=self._buffer)
        if graph := self.captured.get(bucket):
            graph.replay()
            return graph.output, uploaded
        static = planned_batch(batch, uploaded, self._most_parts(bucket))
        return self._first_run(bucket, lambda: self._forward(static)), uploaded

    def _first_run(self, bucket: int, forward: Callable[[], Tensor]) -> Tensor:
        """A pass can be repeated, since it only writes the same keys and values to the same slots again."""
        expected = forward()  # it also compiles and loads the kernels, which a capture must not
        try:
            graph = self._capture(forward)
            graph.output.fill_(torch.nan)
            graph.replay()
            error = relative_error(graph.output, expected)
            if error <= TOLERANCES[expected.dtype]:
                self.captured[bucket] = graph
                return expected
            self.problem = f"its result is off by {error:.2g}"
        except Exception as failure:
            self.problem = summary_of(failure)
        return forward()  # the graph may have written to the cache

    def _most_parts(self, tokens: int) -> int:
        return (SHARED_LEVELS + 1) * tokens + self._wanted_tiles * min(tokens, TILE_TOKENS)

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
        if parts > self._most_parts(tokens) or any(
            len(arrays[name]) > size for name, (size, _) in shapes.items()
        ):
            return None
        padded = {}
        for name, (size, filling) in shapes.items():
            padded[name] = np.full((size, *arrays[name].shape[1:]), filling, np.int32)
            padded[name][: len(arrays[name])] = arrays[name]
        # A graph needs the address of the page tables but not their size, so they come first of the rest.
        padded["page_tables"] = arrays["page_tables"]
        padded |= {name: array for name, array in arrays.items() if name not in padded}
        return padded if sum(padded_size(array.nbytes) for array in padded.values()) <= BUFFER_BYTES else None


class _CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, forward: Callable[[], Tensor]) -> Graph:
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        # The outer block also puts the stream back when a capture fails, which the inner one does not.
        with torch.cuda.stream(stream):
            forward()  # cuBLAS sets up a workspace for each stream
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                output = forward()
        return Graph(graph.replay, output)


def _imitate_capture(forward: Callable[[], Tensor]) -> Graph:
    """For Triton's interpreter. As a graph does, it runs again on the tensors that it was first given."""
    output = forward()
    return Graph(lambda: output.copy_(forward()), output)
