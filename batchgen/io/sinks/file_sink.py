"""An output that is one local file."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.disk import file_stamp, probe, read_json, remove_leftovers, replacing, write_json, writing
from batchgen.io.locks import exclusive
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.sinks.writers import check_table, embedded_metadata, output_format, tagged, write_table
from batchgen.io.specs import OutputSpec


class FileSink:
    def __init__(self, path: Path, spec: OutputSpec) -> None:
        self.name = os.path.normpath(path)
        # A link stays a link, and the file that it points to is replaced.
        self._path = path.resolve()
        self.paths = [self._path]
        self._spec = spec
        self._format = output_format(spec, self.name)
        self._record = self._path.parent / BOOKKEEPING / f"{self._path.name}.published"

    def check(self, schema: pa.Schema, known: Iterable[pa.RecordBatch] = ()) -> None:
        check_table(schema, known, self._format, self._spec)
        if self._path.is_dir():
            raise JobError(
                f"The output {self.name} is a folder. End it with / for Parquet parts, or name a file."
            )
        if self._path.exists() and not self._path.is_file():
            raise JobError(f"The output {self.name} is not a regular file. Name one.")
        with writing(self.name):
            probe(self._path)
        self._check_not_filled_in(schema)

    def lock(self) -> AbstractContextManager[None]:
        return exclusive(self._record.with_suffix(".lock"), f"The output {self.name}")

    def metadata(self) -> dict[str, Any] | None:
        if self._format in ("parquet", "arrow"):
            return embedded_metadata(lambda: pa.OSFile(str(self._path)), self._format)
        return (read_json(self._record) or {}).get(self.stamp() or "")

    def exists(self) -> bool:
        return self._path.exists()

    def stamp(self) -> str | None:
        return file_stamp(self._path)

    def beside(self, tag: str) -> "FileSink":
        return FileSink(Path(tagged(self.name, tag)), self._spec)

    def publish(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]) -> None:
        with writing(self.name):
            remove_leftovers(self._path)
            with replacing(self._path) as temporary:
                write_table(temporary, self._format, self._spec, schema, batches, metadata)
                self._check_not_filled_in(schema)
                if self._format not in ("parquet", "arrow"):
                    # The record covers the old file and the new, so it is right whenever a crash comes.
                    record = {self.stamp() or "": self.metadata(), file_stamp(temporary) or "": metadata}
                    remove_leftovers(self._record)
                    write_json(self._record, record)

    def _check_not_filled_in(self, schema: pa.Schema) -> None:
        """People type labels into a workbook that a run wrote, and those exist nowhere else."""
        if self._format != "xlsx" or not self.exists() or self.metadata() is not None:
            return
        from batchgen.io.sources.workbook import headings

        for name in headings(self._path):
            if name.lower().startswith("gold_") or (self._record.exists() and name not in schema.names):
                raise JobError(
                    f"{self.name} was edited, and writing it again would lose its column {name!r}."
                    " Rename the file (`labels` can then name it), delete it, or choose another output."
                )
