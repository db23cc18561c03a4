"""Brings a model folder to a worker that shares no disk with the driver."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from batchgen.errors import BatchgenError
from batchgen.io.disk import remove, temporary_beside
from batchgen.job.locations import user_cache
from batchgen.model.checkpoint import OLDER_TOKENIZER_FILES, cached_digest
from batchgen.model.stamps import ModelChanged

CHUNK_BYTES = 32 << 20
_MODEL_FILES = (".json", ".jinja", ".safetensors", ".py")


@dataclass(frozen=True)
class Folder:
    """A folder on the driver, and the digest of each of its files that a model can need."""

    path: Path
    files: tuple[tuple[str, str], ...]
    entry: str = ""  # the file that is the model, where that is not the whole folder

    @classmethod
    def of(cls, path: Path) -> "Folder":
        if path.is_file():
            return cls(path.absolute().parent, ((path.name, cached_digest(path)),), path.name)
        named = (x for x in path.iterdir() if x.suffix in _MODEL_FILES or x.name in OLDER_TOKENIZER_FILES)
        files = sorted(filter(Path.is_file, named))
        return cls(path.absolute(), tuple((file.name, cached_digest(file)) for file in files))

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        for name, _ in self.files:
            try:
                with (self.path / name).open("rb") as file:
                    yield name, file.read(CHUNK_BYTES)  # even an empty one must arrive
                    while data := file.read(CHUNK_BYTES):
                        yield name, data
            except FileNotFoundError:
                raise ModelChanged(self.path / name) from None

    def find(self) -> Path | None:
        """Where this machine has the same files: at the same path, or from an earlier run."""
        return next((path for path in (self.path, self.cached) if self.is_at(path)), None)

    @property
    def cached(self) -> Path:
        return user_cache() / "models" / hashlib.sha256(repr(self.files).encode()).hexdigest()[:32]

    def is_at(self, path: Path) -> bool:
        try:
            return all(cached_digest(path / name) == digest for name, digest in self.files)
        except OSError:
            return False


class Arrival:
    """A folder on its way into this machine's cache, where it appears whole or not at all."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        folder.cached.parent.mkdir(parents=True, exist_ok=True)
        self._partial = temporary_beside(folder.cached)
        self._partial.mkdir()

    def write(self, name: str, data: bytes) -> None:
        try:
            with (self._partial / name).open("ab") as file:
                file.write(data)
        except OSError as error:
            remove(self._partial)
            raise BatchgenError(f"cannot copy the model to {self._partial.parent}: {error}") from error

    def finish(self) -> None:
        folder = self._folder
        if not folder.is_at(folder.cached):  # or else another run has just brought it
            remove(folder.cached)
            self._partial.rename(folder.cached)
        remove(self._partial)
        if not folder.is_at(folder.cached):
            raise BatchgenError(f"{folder.path} changed while it was being copied.")
