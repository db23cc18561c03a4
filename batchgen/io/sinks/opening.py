"""Opens a job's `output`. Each kind of sink is imported only by the jobs that use it."""

from pathlib import Path

from batchgen.io.remote import is_remote
from batchgen.io.sinks.sink import Sink
from batchgen.io.specs import OutputSpec


def open_sink(
    spec: OutputSpec, *, base: Path, key: str | None, scratch: Path, update_only: bool = False
) -> Sink:
    """Touches nothing yet. `key` is the output column that `mode: merge` matches rows on."""
    if spec.path is None:
        from batchgen.io.sinks.database_sink import DatabaseSink

        return DatabaseSink(spec, base, key, scratch, update_only)
    if is_remote(spec.path):
        from batchgen.io.sinks.remote_sink import RemoteSink

        return RemoteSink(spec.path, spec, scratch)
    path = (base / Path(spec.path).expanduser()).absolute()
    if spec.path.endswith("/"):
        from batchgen.io.sinks.parts_sink import PartsSink

        return PartsSink(path, spec)
    from batchgen.io.sinks.file_sink import FileSink

    return FileSink(path, spec)
