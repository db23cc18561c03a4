"""One run's table work: drop known and repeated prompts, sort the rest, and put answers back in order.

A slot is one question about one output row, and a prompt is a distinct key among the slots. Texts and
answers stay in spill files; memory holds only the keys and a few numbers for each slot.
"""

import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchgen.errors import BatchgenError
from batchgen.io.batches import Cursor, Spool, SpoolWriter, bounded, conform, only_rows
from batchgen.io.disk import remove
from batchgen.store.answers import AnswerStore
from batchgen.store.keys import KEY, Keys, Mask, as_keys, distinct_keys, find
from batchgen.store.segments import (
    NOWHERE,
    SCHEMA,
    TRANSIENT,
    Segment,
    latest_places,
    rows_at,
    scan,
    stored_keys,
)
from batchgen.store.sorting import SortedRuns, sort_rows

_SLOT = pa.schema(
    [
        ("key", pa.binary(16)),
        ("question", pa.int32()),
        ("sample", pa.int32()),
        ("text", pa.large_string()),
        ("status", pa.string()),
        ("error", pa.string()),
        ("failure", pa.string()),
        ("row", pa.large_binary()),
        ("label", pa.large_string()),
    ]
)
_FIRST_SLOT = [name for name in _SLOT.names if name not in ("status", "error", "label")]
_PROMPT = pa.schema([*map(_SLOT.field, _FIRST_SLOT), ("slots", pa.int64())])
_TEXT_ORDER = ("text", "question", "sample", "key")
_PLACED = pa.schema(
    [*(field for field in SCHEMA if field.name not in ("key", TRANSIENT)), ("slot", pa.int64())]
)
_STORED = _PLACED.names[:-1]
ANSWER = pa.schema(
    [
        *(SCHEMA.field(n) for n in _STORED if n not in ("written", "rejected")),
        ("new", pa.bool_()),
        ("only_cut", pa.bool_()),
        _SLOT.field("label"),
        ("by_student", pa.bool_()),
    ]
)
# Rendered prompts can be far larger than their rows, so they are written out by size.
_BUFFER_CHARACTERS = 8 << 20
_BUFFER_SLOTS = 16_384


class Slot(NamedTuple):
    key: bytes | None  # None when it needs no answer
    question: int
    sample: int
    text: str | None
    status: str | None = None  # with `error`, what is known of it before any answer
    error: str | None = None
    failure: str | None = None  # the error to store under its key, in place of asking
    row: bytes | None = None  # whatever the prompt's check needs of it
    label: str | None = None  # it comes back beside the slot's answer


@dataclass(frozen=True)
class Counts:
    slots: int
    keyed: int
    """Slots that need an answer from the model or the store."""
    distinct: int
    pending: int
    """Distinct keys that the model must answer."""
    stored: int
    """Keyed slots that the store answers."""


class AnswersLost(BatchgenError):
    """Answers that were stored have gone. `Worksheet.narrow` makes their prompts pending."""

    def __init__(self, prompts: Mask, store: AnswerStore) -> None:
        super().__init__(
            f"{np.count_nonzero(prompts):,} answers are missing from {store.folder}, which was damaged or "
            "cleaned during the run. Check its disk, and run again to generate them."
        )
        self.prompts = prompts


class Worksheet:
    """Call `add` for every slot in output order, then `prepare` once, then the rest at will."""

    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / f"worksheet-{secrets.token_hex(4)}"
        self._writer = SpoolWriter(self._folder, _SLOT)
        self._buffer: list[Slot] = []
        self._count = self._characters = 0
        self._pending: Mask | None = None
        self.other_rows: dict[bytes, set[bytes]] = {}
        """By key, the rows that differ from a prompt's first. It is complete once a prompt has been read."""
        self._sorted: dict[bool, SortedRuns] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.discard()
        remove(self._folder)

    def add(self, slot: Slot) -> None:
        self._buffer.append(slot)
        self._characters += len(slot.text or "")
        if self._characters > _BUFFER_CHARACTERS or len(self._buffer) > _BUFFER_SLOTS:
            self._flush()

    def prepare(self, store: AnswerStore, *, fresh: bool, retry_errors: bool, since: int = 0) -> Counts:
        """Decides which prompts are pending. Answers written before `since` do not count."""

        def unanswered(segments: Sequence[Segment]) -> Mask:
            # The last entry stands for NOWHERE.
            again = np.concatenate([*_worth_retrying(segments, retry_errors, since), [True]])
            return again[latest_places(segments, self.keys)]

        self._sorted.clear()
        self._redone: Mask | bool = False  # the prompts that were pending before `narrow`
        self._by_student = np.zeros(len(self.keys), np.bool_)
        self._began = min(store.newest() + 1, time.time_ns())  # no answer to a pending prompt is earlier
        self._since = min(since, self._began)
        self._pending = unanswered([]) if fresh else store.read(unanswered)
        return self.revise()

    def revise(self, pending: Collection[bytes] = (), settled: Collection[bytes] = ()) -> Counts:
        """Overrules `prepare` for some keys, before any prompt is read."""
        assert self._pending is not None, "call prepare first"
        for keys, value in ((pending, True), (settled, False)):
            self._pending[find(self.keys, np.array(list(keys), KEY))[1]] = value
        prompts = self.prompt_of[self.prompt_of != NOWHERE]
        stored = len(prompts) - int(np.count_nonzero(self._pending[prompts]))
        return Counts(self._count, len(prompts), len(self.keys), int(np.count_nonzero(self._pending)), stored)

    def narrow(self, pending: Mask, by_student: Mask | None = None) -> Counts:
        """Makes only these prompts pending. Those `by_student` need no stored answer, and are given none."""
        for runs in self._sorted.values():
            runs.discard()
        self._sorted.clear()
        self._redone, self._pending = self._new, pending
        self._by_student = self._by_student if by_student is None else by_student
        return self.revise()

    @property
    def pending_mask(self) -> Mask:
        assert self._pending is not None, "call prepare first"
        return self._pending

    def failed(self) -> Mask:
        """The prompts that stand for a failure."""
        failed = np.zeros(len(self.keys), np.bool_)
        for batch in self._slots.batches(["key", "failure"]):
            failed[find(self.keys, as_keys(batch["key"].filter(batch["failure"].is_valid())))[1]] = True
        return failed

    def chosen(self, prompts: Mask) -> Iterator[pa.RecordBatch]:
        """Each of them, once, in the order of `pending`."""
        runs = sort_rows(self._folder, _PROMPT, _TEXT_ORDER, self._first_slots(prompts))
        try:
            yield from runs.batches()
        finally:
            runs.discard()

    def pending(self) -> Iterator[pa.RecordBatch]:
        """Each prompt with no usable answer, once, sorted by text, question and sample."""
        return self._in_text_order(only_pending=True)

    def distinct(self) -> Iterator[pa.RecordBatch]:
        """Each prompt, answered or not, in the same order."""
        return self._in_text_order(only_pending=False)

    def answers(self, store: AnswerStore) -> Iterator[pa.RecordBatch]:
        """Every slot's answer, in the order added. `new` says that its key was pending."""
        is_new, by_student = np.append(self._new, False), np.append(self._by_student, False)
        for own, stored in self._beside_stored(store, ["status", "error", "label"], whole=True):
            prompts = self.prompt_of[stored["slot"].to_numpy()]
            yield _combine(own, stored, is_new[prompts], by_student[prompts])

    def stored(self, store: AnswerStore, since: int) -> Iterator[pa.RecordBatch]:
        """The slots whose answer was written at or after `since`, each with its row and that answer."""
        for own, stored in self._beside_stored(store, ["key", "question", "row"], whole=False):
            for name in ("text", "rejected", "error"):
                own = own.append_column(name, stored[name])
            yield own.filter(pc.greater_equal(stored["written"], since))

    def unused(self, store: AnswerStore) -> int:
        """How many stored answers belong to no slot."""
        stored = store.read(stored_keys)
        pieces = np.array_split(stored, 1 + len(stored) // (1 << 18))
        return len(stored) - sum(len(find(self.keys, piece)[1]) for piece in pieces)

    def drop_unused(self, store: AnswerStore) -> int:
        """Drops those answers, and any that a later one replaced. Returns how many were unused."""
        count = self.unused(store)
        store.retain(self.keys)
        return count

    def _beside_stored(
        self, store: AnswerStore, columns: Sequence[str], *, whole: bool
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """The slots' columns in order, and their answers. With `whole`, every key must have one."""
        placed = store.read(
            lambda segments: sort_rows(self._folder, _PLACED, ["slot"], self._place(store, segments, whole))
        )
        try:
            slots = Cursor(self._slots.batches(columns))
            for stored in placed.batches():
                yield pa.concat_batches(list(slots.take(stored.num_rows))), stored
        finally:
            placed.discard()

    def _flush(self) -> None:
        if self._buffer:
            for piece in bounded([pa.record_batch(list(zip(*self._buffer, strict=True)), schema=_SLOT)]):
                self._writer.write(piece)
        self._count += len(self._buffer)
        self._buffer, self._characters = [], 0

    @property
    def _new(self) -> Mask:
        assert self._pending is not None, "call prepare first"
        return self._pending | self._redone

    @cached_property
    def _slots(self) -> Spool:
        self._flush()
        return self._writer.finish()

    @cached_property
    def keys(self) -> Keys:
        """The prompts. A prompt's number is its position here."""
        batches = self._slots.batches(["key"])
        return distinct_keys((as_keys(batch["key"].drop_null()) for batch in batches), self._count)

    @cached_property
    def prompt_of(self) -> NDArray[np.int32]:
        """For each slot, its prompt's number, or NOWHERE if it needs no answer."""
        keys = self.keys
        numbers = np.full(self._count, NOWHERE, np.int32)
        start = 0
        for batch in self._slots.batches(["key"]):
            keyed = batch["key"].is_valid().to_numpy(zero_copy_only=False)
            numbers[start : start + len(keyed)][keyed] = find(keys, as_keys(batch["key"].drop_null()))[1]
            start += len(keyed)
        return numbers

    def _in_text_order(self, *, only_pending: bool) -> Iterator[pa.RecordBatch]:
        assert self._pending is not None, "call prepare first"
        only_pending = only_pending and not self._pending.all()
        if only_pending not in self._sorted:
            chosen = self._pending if only_pending else np.ones_like(self._pending)
            self._sorted[only_pending] = sort_rows(
                self._folder, _PROMPT, _TEXT_ORDER, self._first_slots(chosen)
            )
        yield from self._sorted[only_pending].batches()

    def _first_slots(self, chosen: Mask) -> Iterator[pa.RecordBatch]:
        """The first slot of each chosen prompt, with the number of slots that share it."""
        if not chosen.any():
            return
        shares = np.bincount(self.prompt_of + 1)[1:]
        unseen = np.append(chosen, False)
        start, first_rows = 0, np.zeros(len(unseen), np.int64)
        for batch in self._slots.batches(_FIRST_SLOT):
            numbers = self.prompt_of[start : start + batch.num_rows]
            prompts, rows = np.unique(numbers, return_index=True)
            start += batch.num_rows
            if batch["row"].null_count < batch.num_rows:
                self._note_other_rows(batch, numbers, first_rows)
            wanted = unseen[prompts]
            unseen[prompts] = False
            yield batch.take(rows[wanted]).append_column("slots", pa.array(shares[prompts[wanted]]))

    def _note_other_rows(
        self, batch: pa.RecordBatch, prompts: NDArray[np.int32], first: NDArray[np.int64]
    ) -> None:
        """A template may drop what tells two rows apart. `first` has the hash of each prompt's first row."""
        for prompt, key, row in zip(prompts, batch["key"].to_pylist(), batch["row"].to_pylist(), strict=True):
            if row is not None:
                first[prompt] = first[prompt] or hash(row)
                if first[prompt] != hash(row):
                    self.other_rows.setdefault(key, set()).add(row)

    def _place(
        self, store: AnswerStore, segments: Sequence[Segment], whole: bool
    ) -> Iterator[pa.RecordBatch]:
        """One row for each slot, with its stored answer, in the store's order."""
        # Damage to an answer uncovers the one that it replaced, which must not stand in for it.
        places = latest_places(segments, self.keys, np.where(self._new, self._began, self._since) * whole)
        if whole and (lost := (places == NOWHERE) & ~self._by_student).any():
            raise AnswersLost(lost, store)
        places[self._by_student] = NOWHERE
        places = np.append(places, NOWHERE)[self.prompt_of]
        slots = np.argsort(places)
        places = places[slots]
        keyless = int(np.searchsorted(places, 0))
        for batch in chain(bounded([only_rows(keyless)]), rows_at(segments, places[keyless:], _STORED)):
            yield conform(batch.append_column("slot", pa.array(slots[: batch.num_rows])), _PLACED)
            slots = slots[batch.num_rows :]


def _worth_retrying(segments: Sequence[Segment], retry_errors: bool, since: int) -> Iterator[Mask]:
    """Only a job whose check still gives the same reason keeps a rejection, by `revise`."""
    for batch in scan(segments, [TRANSIENT, "written", "rejected", *["status"] * retry_errors]):
        again = pc.or_(batch[TRANSIENT], pc.less(batch["written"], since))
        if "rejected" in batch.schema.names:
            again = pc.or_(again, batch["rejected"].is_valid())
        if retry_errors:
            again = pc.or_(again, pc.equal(batch["status"], "error"))
        yield again.to_numpy(zero_copy_only=False)


def _combine(own: pa.RecordBatch, stored: pa.RecordBatch, is_new: Mask, by_student: Mask) -> pa.RecordBatch:
    """A slot's own status stands if it has no answer, or if its input was cut and the answer is fine."""
    is_cut = pc.equal(own["status"], "truncated")
    was_cut = pc.and_(is_cut, pc.equal(stored["status"], "ok")).fill_null(False)
    use_own = pc.or_(stored["status"].is_null(), was_cut)
    status, error = (pc.if_else(use_own, own[name], stored[name]) for name in ("status", "error"))
    if pc.any(both := pc.and_(is_cut, pc.equal(stored["status"], "truncated")).fill_null(False)).as_py():
        reasons = (
            stored["error"].cast(error.type),
            own["error"].cast(error.type),
            pa.scalar("; ", error.type),
        )
        error = pc.if_else(both, pc.binary_join_element_wise(*reasons), error)
    changed = {"status": status, "error": error, "filled": stored["filled"].fill_null([]), "new": is_new}
    changed["only_cut"] = was_cut
    changed |= {"label": own["label"], "by_student": by_student}
    return pa.record_batch([changed[n] if n in changed else stored[n] for n in ANSWER.names], schema=ANSWER)
