"""Decides how many workers a job gets, and what each of them reserves."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchgen.job.sections import ClusterSpec
from batchgen.job.spec import Job

CORES_PER_WORKER = 8  # on one machine, when the job says neither `workers` nor `threads`


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int = 0


@dataclass(frozen=True)
class Allocation:
    workers: int
    prefill_workers: int = 0
    threads: int = 1
    gpus: int = 0
    cores: float = 1  # what it reserves
    memory_share: float | None = None  # of its machine, for the KV cache

    @property
    def needs(self) -> str:
        gpus = f" and {self.gpus} GPU{'s' * (self.gpus > 1)}" if self.gpus else ""
        return f"{self.cores:g} core{'s' * (self.cores != 1)}{gpus}"


def allocate(job: Job, nodes: Sequence[Machine], *, local: bool) -> Allocation:
    """A cluster that is joined may yet grow, so only a local one can be too small."""
    cluster, device = job.cluster or ClusterSpec(), str(job.engine.device)
    if device != "cpu" and (device != "auto" or any(node.gpus for node in nodes)):
        return _on_gpus(job, cluster, nodes, local)
    prefill, threads = cluster.prefill_workers, job.engine.threads
    cores = [node.cores for node in nodes if node.cores] or [1]

    def fitting(each: int) -> int:
        return sum(count // each for count in cores)

    usual = threads or (CORES_PER_WORKER if local else min(cores))
    workers = cluster.workers or max(1, fitting(usual) - prefill)
    total = workers + prefill
    threads = threads or max((n for n in range(1, max(cores) + 1) if fitting(n) >= total), default=1)
    if local:  # the machine is the job's own, so its workers may share cores
        return Allocation(workers, prefill, threads, 0, 0, 1 / total)
    return Allocation(workers, prefill, threads, 0, threads, min(1, threads / max(cores)))


def _on_gpus(job: Job, cluster: ClusterSpec, nodes: Sequence[Machine], local: bool) -> Allocation:
    each, prefill = job.engine.tensor_parallel, cluster.prefill_workers
    room = sum(node.gpus // each for node in nodes)
    workers = cluster.workers or max(1, room - prefill)
    if local and workers + prefill > room:
        raise job.error(
            ("cluster",),
            f"its workers need {(workers + prefill) * each} GPUs, and this machine has {nodes[0].gpus}. "
            "Ask for fewer, or set `engine.device: cpu`.",
        )
    spare = min((node.cores * each // node.gpus for node in nodes if node.gpus), default=1)
    threads = job.engine.threads or max(1, min(spare, CORES_PER_WORKER))
    return Allocation(workers, prefill, threads, each, 0 if local else min(1, spare))
