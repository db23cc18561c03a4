"""Puts one step on the GPU's stream: an upload, the forward pass, the choices and a download."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.gpu.choosing import Choosing
from batchgen.engine.gpu.engine import Pending
from batchgen.engine.gpu.graphs import Graphs
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.kernels.triton.staging import batch_arrays, planned_batch, upload
from batchgen.engine.sequence import Choice

log = logging.getLogger(__name__)

WITHOUT_GRAPHS = "Going on without CUDA graphs, which slows small steps. A check of one failed (%s)."


@runtime_checkable
class DeviceModel(Protocol):
    def forward(self, batch: Batch, cache: Any) -> Tensor: ...

    def logits(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        """As `Model.head`, but they stay on the device."""


class Launcher:
    def __init__(
        self, model: DeviceModel, kernels: TritonKernels, cache: Any, *, graph_rows: int | None
    ) -> None:
        """`graph_rows` is the most sequences in a step, or None if the model cannot be captured."""
        self._kernels, self._logits = kernels, model.logits
        self._forward = partial(model.forward, cache=cache)
        self.graphs = None
        if graph_rows:
            self.graphs = Graphs(self._forward, kernels.device, graph_rows, kernels.wanted_tiles)

    def __call__(self, batch: Batch, choices: Sequence[Choice]) -> Pending:
        """Returns without waiting for the GPU."""
        device, plan, choosing = self._kernels.device, self._kernels.plan(batch), Choosing(choices)
        arrays = batch_arrays(batch, plan) | choosing.arrays()
        with torch.inference_mode(), torch.cuda.device(device.index if device.type == "cuda" else -1):
            if replayed := self.graphs and self.graphs.run(batch, arrays):
                hidden, uploaded = replayed
            else:
                uploaded = upload(arrays, device)
                hidden = self._forward(planned_batch(batch, uploaded, plan.num_parts))
            results = _download(choosing.launch(self._logits, hidden, uploaded))
        if self.graphs and self.graphs.problem:
            log.warning(WITHOUT_GRAPHS, self.graphs.problem)
            self.graphs = None
        return lambda: choosing.read(results().numpy())


def _download(results: Tensor) -> Callable[[], Tensor]:
    if not results.is_cuda:
        return lambda: results
    host = torch.empty(results.shape, dtype=results.dtype, pin_memory=True)
    host.copy_(results, non_blocking=True)
    arrived = torch.cuda.Event()
    arrived.record()

    def wait() -> Tensor:
        arrived.synchronize()  # not the stream, on which the next step may be running
        return host

    return wait
