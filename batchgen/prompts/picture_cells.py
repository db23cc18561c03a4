"""`image()`: finds the pictures that a cell holds or names."""

import base64
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cachetools import LRUCache

from batchgen.errors import BadPicture
from batchgen.prompts.cell_types import Unshown
from batchgen.prompts.cells import NULL
from batchgen.prompts.pictures import Picture
from batchgen.prompts.shelves import Shelf, check_bytes, digest_of, read_file

LEAST_SIZE, MOST_SIZE = 16, 4096

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.I)
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class Shown:
    """What `image()` gives. Unlike any text, a template prints it as it is."""

    markers: str


class PictureReader:
    """A path is opened only under one of `folders`, wherever its links lead."""

    def __init__(self, folders: Sequence[Path], shelf: Shelf) -> None:
        self.shelf = shelf
        self._folders = list(dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders))
        # A row is rendered once for each question.
        self._sizes = LRUCache[str, dict[int, tuple[int, int]]](256)
        self._lock = threading.Lock()

    def __call__(self, cell: object, column: str, size: object = None) -> Shown:
        """`cell` is as a template sees it. Raises BadPicture."""
        edge = 0 if size is None else checked_size(size)
        return Shown("".join(picture.marker for picture in self._pictures(cell, column, edge)))

    def _pictures(self, cell: object, column: str, size: int) -> Iterator[Picture]:
        if isinstance(cell, list):
            for item in cell:
                yield from self._pictures(item, column, size)
            return
        if cell is NULL or cell is None:
            return
        if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:  # as Hugging Face stores one
            cell = cell.get("bytes") or cell.get("path") or ""
        is_name = isinstance(cell, str) and cell and not _DATA_URL.match(cell)
        subject = f"the picture {f'{cell!r:.120} ' if is_name else ''}{f'in `{column}` ' if column else ''}"
        try:
            source = self._source(cell)
            data = read_file(source) if isinstance(source, Path) else source
            if not data:
                raise BadPicture("is empty")
            check_bytes(len(data))
            sizes = self._page_sizes(digest := digest_of(data), data)
        except BadPicture as problem:
            raise BadPicture(f"{subject}{problem}") from None
        self.shelf.put(digest, source)
        yield from (Picture(digest, page, width, height, size) for page, (width, height) in sizes.items())

    def _source(self, cell: object) -> bytes | Path:
        if isinstance(cell, Unshown) and cell.data:
            return cell.data
        if not isinstance(cell, str):
            raise BadPicture("should be bytes, a path, or a struct of `bytes` and `path`")
        if found := _DATA_URL.match(cell):
            try:
                return base64.b64decode(cell[found.end() :])
            except ValueError:
                raise BadPicture("is a data URL that is not valid base64") from None
        if _URL.match(cell):
            raise BadPicture("is a URL, which is never fetched. Download it, and give its path or its bytes")
        if len(cell) > _LONGEST_PATH or "\n" in cell or "\0" in cell:
            raise BadPicture("is text, and neither a path nor the bytes of a picture")
        return self._find(cell) if cell else b""

    def _find(self, name: str) -> Path:
        """What lies outside the folders gets the same error whether or not it exists."""
        places = [folder / name for folder in self._folders]
        found = list(filter(self._is_allowed, dict.fromkeys(_existing(places))))
        if len(found) > 1:
            raise BadPicture(f"may be {found[0]} or {found[1]}. Remove one, or give the whole path")
        if found:
            return found[0]
        if "\\" in name:  # as Windows writes a path
            return self._find(name.replace("\\", "/"))
        folders = " or ".join(map(str, self._folders))
        if not all(self._is_allowed(Path(os.path.realpath(place))) for place in places):
            raise BadPicture(f"leads outside {folders}, and pictures are read only from there")
        raise BadPicture(f"is not found under {folders}")

    def _is_allowed(self, place: Path) -> bool:
        return any(map(place.is_relative_to, self._folders))

    def _page_sizes(self, digest: str, data: bytes) -> dict[int, tuple[int, int]]:
        from batchgen.prompts.picture_files import page_sizes

        with self._lock:
            if digest not in self._sizes:
                self._sizes[digest] = page_sizes(data)
            return self._sizes[digest]


def _existing(places: Sequence[Path]) -> Iterator[Path]:
    """Unless it is strict, `realpath` gives up at a loop of links, and leaves later links in the path."""
    for place in places:
        with suppress(OSError):
            yield Path(os.path.realpath(place, strict=True))


def checked_size(size: object) -> int:
    if type(size) is not int or not LEAST_SIZE <= size <= MOST_SIZE:
        raise BadPicture(
            f"`size` should be a number of pixels from {LEAST_SIZE} to {MOST_SIZE}, not {size!r}"
        )
    return size
