"""An output on S3-compatible storage: a file, or a folder of Parquet parts."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow.fs import FileSelector

from batchgen.errors import JobError
from batchgen.io.disk import TEMPORARY_SUFFIX, remove, writing
from batchgen.io.files import remote_stamp
from batchgen.io.locks import exclusive
from batchgen.io.remote import REPLACING, SCHEME, remote_error, s3
from batchgen.io.sinks.parts import check_only_ours, is_part, part_name, write_parts
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.sinks.writers import check_table, embedded_metadata, output_format, tagged, write_table
from batchgen.io.specs import OutputSpec

# Written last, so that a reader can tell a complete folder from one that is being replaced.
MARKER = "_SUCCESS"
LARGEST_COPY = 5 << 30  # AWS's limit


class RemoteSink:
    """Uploads under a hidden key, then copies on the server.

    pyarrow completes an upload that was cut short and cannot abort one, so uploading straight to the
    output's key could publish half a file.
    """

    def __init__(self, path: str, spec: OutputSpec, scratch: Path) -> None:
        self.name = path
        self.paths = [Path(path)]
        self._spec, self._scratch = spec, scratch
        self._is_folder = path.endswith("/")
        self._format = "parquet" if self._is_folder else output_format(spec, path)
        self._key = path.removeprefix(SCHEME).rstrip("/")
        parent, _, name = self._key.rpartition("/")
        if not parent:
            raise JobError(f"The output {self.name} is a whole bucket. Name a file or a folder inside it.")
        self._record = f"{parent}/{BOOKKEEPING}/{name}.published"
        self._staging = f"{parent}/{BOOKKEEPING}/{name}{TEMPORARY_SUFFIX}"

    def check(self, schema: pa.Schema, known: Iterable[pa.RecordBatch] = ()) -> None:
        check_table(schema, known, self._format, self._spec)
        with self._talking("write"):
            self._check_contents()
            probe = f"{self._record}.{secrets.token_hex(4)}"
            self._put(probe, BytesIO())
            self._files.delete_file(probe)

    def lock(self) -> AbstractContextManager[None]:
        """Excludes this user's other runs on this machine; S3 has no lock that ends with its holder."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        digest = hashlib.sha256(f"{self._spec.endpoint} {self._key}".encode()).hexdigest()[:32]
        return exclusive(cache / "batchgen" / "locks" / f"{digest}.lock", f"The output {self.name}")

    def metadata(self) -> dict[str, Any] | None:
        key = f"{self._key}/{part_name(0)}" if self._is_folder else self._key
        if self._format in ("parquet", "arrow"):
            return embedded_metadata(lambda: self._files.open_input_file(key), self._format)
        with self._talking("read"), suppress(FileNotFoundError, ValueError, AttributeError):
            with self._files.open_input_file(self._record) as file:
                recorded: dict[str, Any] | None = json.loads(file.read()).get(self.stamp())
            return recorded
        return None

    def exists(self) -> bool:
        return self.stamp() is not None

    def stamp(self) -> str | None:
        with self._talking("read"), suppress(FileNotFoundError):
            if self._is_folder:
                files = sorted((info.base_name, remote_stamp(info)) for info in self._list(self._key))
                return str(files) if files else None
            with self._files.open_input_file(self._key) as file:
                return f"{file.size()}:{file.metadata().get('ETag', b'').decode()}"
        return None

    def beside(self, tag: str) -> "RemoteSink":
        return RemoteSink(tagged(self.name, tag), self._spec, self._scratch)

    def publish(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]) -> None:
        with self._talking("write"):
            self._clear_staging()
        try:
            staged = self._stage(schema, batches, metadata)
        except Exception:
            with suppress(OSError):
                self._clear_staging()
            raise
        with self._talking("write"):
            if self._is_folder:
                self._replace_parts(staged)
            else:
                self._files.move(*staged.values(), self._key)
                if self._format not in ("parquet", "arrow"):
                    self._put(self._record, BytesIO(json.dumps({self.stamp(): metadata}).encode()))

    def _stage(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]
    ) -> dict[str, str]:
        """Each file's name, and the key that it waits under, which no `**/*.parquet` matches."""
        run, staged = secrets.token_hex(4), dict[str, str]()
        for path in self._written(self._scratch / f"upload-{run}", schema, batches, metadata):
            if path.stat().st_size > LARGEST_COPY:
                advice = "Lower `rows_per_part`" if self._is_folder else "End its path in / to write parts"
                raise JobError(f"A file of {self.name} is over the 5 GB that S3 can copy. {advice}.")
            staged[path.name] = f"{self._staging}/{run}-{path.name}.tmp"
            with self._talking("write"), path.open("rb") as source:
                self._put(staged[path.name], source)
        return staged

    def _clear_staging(self) -> None:
        for leftover in self._list(self._staging):
            self._files.delete_file(leftover.path)

    @cached_property
    def _files(self) -> Any:
        return s3(self._spec)

    def _written(
        self, folder: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]
    ) -> Iterator[Path]:
        """Each file of the output, on the local disk until the next is asked for."""
        try:
            with writing(folder):
                folder.mkdir(parents=True)
                if self._is_folder:
                    for part in write_parts(folder, self._spec, schema, batches, metadata):
                        yield part
                        part.unlink()
                else:
                    write_table(folder / "output", self._format, self._spec, schema, batches, metadata)
                    yield folder / "output"
        finally:
            remove(folder)

    def _replace_parts(self, staged: dict[str, str]) -> None:
        self._check_contents()
        old = {info.base_name: info.path for info in self._list(self._key)}
        self._put(f"{self._key}/{REPLACING}", BytesIO())
        if MARKER in old:
            self._files.delete_file(old[MARKER])
        for name, key in staged.items():
            self._files.move(key, f"{self._key}/{name}")
        for name, key in old.items():
            if is_part(name) and name not in staged:
                self._files.delete_file(key)
        self._files.delete_file(f"{self._key}/{REPLACING}")
        self._put(f"{self._key}/{MARKER}", BytesIO())

    def _check_contents(self) -> None:
        if self._is_folder:
            names = [info.base_name for info in self._list(self._key)]
            check_only_ours(self.name, names, lambda name: self._files.open_input_file(f"{self._key}/{name}"))

    def _list(self, folder: str) -> list[Any]:
        return list(self._files.get_file_info(FileSelector(folder, allow_not_found=True)))

    def _put(self, key: str, content: BinaryIO) -> None:
        with self._files.open_output_stream(key, compression=None) as file:
            shutil.copyfileobj(content, file, 1 << 20)

    @contextmanager
    def _talking(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise remote_error(action, self.name, error) from error
