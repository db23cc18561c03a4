"""An output that is a local folder of Parquet parts, replaced as a whole."""

import ctypes
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.disk import file_stamp, probe, remove, remove_leftovers, sync, temporary_beside, writing
from batchgen.io.locks import exclusive
from batchgen.io.sinks.parts import check_only_ours, part_name, write_parts
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.sinks.writers import check_table, embedded_metadata
from batchgen.io.specs import OutputSpec

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # the same number as macOS's RENAME_SWAP


class PartsSink:
    def __init__(self, path: Path, spec: OutputSpec) -> None:
        self.name = os.path.normpath(path)
        self._path = path.resolve()
        self.paths = [self._path]
        self._spec = spec
        self._previous = self._path.parent / f".{self._path.name}.previous"

    def check(self, schema: pa.Schema, known: Iterable[pa.RecordBatch] = ()) -> None:
        check_table(schema, known, "parquet", self._spec)
        if self._path.is_mount():
            raise JobError(
                f"{self.name} is a mount point, which cannot be replaced. Name a folder inside it."
            )
        with writing(self.name):
            self._check_contents()
            probe(self._path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with exclusive(
            self._path.parent / BOOKKEEPING / f"{self._path.name}.lock", f"The output {self.name}"
        ):
            with writing(self.name):
                self._restore()
            yield

    def metadata(self) -> dict[str, Any] | None:
        return embedded_metadata(lambda: pa.OSFile(str(self._path / part_name(0))), "parquet")

    def exists(self) -> bool:
        return bool(self._parts())

    def stamp(self) -> str | None:
        return " ".join(f"{part.name}:{file_stamp(part)}" for part in self._parts()) or None

    def beside(self, tag: str) -> "PartsSink":
        return PartsSink(Path(f"{self.name}.{tag}"), self._spec)

    def publish(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]) -> None:
        staged = temporary_beside(self._path)
        with writing(self.name):
            remove_leftovers(self._path)
            self._restore()
            try:
                staged.mkdir(parents=True)
                for part in write_parts(staged, self._spec, schema, batches, metadata):
                    sync(part)
                sync(staged)
                self._check_contents()
                self._swap_in(staged)
                sync(self._path.parent)
            finally:
                self._restore()
                remove(staged)

    def _parts(self) -> list[Path]:
        return sorted(self._path.glob("*.parquet"))

    def _check_contents(self) -> None:
        if self._path.is_dir():
            names = [entry.name for entry in self._path.iterdir()]
            check_only_ours(self.name, names, lambda name: pa.OSFile(str(self._path / name)))
        elif self._path.exists():
            raise JobError(f"The output {self.name} is a file. Move it away, or name a new folder.")

    def _swap_in(self, staged: Path) -> None:
        if self._path.exists():
            with suppress(PermissionError):
                shutil.copymode(self._path, staged)
            if exchange(staged, self._path):
                return
            self._path.rename(self._previous)
        staged.rename(self._path)

    def _restore(self) -> None:
        """Finishes or undoes a swap that had to take two steps."""
        if self._path.exists():
            remove(self._previous)
        elif self._previous.exists():
            self._previous.rename(self._path)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. False where the system or the file system cannot, as on NFS."""
    libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(*names, _RENAME_EXCHANGE) == 0
