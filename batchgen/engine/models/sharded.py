"""`engine.tensor_parallel`: the engine's process holds the first shard, and followers hold the others.

A step's batch goes to the followers through their pipes, and the sums go through torch.distributed.
"""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.faults import raise_if_lost
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.models.build import check_size, open_weights
from batchgen.engine.models.config import DecoderConfig, ModelSource
from batchgen.engine.models.decoder import Decoder, DecoderCache
from batchgen.engine.models.followers import LONGEST_WAIT, Followers, Leader
from batchgen.engine.models.shard import Shard, most_shards
from batchgen.errors import JobError

_TIMEOUT = timedelta(seconds=2 * LONGEST_WAIT)  # so that `Followers` gives up first
# Left to itself, torch's NCCL watchdog aborts the process at an error, before any answer is saved.
_NCCL_ENVIRONMENT = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


@dataclass(frozen=True)
class _Assignment:
    source: ModelSource
    kernels: Callable[[int], Kernels]  # for a rank
    rank: int
    size: int
    meeting: Path


@dataclass(frozen=True, eq=False)
class ShardedCache:
    own: DecoderCache
    key: tuple[int, ...]  # its number and its sizes, from which a follower makes its part


class _Group:
    """It meets through a file and, on a CPU, listens on loopback alone."""

    def __init__(self) -> None:
        self._group: Any = None

    def join(self, meeting: Path, rank: int, size: int, device: torch.device) -> None:
        backends: Any = distributed
        store = backends.FileStore(str(meeting), size)
        if device.type == "cuda":
            os.environ.update({name: x for name, x in _NCCL_ENVIRONMENT.items() if name not in os.environ})
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            self._group = backends.ProcessGroupNCCL(store, rank, size, options)
        else:
            gloo = backends.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _TIMEOUT
            self._group = gloo(store, rank, size, options)
        self.add_up(torch.zeros(1, device=device)).item()  # NCCL connects at its first sum

    def abort(self) -> None:
        """NCCL's kernels spin until this is called. gloo's sums end when a follower's sockets close."""
        if self._group is not None:
            self._group.abort()

    def add_up(self, x: Tensor) -> Tensor:
        if len(x):
            self._group.allreduce([x]).wait()
        return x


class ShardedModel:
    """Once a step has failed the processes are out of step, and the model is `broken` for good."""

    def __init__(self, source: ModelSource, size: int, kernels: Kernels, others: Callable[[int], Kernels]):
        config = self.config = _shardable(source, size)
        on_cpu = kernels.device.type == "cpu"
        check_size(source, kernels, size)
        self.kernels, self.kernels_name = kernels, kernels.name
        self._lock, self._numbers = threading.Lock(), count()
        self._caches: weakref.WeakSet[ShardedCache] = weakref.WeakSet()
        folder, group = Path(tempfile.mkdtemp(prefix="batchgen-shards-")), _Group()
        self.followers = Followers(group.abort)
        dismiss = weakref.finalize(self, _dismiss, self.followers, folder)
        try:
            source = _fetched(source)
            for rank in range(1, size):
                self.followers.start(hold_shard, _Assignment(source, others, rank, size, folder / "meeting"))
            with torch.inference_mode():
                self._own = Decoder(config, open_weights(source), kernels, Shard(0, size, group.add_up))
            self.followers.meet(partial(group.join, folder / "meeting", 0, size, kernels.device))
        except BaseException:
            dismiss()
            raise
        self.precision, self.logits = self._own.precision, self._own.logits
        self.attention_layers = self._own.attention_layers
        sharing = size if on_cpu else 1  # how many shards draw on the memory that the engine counts
        self.cache_bytes_per_token = self._own.cache_bytes_per_token * sharing
        self.state_bytes = self._own.state_bytes * sharing

    @property
    def broken(self) -> bool:
        return self.followers.problem is not None

    def new_cache(self, num_pages: int, num_states: int = 0, window_pages: int = 0) -> ShardedCache:
        key = next(self._numbers), num_pages, num_states, window_pages
        cache = ShardedCache(self._own.new_cache(*key[1:]), key)
        with self._lock:
            self._caches.add(cache)
        return cache

    def forward(self, batch: Batch, cache: ShardedCache) -> Tensor:
        """`batch` is on the host. On a GPU the result is good only once it is `followers.awaited`."""
        with self._lock, self.followers.in_step():
            arrays = {name: x.numpy() for name, x in vars(batch).items()}
            self.followers.send((arrays, cache.key, [each.key for each in self._caches]))
            return _step(self._own, batch, cache.own)

    def head(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        with self.followers.awaited():
            return self._own.head(hidden, tokens)


def hold_shard(leader: Leader) -> None:
    """What a follower's process does."""
    job, group = leader.receive(), _Group()
    with torch.inference_mode():
        kernels, shard = job.kernels(job.rank), Shard(job.rank, job.size, group.add_up)
        decoder = Decoder(job.source.config, open_weights(job.source), kernels, shard)
        leader.ready()
        group.join(job.meeting, job.rank, job.size, kernels.device)
        caches: dict[tuple[int, ...], DecoderCache] = {}
        while True:
            # A kernel may fail after the step's last launch, and the leader would then wait for its sums.
            arrays, key, live = leader.receive(partial(raise_if_lost, kernels.device, "a step"))
            caches = {each: caches[each] for each in live if each in caches}
            if key not in caches:
                torch.cuda.empty_cache()  # else small new tensors would each pin a block of the last cache
                caches[key] = decoder.new_cache(*key[1:])
            _step(decoder, Batch(**{name: torch.tensor(x) for name, x in arrays.items()}), caches[key])


def _step(decoder: Decoder, batch: Batch, cache: DecoderCache) -> Tensor:
    kernels = decoder.kernels
    if kernels.kind != "triton":
        return decoder.forward(batch, cache)
    from batchgen.engine.kernels.triton.kernels import TritonKernels

    assert isinstance(kernels, TritonKernels)
    try:
        return decoder.forward(kernels.planned(batch), cache)
    except Exception:
        raise_if_lost(kernels.device, "a step")
        raise


def _shardable(source: ModelSource, size: int) -> DecoderConfig:
    config = source.config
    if not isinstance(config, DecoderConfig):
        raise JobError(
            f"`engine.tensor_parallel` shards the fused decoder, and `{config.model_type}` models run "
            "through transformers. Remove it."
        )
    if size > most_shards(config):
        raise JobError(
            f"`engine.tensor_parallel`: this model's key heads allow {most_shards(config)} at most."
        )
    return config


def _fetched(source: ModelSource) -> ModelSource:
    """With its files downloaded, which the followers then only read."""
    adapter = source.adapter
    if adapter:
        adapter = replace(adapter, fetch_weights=partial(list, adapter.fetch_weights()))
    return replace(source, fetch_weights=partial(list, source.fetch_weights()), adapter=adapter)


def _dismiss(followers: Followers, folder: Path) -> None:
    followers.dismiss()
    shutil.rmtree(folder, ignore_errors=True)
