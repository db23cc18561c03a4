"""Divides a run's prompts between the student and the model."""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import TypedDict

from batchgen.cascade import files
from batchgen.cascade.certificates import Certificate, Standing, allowed_wrong, read_certificates
from batchgen.cascade.table import Numbers, PromptTable
from batchgen.io.disk import remove
from batchgen.job.sections import CascadeSpec
from batchgen.learning.embedder import Embedder
from batchgen.store.answers import AnswerStore
from batchgen.store.keys import KEY, Mask, find
from batchgen.store.notes import Whole
from batchgen.store.segments import NOWHERE, latest_places
from batchgen.store.worksheet import Counts, Worksheet
from batchgen.summary import Phase

_FIRST_ROUND = (100, 400)  # prompts for each question: a tenth of the table, within these
_SMALLEST_TABLE = 400  # prompts; below it, importing scikit-learn costs more than a student could save
_OPERATIONS = 4e11  # a second, on one core


class _Began(TypedDict):
    began: Whole


class Cascade:
    """Answers that count were written at or after `since`. With `fresh`, none does."""

    def __init__(
        self,
        spec: CascadeSpec,
        table: PromptTable,
        sheet: Worksheet,
        store: AnswerStore,
        embedder: Embedder,
        rejected: Collection[bytes],
        *,
        since: int,
        fresh: bool,
    ) -> None:
        self._spec, self._table, self._sheet = spec, table, sheet
        self._store, self._embedder = store, embedder
        self._fresh, self._since = fresh, store.now() if fresh else since
        self._pending = sheet.pending_mask.copy()
        self._rejected = table.mask(find(table.keys, np.array(list(rejected), KEY))[1])
        found = read_certificates(store.folder, table.keys)
        self._outdated = [each for each in found if each.written < self._since]
        self._certificates = [each for each in found if each.written >= self._since]
        self._standing = Standing(table, spec, self._certificates, self._pending)
        self._stood = self._standing.stands
        self._reason: str | None = None

    def divide(self) -> Counts:
        """Leaves pending on the worksheet only what is the model's."""
        stands = self._standing.stands
        return self._sheet.narrow(self._pending & ~stands, stands)

    def decide(
        self,
        generate: Callable[[Counts], None],
        parameters: float,
        enter: Callable[[Phase], None],
        watch: Callable[[], None],
    ) -> None:
        """Teaches and tests a student. `generate` has the model answer what is pending on the worksheet.

        It goes by what the store held when it first began on this table, so a stopped run is repeated
        exactly, with the answers that it has already got.
        """
        table, store = self._table, self._store
        for each in self._outdated:
            remove(each.path(store.folder))
        for question in range(len(table.targets) if self._fresh else 0):
            remove(table.student_path(store.folder, question))
        if not self._undecided(self._standing, self._pending).any():
            return
        seed = self._seed()
        unanswered = self._pending & ~self._rejected | self._answered_since(f"cascade {seed[:16]}")
        standing = Standing(table, self._spec, self._certificates, unanswered)
        undecided = self._undecided(standing, unanswered)
        new, given = undecided & ~standing.answers.given, standing.answers.given
        budget = self._budget(standing, undecided)
        self._reason = self._too_small(new, budget)
        if self._reason and not (undecided & given).any():
            return
        from batchgen.cascade.certifying import Certifying, NoSaving
        from batchgen.cascade.teaching import Teacher

        def ask(prompts: Mask) -> None:
            if (wanted := prompts & self._pending & ~table.failed).any():
                generate(self._sheet.narrow(wanted))
                self._pending &= ~wanted

        def seconds(characters: float) -> float:
            return 2 * parameters * (8 + characters / 4) / _OPERATIONS

        teacher, generator = Teacher(ask, self._answers, seconds, watch), np.random.default_rng(int(seed, 16))
        certifying = Certifying(table, standing, teacher, self._embedder, store.folder, generator, enter)
        try:
            certificate = certifying.run(
                new,
                answered=table.closed & ~unanswered & ~self._rejected,
                first_round=0 if self._reason else self._first_round(new),
                budget=standing.budget - standing.bound if self._reason else budget,
                certificate=partial(Certificate, written=self._now(), terms=self._spec.terms),
            )
        except NoSaving as error:
            self._reason = self._reason or str(error)
            return
        self._certificates.insert(0, certificate)
        self._standing = Standing(table, self._spec, self._certificates, self._pending)

    def fill(self, answers: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Puts the student's answers into the worksheet's."""
        own, start = self._standing.answers, 0
        texts, prompt_of = pa.array(own.texts, pa.large_string()), self._table.prompt_of.ravel()
        for batch in answers:
            prompts, start = prompt_of[start : start + batch.num_rows], start + batch.num_rows
            if not (taken := batch["by_student"].to_numpy(zero_copy_only=False)).any():
                yield batch
                continue
            chances = own.chances[prompts]
            ours = {
                "text": texts.take(pa.array(own.numbers[prompts], mask=~taken)),
                "status": batch["status"].fill_null("ok"),
                "only_cut": batch["status"].is_valid(),
                "new": pa.array(~self._stood[prompts]),
                "confidence": pa.ListArray.from_arrays(
                    np.arange(len(chances) + 1) * chances.shape[1], chances.ravel()
                ),
            }
            columns = [
                pc.if_else(taken, ours[name], batch[name]) if name in ours else batch[name]
                for name in batch.schema.names
            ]
            yield pa.record_batch(columns, schema=batch.schema)

    def report(self) -> dict[str, Any]:
        """What was promised, and what the latest test measured."""
        agreement, risk = self._spec.terms
        latest = self._certificates[0].report if self._certificates else {}
        reason = self._reason or latest.get("reason")
        if not (reason or self._standing.stands.any()):
            reason = "no prompt was left for a student to answer"
        at_least = math.floor(1e4 * (1 - self._standing.bound / max(len(self._table.prompt_of), 1)) + 1e-7)
        promised = {"teacher": "model", "agreement": agreement, "risk": risk, "at_least": at_least / 1e4}
        unknown: dict[str, Any] = {"trained_prompts": 0, "features": None, "tested": None, "labels": {}}
        return promised | unknown | latest | {"reason": reason}

    def outlook(self) -> dict[str, Any]:
        """What the samples will take at least, which is all that can be told before they are answered."""
        standing = self._standing
        undecided = self._undecided(standing, self._pending)
        new, budget = undecided & ~standing.answers.given, self._budget(standing, undecided)
        if reason := self._too_small(new, budget):
            return {"teacher": "model", "sample_prompts": 0, "reason": reason}
        questions = len(np.unique(self._table.question_of[new]))
        least = questions * (self._first_round(new) + self._smallest_test(new, budget))
        return {"teacher": "model", "sample_prompts": min(least, int(new.sum())), "reason": None}

    def drop_unused(self) -> None:
        """Removes the certificates and students that this table has no use for."""
        table, state = self._table, self._store.folder
        needed = {each.path(state) for each in self._certificates}
        needed |= {table.student_path(state, question) for question in range(len(table.targets))}
        for path in set((state / files.FOLDER).glob("*.npz")) - needed:
            remove(path)

    def _undecided(self, standing: Standing, unanswered: Mask) -> Mask:
        open_ = (unanswered & ~standing.left) | standing.answers.given
        return np.asarray(self._table.closed & open_ & ~standing.stands & ~(self._rejected & ~unanswered))

    def _budget(self, standing: Standing, undecided: Mask) -> int:
        """The rows in question are held to the agreement by themselves, whatever the others leave over."""
        rows = np.count_nonzero((self._table.by_slot(undecided) & ~standing.covered).any(axis=1))
        return min(standing.budget - standing.bound, allowed_wrong(self._spec, int(rows)))

    def _too_small(self, new: Mask, budget: int) -> str | None:
        count = int(np.bincount(self._table.question_of[new], minlength=1).max())
        if not count:
            return "no prompt was left for a student to answer"
        if count >= _SMALLEST_TABLE and not budget:
            return "`agreement` leaves no room for a student to differ in even one more row"
        least = max(_SMALLEST_TABLE, _FIRST_ROUND[0] + 2 * self._smallest_test(new, budget) * bool(budget))
        if count < least:
            return f"{count:,} new prompts are too few to teach and test a student, which takes {least:,}"
        return None

    def _smallest_test(self, new: Mask, budget: int) -> int:
        """About as many rows as must all agree."""
        rows = int(np.count_nonzero(self._table.by_slot(new).any(axis=1)))
        return math.ceil(rows * (1 - math.pow(self._standing.next_risk, 1 / (budget + 1))))

    def _first_round(self, new: Mask) -> int:
        return int(np.clip(np.bincount(self._table.question_of[new]).max() // 10, *_FIRST_ROUND))

    def _seed(self) -> str:
        """Keys depend on the job's `seed`. Another table, other terms or a later test draw other rows."""
        digest = hashlib.sha256(json.dumps([self._spec.terms, len(self._certificates)]).encode())
        digest.update(np.sort(self._table.slot_ids.ravel()).tobytes())
        return digest.hexdigest()

    def _answered_since(self, note: str) -> Mask:
        """The prompts that the model has answered since the note was made."""
        store, keys = self._store, self._table.keys
        if (found := store.read_note(note, _Began)) and found["began"] >= self._since:
            return np.asarray(
                store.read(lambda segments: latest_places(segments, keys, found["began"])) != NOWHERE
            )
        if len(keys) >= _SMALLEST_TABLE:
            store.write_note(note, _Began(began=store.now()))
        return np.zeros(len(keys), np.bool_)

    def _answers(self, prompts: Numbers) -> list[str | None]:
        keys = self._table.key_list(prompts)
        found = self._store.lookup(keys)
        return [found[key].text if key in found else None for key in keys]

    def _now(self) -> int:
        return max(self._store.now(), self._since, *(each.written + 1 for each in self._certificates))
