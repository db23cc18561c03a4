"""Chooses where a job's model runs: in this process, or on Ray, which no other job ever imports."""

from batchgen.job.spec import Job
from batchgen.pipeline.runner import Options, Run
from batchgen.summary import Summary


def new_run(job: Job, options: Options | None = None, summary: Summary | None = None) -> Run:
    if job.cluster is None:
        return Run(job, options or Options(), summary or Summary())
    from batchgen.cluster.answerer import ClusterRun, check_cluster

    check_cluster(job)
    return ClusterRun(job, options or Options(), summary or Summary())
