"""Answers on a cluster. Planning, the state and the output stay in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

from batchgen.answering.answerer import Answered, Prompt
from batchgen.answering.engines import EngineStarter
from batchgen.cluster.allocation import Allocation, allocate
from batchgen.cluster.driver import PARCEL_BYTES, PARCELS_AHEAD, Driver
from batchgen.cluster.messages import Backend
from batchgen.cluster.setup import WorkerSetup
from batchgen.engine.models.config import DecoderConfig
from batchgen.engine.settings import Demand
from batchgen.job.sections import ClusterSpec
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.summary import Summary

_STORE_BYTES = 256 << 20  # rows, answers and pieces of a model folder pass through it


@dataclass
class ClusterAnswerer:
    """`cancel` ends the workers. Ray itself is left when `lifetime` closes."""

    job: Job
    model: LanguageModel
    demand: Demand
    summary: Summary
    start_engine: EngineStarter
    on_loaded: Callable[[], None]
    lifetime: ExitStack
    _driver: Driver | None = None

    @property
    def hungry(self) -> bool:
        return self._driver is None or self._driver.queue.hungry

    @property
    def busy(self) -> bool:
        return self._driver is not None and not self._driver.queue.done

    def submit(self, prompts: Sequence[Prompt]) -> None:
        if self._driver is None:
            with self.summary.loading():
                setup = WorkerSetup.of(self.job, self.model, self.demand, self.start_engine)
                self._driver = Driver(*self._cluster, setup, self.summary, self.on_loaded)
        self._driver.queue.add(prompts)

    def step(self) -> list[Answered]:
        return self._driver.step() if self._driver else []

    def cancel(self) -> None:
        if self._driver:
            self._driver.stop()
        self._driver = None

    @cached_property
    def _cluster(self) -> tuple[Backend, Allocation]:
        cluster, config = self.job.cluster or ClusterSpec(), self.model.config
        if cluster.prefill_workers and not isinstance(config, DecoderConfig):
            raise self.job.error(
                ("cluster", "prefill_workers"),
                f"`{config.model_type}` models run through transformers, and only the fused decoder's "
                "pages can be moved. Remove it.",
            )
        return self.lifetime.enter_context(connect(self.job, cluster))


@contextmanager
def connect(job: Job, cluster: ClusterSpec) -> Iterator[tuple[Backend, Allocation]]:
    from batchgen.cluster.actors import RayBackend
    from batchgen.cluster.session import nodes, ray_session

    parcels = PARCELS_AHEAD * (cluster.workers or 1) if cluster.prefill_workers else 0
    with ray_session(cluster.address, _STORE_BYTES + parcels * PARCEL_BYTES) as local:
        allocation = allocate(job, nodes(local=local), local=local)
        yield RayBackend(allocation), allocation
