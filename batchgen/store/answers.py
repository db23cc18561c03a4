"""The answer store: finished answers by content key, shared by runs and safe against a crash."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from batchgen.errors import BatchgenError, JobError
from batchgen.io.batches import bounded
from batchgen.io.disk import TEMPORARY_SUFFIX, read_json, remove, sync, write_json, writing
from batchgen.io.locks import exclusive, private_folder, shared, try_lock, unshared
from batchgen.store.keys import Keys, as_keys
from batchgen.store.notes import has_shape
from batchgen.store.segments import (
    NOWHERE,
    SCHEMA,
    TRANSIENT,
    Segment,
    SegmentIndex,
    Unusable,
    latest_places,
    list_segments,
    rewrite,
    segment_names,
    stored_keys,
    write_segment,
)
from batchgen.version import __version__

log = logging.getLogger(__name__)

FORMAT = 1
SMALL_BYTES = 4 << 20
MERGED_BYTES = 16 << 20
# With fewer small segments than this, merging would rewrite megabytes on every run to save nothing.
MERGE_AT = 8
_ABANDONED_SECONDS = 3600

T = TypeVar("T")


@dataclass(frozen=True)
class StoredAnswer:
    key: bytes
    status: str
    text: str | None
    error: str | None
    filled: tuple[str, ...]
    thinking: str | None
    transient: bool = False
    """A failure that may not repeat: this run publishes it, and the next one tries again."""
    confidence: Sequence[float | None] | None = None
    """With `confidence: true`, one probability for each field."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    rejected: str | None = None
    """The last attempt, in an error that a check caused."""

    @classmethod
    def failure(cls, key: bytes, reason: str, *, transient: bool = False) -> "StoredAnswer":
        return cls(key, "error", None, reason, (), None, transient)


def as_batch(answers: Collection[StoredAnswer], written: int = 0) -> pa.RecordBatch:
    """In the columns of a segment."""
    columns = {each.name: [getattr(answer, each.name) for answer in answers] for each in fields(StoredAnswer)}
    columns |= {TRANSIENT: columns.pop("transient"), "written": [written] * len(answers)}
    return pa.RecordBatch.from_pydict(columns, SCHEMA)


@dataclass(frozen=True)
class StoreStats:
    answers: int
    segments: int
    bytes: int


class AnswerStore:
    """Any number of processes may read and add at once. Nothing is created before the first write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._answers = self.folder / "answers"
        self._maintenance = self.folder / "maintenance.lock"
        self._use = self.folder / "use.lock"
        self._unusable: dict[Segment, str | None] = {}  # with the reason, for those that are not damaged
        self._reported: set[Segment] = set()
        self._indexes: dict[Segment, SegmentIndex] = {}
        self._check_format()

    def add(self, answers: Sequence[StoredAnswer]) -> None:
        """Stores the answers as one segment, which is on the disk when this returns."""
        latest = {answer.key: answer for answer in answers}.values()
        if not latest:
            return
        with writing(self._answers):
            self._create()
            written = self.now()
            batches = bounded([as_batch(latest, written)])
            write_segment(self._answers, written, SCHEMA, batches)

    def now(self) -> int:
        """Later than all that is stored, even if the clock was set back."""
        return max(time.time_ns(), self.newest() + 1)

    def newest(self) -> int:
        """No stored answer was written later."""
        times = (Segment(Path(name)).written for name in segment_names(self._answers))
        return max((written for written in times if written < 1 << 62), default=0)  # or it is no time at all

    def lookup(self, keys: Sequence[bytes]) -> dict[bytes, StoredAnswer]:
        """The latest answer for each key that has one, transient failures included."""
        wanted = as_keys(pa.array(set(keys), pa.binary(16)))

        def find(segments: Sequence[Segment]) -> list[dict[str, Any]]:
            batches = (batch for index in self._index(segments) for batch in index.rows(wanted))
            return [row for batch in batches for row in batch.to_pylist()]

        found = {}
        for row in sorted(self.read(find), key=lambda row: row["written"]):
            del row["written"]
            row |= {"filled": tuple(row["filled"]), "transient": row.pop(TRANSIENT)}
            found[row["key"]] = StoredAnswer(**row)
        return found

    def stats(self) -> StoreStats:
        def count(segments: Sequence[Segment]) -> StoreStats:
            size = sum(segment.size for segment in segments)
            return StoreStats(len(stored_keys(segments)), len(segments), size)

        return self.read(count)

    def read(self, reader: Callable[[Sequence[Segment]], T]) -> T:
        """Calls `reader` with the usable segments, and again if one proves damaged or is merged away."""
        while True:
            segments: list[Segment] = []
            try:
                segments = [each for each in list_segments(self._answers) if each not in self._unusable]
                return reader(segments)
            except Unusable as found:
                self._unusable[found.segment] = found.reason
                self._examine(segments)  # so that many of them cost one new start, and not one each
            except Exception as error:
                if not all(os.path.lexists(segment.path) for segment in segments):
                    continue
                if isinstance(error, OSError | pa.ArrowException):
                    raise BatchgenError(f"Cannot read the answers in {self.folder}: {error}") from error
                raise

    def verify(self) -> None:
        """Looks at every segment, and sets the damaged ones aside."""
        self._unusable.clear()
        self.read(self._examine)
        self.set_aside()

    def set_aside(self) -> None:
        """Warns of the segments that were passed over so far, and moves the damaged ones to `damaged/`."""
        for segment in self._unusable.keys() - self._reported:
            self._reported.add(segment)
            if reason := self._unusable[segment]:  # it may be another user's, and good for them
                log.warning("Cannot read %s: %s. Its rows will be redone.", segment.path, reason)
                continue
            place = segment.path
            with suppress(OSError):
                (self.folder / "damaged").mkdir(exist_ok=True)
                place = place.replace(self.folder / "damaged" / place.name)
            log.warning("A file of answers is damaged, and its rows will be redone. It is kept as %s.", place)

    def compact(self) -> None:
        """Merges small segments, unless they are few or another process is at it."""

        def merge(segments: Sequence[Segment]) -> None:
            for group in _merge_groups(segments):
                rewrite(group, np.sort(latest_places(group, stored_keys(group))))

        if len(segment_names(self._answers)) >= MERGE_AT:
            with try_lock(self._maintenance) as held:
                if held:
                    self._maintain(merge)

    def retain(self, keys: Keys) -> None:
        """Keeps only the latest answer for each of the sorted `keys`."""
        if segment_names(self._answers):
            with exclusive(self._maintenance, f"The state {self.folder}"):
                self._maintain(lambda segments: _keep(segments, keys))

    def drop_replaced(self) -> None:
        """So that damage to an answer cannot bring back the one that it replaced."""
        with try_lock(self._maintenance) as held:
            if held:
                self._maintain(lambda segments: _keep(segments, stored_keys(segments)))

    def in_use(self) -> AbstractContextManager[None]:
        """Keeps `gc` from dropping answers during the block. It waits for one that is at work."""
        return shared(
            self._use, lambda: log.info("Waiting for `batchgen gc` to finish with %s.", self.folder)
        )

    def out_of_use(self) -> AbstractContextManager[None]:
        """Raises Unfinished if anyone is using the store, and makes those who come wait for the block."""
        return unshared(
            self._use,
            f"The state {self.folder} is in use by a run, `generate`, a SQL function or another `gc`, so "
            "nothing was dropped. Run again when that has finished. Note that answers for other parameters "
            "and other jobs count as unused, and would go.",
        )

    def read_note(self, name: str, shape: type[T]) -> T | None:
        """`shape` is a TypedDict. A note of any other shape counts as absent."""
        note = read_json(self._note(name))
        return note if has_shape(note, shape) else None

    def note_written(self, name: str) -> int:
        """By its file's time, in nanoseconds since 1970. 0 when there is none."""
        with suppress(OSError):
            return self._note(name).stat().st_mtime_ns
        return 0

    def write_note(self, name: str, value: Mapping[str, Any]) -> None:
        with writing(self.folder):
            self._create()
        _write_over(self._note(name), value)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private spill folder in the state, or in the system's temporary one if that is read-only."""
        existing = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        if os.access(existing, os.W_OK):
            with private_folder(self.folder / "scratch") as folder:
                yield folder
        else:
            with tempfile.TemporaryDirectory(prefix="batchgen-") as name:
                yield Path(name)

    def _note(self, name: str) -> Path:
        return self.folder / "notes" / f"{quote(name, safe='')}.json"

    def _check_format(self) -> bool:
        """Whether the store records its format. Refuses one that this release cannot read."""
        marker = read_json(self.folder / "format.json") or {}
        found = marker.get("format")
        if isinstance(found, int) and found > FORMAT:
            raise JobError(
                f"The state in {self.folder} has format {found}, written by batchgen"
                f" {marker.get('batchgen', 'of a later release')}, and batchgen {__version__} reads"
                f" format {FORMAT}. Upgrade batchgen, or set `state` to another folder."
            )
        return found == FORMAT

    def _create(self) -> None:
        self._answers.mkdir(parents=True, exist_ok=True)
        if not self._check_format():
            _write_over(self.folder / "format.json", {"format": FORMAT, "batchgen": __version__})
            sync(self.folder.parent)

    def _examine(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            try:
                with suppress(OSError):  # which the next reader meets too
                    segment.open()
            except Unusable as found:
                self._unusable[segment] = found.reason

    def _maintain(self, change: Callable[[Sequence[Segment]], None]) -> None:
        """The caller holds the maintenance lock."""

        def apply(segments: Sequence[Segment]) -> None:
            with writing(self._answers):
                self._remove_abandoned()
                change(segments)

        self.read(apply)
        self.set_aside()

    def _index(self, segments: Sequence[Segment]) -> list[SegmentIndex]:
        indexes = {segment: self._indexes.get(segment) or SegmentIndex(segment) for segment in segments}
        self._indexes = indexes
        return list(indexes.values())

    def _remove_abandoned(self) -> None:
        # A live writer renames its file within seconds, and holds no lock that could be asked.
        for path in self.folder.glob(f"*/.*{TEMPORARY_SUFFIX}"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


def _write_over(path: Path, value: Mapping[str, Any]) -> None:
    if not path.is_file():
        remove(path)
    write_json(path, value)


def _keep(segments: Sequence[Segment], keys: Keys) -> None:
    places = latest_places(segments, keys)
    places, end = np.sort(places[places != NOWHERE]), 0
    for segment in segments:
        start, end = end, end + segment.count()
        first, last = np.searchsorted(places, [start, end])
        if last - first < end - start:
            rewrite([segment], places[first:last] - start)


def _merge_groups(segments: Sequence[Segment]) -> list[list[Segment]]:
    small = [(s, size) for s in segments if (size := s.size) < SMALL_BYTES]
    if len(small) < MERGE_AT:
        return []
    groups: list[list[Segment]] = []
    total = MERGED_BYTES
    for segment, size in small:
        if total >= MERGED_BYTES:
            groups.append([])
            total = 0
        groups[-1].append(segment)
        total += size
    return [group for group in groups if len(group) > 1]
