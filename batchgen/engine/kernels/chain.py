"""Runs a decoder's plain layers from calls that are laid out once, with no Python or allocation between them.

A kernel pushes the interpreter out of the processor's cache, so a call made from Python costs some 25 µs.
With a small model that is a twentieth of a step.
"""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.library import address, arguments
from batchgen.engine.kernels.matrices import Matrix, Product
from batchgen.engine.kernels.native import AddRmsNorm, Attend, NativeAttention, NativeKernels

_Calls = arguments("calls", "count")
_INDICES = ("positions", "owners", "page_tables", "copies")


@dataclass(frozen=True)
class Link:
    norms: tuple[Tensor, Tensor]
    matrices: tuple[Matrix, ...]  # QKV, attention's output, the gated one, and down
    attention: NativeAttention
    rope: str | None


class LayerChain:
    """One step at a time may use it."""

    def __init__(self, kernels: NativeKernels, links: Sequence[Link], epsilon: float) -> None:
        self._links, self._dtype, library = links, kernels.dtype, kernels.library
        self._run = library.function("run_calls")
        width = len(links[0].norms[0])
        norms = [
            [AddRmsNorm(weight=x.data_ptr(), width=width, epsilon=epsilon) for x in k.norms] for k in links
        ]
        self._norms = _table(AddRmsNorm, norms)
        self._products = _table(Product, [[matrix.arguments() for matrix in link.matrices] for link in links])
        self._attentions = _table(Attend, [[link.attention.arguments()] for link in links])
        self._windowed = np.array([link.attention.heads.window is not None for link in links])
        ropes = np.array([link.rope or "" for link in links])
        self._rotated = {name: ropes == name for name in set(ropes) - {""}}
        self._widths = [width, *(int(self._products["columns"][:, n].max()) for n in (0, 2))]
        self._widths.append(int(self._products["depth"][:, 1].max()))

        norm, self._calls = library.pointer("add_rms_norm", kernels.dtype), []
        for n, link in enumerate(links):
            calls = []  # each a kernel, and its arguments
            for at, matrix in enumerate(link.matrices):
                if at % 2 == 0 and matrix.takes_norm:
                    self._products["norm"][n, at] = self._norms[n, at // 2 :].ctypes.data
                elif at % 2 == 0:
                    calls.append((norm, self._norms[n, at // 2 :].ctypes.data))
                elif at == 1:
                    calls.append((link.attention.kernel, self._attentions[n].ctypes.data))
                calls.append((matrix.kernel, self._products[n, at:].ctypes.data))
            self._calls.append(np.array(calls, np.uint64))
        self._layers = [_Calls(calls.ctypes.data, len(calls)) for calls in self._calls]

    def __len__(self) -> int:
        return len(self._links)

    def __call__(
        self, x: Tensor, residual: Tensor, rotations: Mapping[str, Tensor], batch: Batch, queries: Tensor
    ) -> None:
        """Takes `x` and `residual` through all its layers, in place. `queries` lists every token."""
        rows, norms, products, attentions = len(x), self._norms, self._products, self._attentions
        room = [torch.empty(rows, width, dtype=self._dtype) for width in self._widths]
        hidden, (normed, qkv, inner, attended) = address(x, self._dtype), (each.data_ptr() for each in room)
        norms["x"], norms["residual"], norms["out"] = hidden, address(residual, torch.float32), normed
        products["x"], products["out"] = (normed, attended, normed, inner), (qkv, hidden, inner, hidden)
        attentions["qkv"], attentions["out"] = qkv, attended
        attentions["queries"] = address(queries, torch.int32)
        for name in _INDICES:
            attentions[name] = address(getattr(batch, name), torch.int32)
        if len(batch.window_owners):
            attentions["owners"][self._windowed] = address(batch.window_owners, torch.int32)
            attentions["copies"][self._windowed] = address(batch.window_copies, torch.int32)
        for name, layers in self._rotated.items():
            attentions["rotation"][layers] = address(rotations[name], torch.float32)
            attentions["rotary_dim"][layers] = rotations[name].shape[1]
        norms["rows"] = products["rows"] = attentions["tokens"] = attentions["num_queries"] = rows
        attentions["num_copies"], attentions["table_width"] = len(batch.copies), batch.page_tables.shape[1]
        for layer in self._layers:  # one at a time, so that a signal need not wait for a whole step
            self._run(layer)


def _table(kind: type[ctypes.Structure], rows: Sequence[Sequence[ctypes.Structure]]) -> Any:
    """Structs as an array, in which one assignment sets a field of them all."""
    data = bytearray(b"".join(bytes(each) for row in rows for each in row))
    return np.frombuffer(data, np.dtype(kind)).reshape(len(rows), -1)
