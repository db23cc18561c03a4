"""Where the output goes. Each kind of sink is imported only by the jobs that use it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from batchgen.io.remote import is_remote
from batchgen.io.specs import OutputSpec

# Locks and records of what was published, in a hidden folder beside the output.
BOOKKEEPING = ".batchgen"


class Sink(Protocol):
    @property
    def name(self) -> str:
        """For messages and the summary; the absolute path for a file."""

    @property
    def paths(self) -> Sequence[Path]:
        """What a source's folder or glob must pass over."""

    def check(self, schema: pa.Schema) -> None:
        """Fails now for whatever would make `publish` fail after the answers are paid for."""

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


def open_sink(
    spec: OutputSpec, *, base: Path, key: str | None, scratch: Path, update_only: bool = False
) -> Sink:
    """Touches nothing yet. `key` is the output column that `mode: merge` matches rows on."""
    if spec.path is None:
        from batchgen.io.database_sink import DatabaseSink

        return DatabaseSink(spec, base, key, scratch, update_only)
    if is_remote(spec.path):
        from batchgen.io.remote_sink import RemoteSink

        return RemoteSink(spec, scratch)
    path = (base / Path(spec.path).expanduser()).absolute()
    if spec.path.endswith("/"):
        from batchgen.io.parts_sink import PartsSink

        return PartsSink(path, spec)
    from batchgen.io.file_sink import FileSink

    return FileSink(path, spec)
