"""Chooses where a job's model runs: in this process, or on Ray, which no other job ever imports."""

from batchgen.job import Job
from batchgen.runner import Options, Run
from batchgen.summary import Summary


def new_run(job: Job, options: Options | None = None, summary: Summary | None = None) -> Run:
    if job.cluster is not None or job.engine.tensor_parallel > 1:
        raise job.error(
            ("cluster",) if job.cluster else ("engine", "tensor_parallel"), "is not supported yet."
        )
    return Run(job, options or Options(), summary or Summary())
