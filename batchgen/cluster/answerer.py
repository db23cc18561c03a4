"""A run whose model is on Ray workers. Planning, the state and the output stay in this process."""

import importlib.util
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

from batchgen.answering.local import Answered, Generation
from batchgen.cluster.allocation import Staffing, staff
from batchgen.cluster.driver import PARCEL_BYTES, PARCELS_AHEAD, Driver
from batchgen.cluster.messages import Backend
from batchgen.cluster.queue import WorkQueue
from batchgen.cluster.setup import Brief
from batchgen.engine.models.config import DecoderConfig
from batchgen.job.spec import Job
from batchgen.pipeline.planner import Schedule
from batchgen.pipeline.runner import Run
from batchgen.summary import Summary

_STORE_BYTES = 256 << 20  # rows, answers and pieces of a model folder pass through it


def check_cluster(job: Job) -> None:
    """Raises for what can be told before any row is read."""
    assert job.cluster
    if importlib.util.find_spec("ray") is None:
        raise job.error(("cluster",), "needs Ray. Install it with: pip install 'batchgen[ray]'")
    if job.cluster.prefill_workers and job.engine.tensor_parallel > 1:
        problem = "cannot move the pages of a sharded cache. Remove it, or `engine.tensor_parallel`."
        raise job.error(("cluster", "prefill_workers"), problem)
    if job.cluster.prefill_workers and not job.engine.share_prefixes:
        problem = "hands prompts over as shared prefixes. Remove it, or `engine.share_prefixes: false`."
        raise job.error(("cluster", "prefill_workers"), problem)


class ClusterRun(Run):
    _until_done: ExitStack | None = None

    def execute(self) -> Summary:
        """Ray takes seconds to shut down, which the output need not wait for."""
        with ExitStack() as self._until_done:
            return super().execute()

    def _steps(self, schedule: Schedule) -> Generator[list[Answered], None, None]:
        job, summary, pending = self.job, self.summary, schedule.pending()
        for first in pending:  # Ray starts only for a prompt that needs the model
            if not first.failed:
                break
            yield from Generation(lambda: self._start_engine(schedule), summary).steps([first])
        else:
            return
        questions = [ask.question for ask in schedule.asks]
        if (
            job.cluster
            and job.cluster.prefill_workers
            and not isinstance(first.question.model.config, DecoderConfig)
        ):
            problem = f"`{first.question.model.config.model_type}` models run through transformers, and only "
            raise job.error(
                ("cluster", "prefill_workers"), f"{problem}the fused decoder's pages can be moved. Remove it."
            )
        self._enter("loading")
        with ExitStack() as stack:
            with summary.loading():
                brief = Brief.of(job, schedule, self.options.start_engine)
                backend, staffing = (self._until_done or stack).enter_context(self._cluster())
            queue = WorkQueue(chain([first], pending), schedule.counts.pending, staffing.workers)
            yield from Driver(backend, brief, staffing, questions, queue, summary).steps(self._loaded)

    @contextmanager
    def _cluster(self) -> Iterator[tuple[Backend, Staffing]]:
        from batchgen.cluster.actors import RayBackend
        from batchgen.cluster.session import nodes, ray_session

        cluster = self.job.cluster
        assert cluster
        parcels = PARCELS_AHEAD * (cluster.workers or 1) if cluster.prefill_workers else 0
        with ray_session(cluster.address, _STORE_BYTES + parcels * PARCEL_BYTES) as local:
            staffing = staff(self.job, nodes(local=local), local=local)
            yield RayBackend(staffing), staffing

    def _loaded(self) -> None:
        self.summary.mark_time()
        self._enter("generating")
