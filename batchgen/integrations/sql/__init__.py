"""Models as DuckDB functions. docs/sql.md has examples."""

from batchgen.integrations.sql.answering_thread import Activity
from batchgen.integrations.sql.registration import register, register_llm

__all__ = ["Activity", "register", "register_llm"]
