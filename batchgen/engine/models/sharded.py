"""`engine.tensor_parallel`: the engine's process holds the first shard, and followers hold the others.

A step's batch goes to the followers through their pipes, and the sums go through torch.distributed.
"""

import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.models.build import check_size, open_weights
from batchgen.engine.models.config import DecoderConfig, ModelSource
from batchgen.engine.models.decoder import Decoder, DecoderCache
from batchgen.engine.models.shard import Shard, most_shards
from batchgen.errors import BatchgenError, JobError

LONGEST_WAIT = timedelta(minutes=10)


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
    key: tuple[int, int, int]  # its number, pages and states, from which a follower makes its part


class _Group:
    """It meets through a file and, on a CPU, listens on loopback alone."""

    def join(self, meeting: Path, rank: int, size: int, device: torch.device) -> None:
        backends: Any = distributed
        store = backends.FileStore(str(meeting), size)
        if device.type == "cuda":
            self._group = backends.ProcessGroupNCCL(store, rank, size)
            return
        gloo = backends.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], LONGEST_WAIT
        self._group = gloo(store, rank, size, options)

    def add_up(self, x: Tensor) -> Tensor:
        if len(x):
            self._group.allreduce([x]).wait()
        return x


class ShardedModel:
    """Once a step has failed the processes are out of step, and the model is `broken` for good."""

    def __init__(self, source: ModelSource, size: int, kernels: Kernels, others: Callable[[int], Kernels]):
        config = self.config = _shardable(source, size)
        on_cpu = kernels.device.type == "cpu"
        check_size(source, kernels, shards=1 if on_cpu else size)
        self.kernels, self.kernels_name, self.broken = kernels, kernels.name, False
        self.followers: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._lock, self._numbers = threading.Lock(), count()
        self._caches: weakref.WeakSet[ShardedCache] = weakref.WeakSet()
        folder, group = Path(tempfile.mkdtemp(prefix="batchgen-shards-")), _Group()
        self._dismiss = weakref.finalize(self, _dismiss, self.followers, folder)
        try:
            source = _fetched(source)
            for rank in range(1, size):
                self._start(_Assignment(source, others, rank, size, folder / "meeting"))
            with torch.inference_mode():
                self._own = Decoder(config, open_weights(source), kernels, Shard(0, size, group.add_up))
            for pipe in self._pipes:
                if problem := _receive(pipe, "its process died"):
                    raise BatchgenError(f"a shard of the model failed to load: {problem}")
            group.join(folder / "meeting", 0, size, kernels.device)
        except BaseException:
            self._dismiss()
            raise
        self.precision, self.head = self._own.precision, self._own.head
        sharing = size if on_cpu else 1  # how many shards draw on the memory that the engine counts
        self.cache_bytes_per_token = self._own.cache_bytes_per_token * sharing
        self.state_bytes = self._own.state_bytes * sharing

    def new_cache(self, num_pages: int, num_states: int = 0) -> ShardedCache:
        key = next(self._numbers), num_pages, num_states
        cache = ShardedCache(self._own.new_cache(num_pages, num_states), key)
        with self._lock:
            self._caches.add(cache)
        return cache

    def forward(self, batch: Batch, cache: ShardedCache) -> Tensor:
        with self._lock:
            try:
                arrays = {name: tensor.numpy() for name, tensor in vars(batch).items()}
                for pipe in self._pipes:
                    pipe.send((arrays, cache.key, [each.key for each in self._caches]))
                return self._own.forward(batch, cache.own)
            except BaseException as error:
                self.broken = True
                self._dismiss()
                if not isinstance(error, Exception):
                    raise
                raise BatchgenError(
                    f"a shard of the model failed ({str(error).partition(chr(10))[0][:200]}). If it ran out "
                    "of memory, lower `engine.kv_cache` or `engine.max_batch_tokens`."
                ) from error

    def _start(self, assignment: _Assignment) -> None:
        # In a session of its own, so that Ctrl-C reaches the leader alone. It ends when its pipe closes.
        command = [sys.executable, "-P", "-c", f"from {__name__} import follow; follow()"]
        pipe, theirs = Pipe()
        with theirs:
            self.followers.append(
                subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, start_new_session=True)
            )
        self._pipes.append(pipe)
        pipe.send(assignment)


def follow() -> None:
    pipe = Connection(0)
    job, group = pipe.recv(), _Group()
    with torch.inference_mode():
        try:
            kernels, shard = job.kernels(job.rank), Shard(job.rank, job.size, group.add_up)
            decoder = Decoder(job.source.config, open_weights(job.source), kernels, shard)
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")
            return
        pipe.send(None)
        group.join(job.meeting, job.rank, job.size, kernels.device)
        caches: dict[tuple[int, int, int], DecoderCache] = {}
        while order := _receive(pipe, None):
            arrays, key, live = order
            caches = {each: caches[each] for each in live if each in caches}
            if key not in caches:
                caches[key] = decoder.new_cache(*key[1:])
            decoder.forward(Batch(**{name: torch.tensor(x) for name, x in arrays.items()}), caches[key])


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


def _receive(pipe: Connection, if_closed: object) -> Any:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        return if_closed


def _dismiss(followers: list[subprocess.Popen[bytes]], folder: Path) -> None:
    for follower in followers:
        with follower:
            follower.kill()
    shutil.rmtree(folder, ignore_errors=True)
