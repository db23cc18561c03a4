"""Run a language model over every row of a table, and get typed columns that always match a schema.

Names load on first use, so importing the package is instant and brings in no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.version import __version__

if TYPE_CHECKING:
    from batchgen.api import Job, Plan, Summary, Tuning, generate, plan, register, register_llm, run, tune

__all__ = [
    "BatchgenError",
    "Job",
    "JobError",
    "Plan",
    "Summary",
    "Tuning",
    "Unfinished",
    "__version__",
    "generate",
    "plan",
    "register",
    "register_llm",
    "run",
    "tune",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("batchgen.api"), name)

    def __dir__() -> list[str]:
        return __all__
