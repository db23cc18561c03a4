"""Puts one step on the GPU's stream: an upload, the forward pass, the choices and a download."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.gpu.choosing import Choosing
from batchgen.engine.gpu.device import free_on
from batchgen.engine.gpu.engine import Pending
from batchgen.engine.gpu.graphs import GraphBudget, Graphs
from batchgen.engine.kernels.faults import AVOID_GRAPHS, AVOID_KERNELS, raise_if_lost
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.kernels.triton.staging import Arrays, planned_batch, upload
from batchgen.engine.models.followers import Followers
from batchgen.engine.models.sharded import ShardedModel
from batchgen.engine.sampler import Chosen
from batchgen.engine.sequence import Choice
from batchgen.errors import BatchgenError

log = logging.getLogger(__name__)

WITHOUT_GRAPHS = "Going on without CUDA graphs, which slows small steps. A check of one failed (%s)."
NO_ROOM_FOR_GRAPHS = (
    "Going on without CUDA graphs, which slows small steps. They need %.1f GB, and the cache leaves less. "
    "Lower `engine.kv_cache`."
)


class DeviceModel(Protocol):
    def forward(self, batch: Batch, cache: Any) -> Tensor: ...

    def logits(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        """As `Model.head`, but they stay on the device."""


class Launcher:
    def __init__(
        self,
        model: DeviceModel,
        kernels: TritonKernels,
        cache: Any,
        *,
        graph_rows: int = 0,
        budget: GraphBudget | None = None,
    ) -> None:
        """`graph_rows` is the most sequences in a step. Without a `budget`, no graph is captured."""
        self._kernels, self._logits = kernels, model.logits
        self._forward = partial(model.forward, cache=cache)
        self._followers = model.followers if isinstance(model, ShardedModel) else None
        self.graphs = None
        if budget and budget.total > free_on(kernels.device):
            log.warning(NO_ROOM_FOR_GRAPHS, budget.total / 1e9)
        elif budget:
            self.graphs = Graphs(self._forward, kernels.device, graph_rows, kernels.wanted_tiles, budget)

    def __call__(self, batch: Batch, choices: Sequence[Choice]) -> Pending:
        """Returns without waiting for the GPU. The result does not keep the launcher, and so its cache."""
        device, choosing = self._kernels.device, Choosing(choices)
        on_device = torch.cuda.device(device.index if device.type == "cuda" else -1)
        remedy = AVOID_GRAPHS if self.graphs and self.graphs.captured else AVOID_KERNELS
        guarded = partial(_guarded, device, self._followers, remedy)
        with guarded(), torch.inference_mode(), on_device:
            hidden, uploaded = self._pass(batch, choosing.arrays())
            results = _download(choosing.launch(self._logits, hidden, uploaded))
        if self.graphs and self.graphs.problem:
            log.warning(WITHOUT_GRAPHS, self.graphs.problem)
            self.graphs = None

        def wait() -> list[Chosen]:
            with guarded():
                arrived = results()
            return choosing.read(arrived.numpy())

        return wait

    def _pass(self, batch: Batch, besides: Arrays) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The choosers' states, and `besides` on the device."""
        kernels = self._kernels
        if self._followers:  # each shard plans and uploads the batch for itself
            return self._forward(batch), upload(besides, kernels.device)
        plan = kernels.plan(batch)
        arrays = {**kernels.arrays(batch, plan), **besides}
        if replayed := self.graphs and self.graphs.run(batch, arrays):
            return replayed
        uploaded = upload(arrays, kernels.device)
        return self._forward(planned_batch(batch, uploaded, plan.num_parts)), uploaded


@contextmanager
def _guarded(device: torch.device, followers: Followers | None, remedy: str) -> Iterator[None]:
    with followers.awaited() if followers else nullcontext():
        try:
            yield
        except BatchgenError:
            raise
        except Exception:
            raise_if_lost(device, "a step", remedy)
            raise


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
