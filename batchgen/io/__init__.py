"""Sources, sinks, the answer store and the table work between them.

Names load on first use, so that reading a job file pays for neither pyarrow nor DuckDB.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchgen.io.columns import match_column as match_column
    from batchgen.io.duplicates import Duplicate as Duplicate
    from batchgen.io.duplicates import first_duplicate as first_duplicate
    from batchgen.io.sinks import Sink as Sink
    from batchgen.io.sinks import open_sink as open_sink
    from batchgen.io.sources import ArrowSource as ArrowSource
    from batchgen.io.sources import Source as Source
    from batchgen.io.sources import open_source as open_source
    from batchgen.io.sources import source_stamp as source_stamp
    from batchgen.io.specs import InputSpec as InputSpec
    from batchgen.io.specs import OutputSpec as OutputSpec
    from batchgen.io.store import AnswerStore as AnswerStore
    from batchgen.io.store import StoredAnswer as StoredAnswer
    from batchgen.io.store import StoreStats as StoreStats
    from batchgen.io.worksheet import SLOT_SCHEMA as SLOT_SCHEMA
    from batchgen.io.worksheet import Counts as Counts
    from batchgen.io.worksheet import Worksheet as Worksheet

_MODULES = {
    "columns": ("match_column",),
    "duplicates": ("Duplicate", "first_duplicate"),
    "sinks": ("Sink", "open_sink"),
    "sources": ("ArrowSource", "Source", "open_source", "source_stamp"),
    "specs": ("InputSpec", "OutputSpec"),
    "store": ("AnswerStore", "StoredAnswer", "StoreStats"),
    "worksheet": ("SLOT_SCHEMA", "Counts", "Worksheet"),
}

if not TYPE_CHECKING:
    __all__ = [name for names in _MODULES.values() for name in names]

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
