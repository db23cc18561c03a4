"""Arrays by key, such as embeddings, in segments of their own. Any of them can be computed again."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from batchgen.errors import BatchgenError
from batchgen.io.disk import writing
from batchgen.store.keys import KEY, Keys, as_keys, find
from batchgen.store.segments import Places, Segment, Unusable, list_segments, rows_at, scan, write_segment

_SCHEMA = pa.schema([("key", pa.binary(16)), ("values", pa.large_binary())])
_ATTEMPTS = 3

Compute = Callable[[NDArray[np.intp]], NDArray[Any]]


class ArrayStore:
    """It reads every one of `folders` and adds to the last. All its arrays have one type and length."""

    def __init__(self, folders: Sequence[Path], dtype: DTypeLike, chunk: int) -> None:
        self._folders = folders
        self._dtype = dtype
        self._chunk = chunk  # how many are computed between two saves
        self._segments: list[Segment] = []
        self._starts = [0]  # the place of each segment's first row, and then the next free one
        self._keys: Keys = np.empty(0, KEY)  # sorted
        self._places: Places = np.empty(0, np.int64)

    def get(self, keys: Sequence[bytes], compute: Compute) -> NDArray[Any]:
        """A row for each key. `compute` gets the positions in `keys` of some that are not stored."""
        for attempt in range(_ATTEMPTS):
            if attempt or not self._segments:
                self._survey()
            with suppress(Unusable):
                return self._get(keys, compute)
        raise BatchgenError(f"The files in {self._folders[-1]} keep being damaged. Check its disk.")

    def _get(self, keys: Sequence[bytes], compute: Compute) -> NDArray[Any]:
        wanted, first, inverse = np.unique(np.array(keys, KEY), return_index=True, return_inverse=True)
        missing = np.sort(first[~find(self._keys, wanted)[0]])
        for start in range(0, len(missing), self._chunk):
            some = missing[start : start + self._chunk]
            values = [row.tobytes() for row in compute(some).astype(self._dtype)]
            batch = pa.record_batch([[keys[position] for position in some], values], schema=_SCHEMA)
            with writing(self._folders[-1]):
                self._folders[-1].mkdir(parents=True, exist_ok=True)
                segment = write_segment(self._folders[-1], time.time_ns(), _SCHEMA, [batch])
            self._index({segment: as_keys(batch["key"])})
        return self._read(self._places[find(self._keys, wanted)[1]][inverse])

    def _survey(self) -> None:
        """Starts afresh, with the segments that are usable now."""
        self._segments, self._starts = [], [0]
        self._keys, self._places = self._keys[:0], self._places[:0]
        found = {}
        for segment in (each for folder in self._folders for each in list_segments(folder)):
            with suppress(Unusable):
                found[segment] = np.concatenate([as_keys(each["key"]) for each in scan([segment], ["key"])])
        self._index(found)

    def _index(self, added: dict[Segment, Keys]) -> None:
        keys = np.concatenate([self._keys[:0], *added.values()])
        order = np.argsort(keys)
        before = np.searchsorted(self._keys, keys[order])
        self._keys = np.insert(self._keys, before, keys[order])
        self._places = np.insert(self._places, before, self._starts[-1] + order)
        for segment, own in added.items():
            self._segments.append(segment)
            self._starts.append(self._starts[-1] + len(own))

    def _rows(self, places: Places) -> Iterator[pa.RecordBatch]:
        """Opening a segment reads all of it, so it opens only those with one of the sorted `places`."""
        cuts = np.searchsorted(places, self._starts)
        for number in np.flatnonzero(np.diff(cuts)):
            own = places[cuts[number] : cuts[number + 1]] - self._starts[number]
            yield from rows_at([self._segments[number]], own, ["values"])

    def _read(self, places: Places) -> NDArray[Any]:
        order, found, done = np.argsort(places), np.empty((len(places), 0), self._dtype), 0
        for batch in self._rows(places[order]):
            rows = np.frombuffer(b"".join(batch["values"].to_pylist()), self._dtype).reshape(
                batch.num_rows, -1
            )
            found = found if done else np.empty((len(places), rows.shape[1]), self._dtype)
            found[order[done : done + len(rows)]] = rows
            done += len(rows)
        return found
