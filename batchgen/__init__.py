"""Run a language model over every row of a table, and get typed columns that always match a schema.

Names load on first use, so importing the package is instant and brings in no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.version import __version__

if TYPE_CHECKING:
    from batchgen.api import generate, plan, run
    from batchgen.integrations.sql import register, register_llm
    from batchgen.job.spec import Job
    from batchgen.summary import Summary
    from batchgen.tools.forecast import Plan

__all__ = [
    "BatchgenError",
    "Job",
    "JobError",
    "Plan",
    "Summary",
    "Unfinished",
    "__version__",
    "generate",
    "plan",
    "register",
    "register_llm",
    "run",
]

_HOMES = {
    "generate": "api",
    "plan": "api",
    "run": "api",
    "register": "integrations.sql",
    "register_llm": "integrations.sql",
    "Plan": "tools.forecast",
    "Job": "job",
    "Summary": "summary",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
