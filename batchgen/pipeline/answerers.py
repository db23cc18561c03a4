"""Opens the Answerer that a job asks for. Everything that needs an answer comes through here."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from batchgen.answering.answerer import Answerer
from batchgen.answering.engines import EngineStarter
from batchgen.answering.local import LocalAnswerer
from batchgen.answering.retries import Retrying
from batchgen.engine.settings import Demand
from batchgen.job.spec import Job
from batchgen.model.interface import Model
from batchgen.model.language_model import local
from batchgen.summary import Summary

if TYPE_CHECKING:
    from batchgen.engine.core import Engine


@contextmanager
def open_answerer(
    job: Job,
    model: Model,
    demand: Demand,
    summary: Summary,
    start_engine: EngineStarter,
    on_loaded: Callable[[], None] = lambda: None,
) -> Iterator[Answerer]:
    """Nothing starts before the first prompt. `on_loaded` is called when the model is ready."""

    def start() -> "Engine":
        with summary.loading():
            engine = start_engine(local(model), job.model.precision, job.engine, demand)
        summary.kernels, summary.precision = engine.kernels, engine.precision
        on_loaded()
        return engine

    with ExitStack() as stack:
        answerer: Answerer = LocalAnswerer(start, summary)
        if job.cluster:
            from batchgen.cluster.answerer import ClusterAnswerer

            answerer = ClusterAnswerer(job, local(model), demand, summary, start_engine, on_loaded, stack)
        elif job.model.server:
            with summary.loading():
                from batchgen.server.answerer import ServerAnswerer

            answerer = ServerAnswerer(job.model, summary, on_loaded)
        try:
            yield Retrying(answerer, summary)
        finally:
            answerer.cancel()


def on_this_machine(job: Job) -> Job:
    """For callers that ask too little at a time to be worth starting a cluster."""
    return job.model_copy(update={"cluster": None})


def check_answerer(job: Job) -> None:
    """Raises for what can be told before any row is read."""
    with job.blame("engine", "kernels"):
        job.engine.native_build()
    if job.cluster and importlib.util.find_spec("ray") is None:
        raise job.error(("cluster",), "needs Ray. Install it with: pip install 'batchgen[ray]'")
    if job.cluster and job.cluster.prefill_workers and job.engine.tensor_parallel > 1:
        problem = "cannot move the pages of a sharded cache. Remove it, or `engine.tensor_parallel`."
        raise job.error(("cluster", "prefill_workers"), problem)
    if job.cluster and job.cluster.prefill_workers and not job.engine.share_prefixes:
        problem = "hands prompts over as shared prefixes. Remove it, or `engine.share_prefixes: false`."
        raise job.error(("cluster", "prefill_workers"), problem)
