"""Keeps a picture's file from when its prompt is made until a model is shown it."""

import hashlib
import os
import stat
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from batchgen.errors import BadPicture
from batchgen.io.disk import writing

MOST_BYTES = 64 << 20


class Shelf(Protocol):
    def put(self, digest: str, source: bytes | Path) -> None:
        """A file that is on the disk already is not copied."""

    def read(self, digest: str) -> bytes:
        """Raises BadPicture if its file has changed since."""


class FolderShelf:
    """For a whole table, in flat memory. The folder is a run's scratch, and is removed with that."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, digest: str, source: bytes | Path) -> None:
        copy, pointer = self._places(digest)
        place, content = (pointer, os.fsencode(source)) if isinstance(source, Path) else (copy, source)
        if not place.exists():
            with writing(place):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.write_bytes(content)

    def read(self, digest: str) -> bytes:
        copy, pointer = self._places(digest)
        is_elsewhere = pointer.exists() and not copy.exists()
        return _read_again(Path(os.fsdecode(pointer.read_bytes())) if is_elsewhere else copy, digest)

    def _places(self, digest: str) -> tuple[Path, Path]:
        """For its bytes, and for its path. A mounted folder may not allow links."""
        copy = self._folder / digest[:2] / digest
        return copy, copy.with_suffix(".path")


class MemoryShelf:
    """For rows that come a few at a time. A picture stays for as long as one of its owners does."""

    def __init__(self) -> None:
        self._owned: dict[Hashable, dict[str, bytes | Path]] = {None: {}}

    def put(self, digest: str, source: bytes | Path) -> None:
        self._owned.get(threading.get_ident(), self._owned[None])[digest] = source

    def read(self, digest: str) -> bytes:
        source = next((own[digest] for own in list(self._owned.values()) if digest in own), None)
        return source if isinstance(source, bytes) else _read_again(source, digest)

    def hold(self, owner: Hashable, files: Mapping[str, bytes]) -> None:
        self._owned[owner] = dict(files)

    def release(self, owner: Hashable) -> None:
        self._owned.pop(owner, None)

    @contextmanager
    def for_now(self) -> Iterator[None]:
        """What this thread puts on the shelf within the block is dropped after it."""
        self.hold(threading.get_ident(), {})
        try:
            yield
        finally:
            self.release(threading.get_ident())


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def check_bytes(count: int) -> None:
    if count > MOST_BYTES:
        raise BadPicture(f"has {count:,} bytes, and the limit is {MOST_BYTES:,}")


def read_file(path: Path) -> bytes:
    try:
        if not stat.S_ISREG((found := path.stat()).st_mode):  # a pipe would wait for ever
            raise BadPicture("is not a file")
        check_bytes(found.st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadPicture(f"cannot be read: {error.strerror}") from None


def _read_again(path: Path | None, digest: str) -> bytes:
    try:
        data = read_file(path) if path else None
    except BadPicture:
        data = None
    if data is None or digest_of(data) != digest:
        raise BadPicture("was changed or removed during the run. Run again", transient=True)
    return data
