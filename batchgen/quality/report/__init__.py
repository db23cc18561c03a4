"""`batchgen report`: one HTML page about a job's output, with no script and nothing to fetch."""

from batchgen.quality.report.page import write_report

__all__ = ["write_report"]
