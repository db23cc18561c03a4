"""Workers as Ray actors."""

import time
from collections.abc import Hashable, Sequence
from typing import Any

import ray
from ray import exceptions

from batchgen.cluster.allocation import Allocation
from batchgen.cluster.messages import WorkerLost
from batchgen.cluster.worker import Worker
from batchgen.errors import BatchgenError, JobError

FETCH_SECONDS = 20.0


class RayBackend:
    def __init__(self, allocation: Allocation) -> None:
        # Ray retries nothing: only the queue knows which rows a worker held, and which of them to suspect.
        self._actor: Any = ray.remote(num_cpus=allocation.cores, num_gpus=allocation.gpus, max_restarts=0)(
            Worker
        )

    def spawn(self) -> Any:
        return self._actor.remote(_put, _get)

    def call(self, process: Any, method: str, *arguments: object) -> Hashable:
        call: Hashable = getattr(process, method).remote(*arguments)
        return call

    def finished(self, calls: Sequence[Any], timeout: float) -> Sequence[Hashable]:
        if not calls:
            time.sleep(timeout)
            return []
        ray.wait(list(calls), timeout=timeout)
        return ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]

    def result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except exceptions.RayTaskError as error:
            cause = error.cause
            if isinstance(cause, JobError):
                raise JobError(str(cause)) from None
            named = str(cause) if isinstance(cause, BatchgenError) else f"{type(cause).__name__}: {cause}"
            raise WorkerLost(named[:300]) from error
        except exceptions.RayError as error:
            raise WorkerLost(_cause_of_death(error)) from error

    def kill(self, process: Any) -> None:
        ray.kill(process)


def _cause_of_death(error: Exception) -> str:
    """Ray's own text runs to many lines of identifiers and guesses."""
    text = str(error)
    if isinstance(error, exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "its machine ran out of memory"
    if "ModuleNotFoundError" in text:
        return f"{text.strip().splitlines()[-1]}. Install batchgen on every node"
    return "its node was lost" if "node has died" in text or "node was" in text else "its process died"


def _put(value: object) -> object:
    return ray.put(value)


def _get(name: Any) -> Any:
    try:
        return ray.get(name, timeout=FETCH_SECONDS)
    except exceptions.RayError:
        return None
