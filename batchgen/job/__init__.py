"""The validated job, its file, and the messages about its faults."""

from batchgen.job.spec import Job

__all__ = ["Job"]
