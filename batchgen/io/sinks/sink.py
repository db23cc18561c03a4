"""Where the output goes."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

# Locks and records of what was published, in a hidden folder beside the output.
BOOKKEEPING = ".batchgen"


class Sink(Protocol):
    @property
    def name(self) -> str:
        """For messages and the summary; the absolute path for a file."""

    @property
    def paths(self) -> Sequence[Path]:
        """What a source's folder or glob must pass over."""

    def check(self, schema: pa.Schema, known: Iterable[pa.RecordBatch] = ()) -> None:
        """Fails now for whatever would make `publish` fail after the answers are paid for.

        `known` is the output's rows with the columns that need no answer. Only a sink with limits reads it.
        """

    def lock(self) -> AbstractContextManager[None]:
        """Raises Unfinished at once, naming the holder, if another run has this output."""

    def metadata(self) -> dict[str, Any] | None:
        """What the last publish recorded; None if there is no output or batchgen did not write it."""

    def exists(self) -> bool: ...

    def stamp(self) -> str | None:
        """Changes when the output does; None when there is no output."""

    def beside(self, tag: str) -> "Sink":
        """The output NAME.tag.ext, or the table NAME_tag."""

    def publish(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]) -> None:
        """Replaces the output in one step. The caller holds the lock."""
