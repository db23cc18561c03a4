"""Answers one chunk of rows: from memory, then from the job's state, then from the model."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace

from batchgen.answering.answerer import Prompt
from batchgen.integrations.sql.answering_thread import Activity, AnsweringThreads, Order
from batchgen.integrations.sql.interrupts import listening
from batchgen.integrations.sql.memory import Memory
from batchgen.job.locations import known_state
from batchgen.job.spec import Job
from batchgen.model.pinning import pin, pinned_model
from batchgen.pipeline.answerers import check_answerer, on_this_machine
from batchgen.pipeline.calibration import calibrated
from batchgen.pipeline.rechecking import Verdicts
from batchgen.questions.checks import Row
from batchgen.questions.fitting import Fitted, Unfit
from batchgen.questions.prompter import Prompter
from batchgen.store.answers import AnswerStore, StoredAnswer
from batchgen.store.saving import Saver

_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class CallSlot:
    prompt: Prompt
    cut: str | None


def unanswered(reason: str, status: str = "error") -> StoredAnswer:
    return StoredAnswer(bytes(16), status, None, reason, (), None)


def as_slot(prompter: Prompter, row: Row, outcome: Fitted | Unfit | None) -> CallSlot | StoredAnswer:
    if outcome is None:
        return unanswered("", "ok")  # its label will take this one's place
    if isinstance(outcome, Unfit):
        return unanswered(outcome.reason, "skipped" if outcome.kind == "skipped" else "error")
    question, cells = prompter.question, prompter.for_check(row)
    rows = [] if cells is None else [cells]
    prompt = Prompt(question.key(outcome.keyed), question, outcome.text, rows=rows, cells=outcome.cells)
    return CallSlot(prompt, outcome.cut)


class AnswerLookup:
    """Any number of threads may call `answer` at once."""

    def __init__(self, job: Job, threads: AnsweringThreads, *, checked: bool = False) -> None:
        if (job.samples or 1) > 1:
            problem = "a SQL function gives one answer a row. Remove it, or use `batchgen run`."
            raise job.error(("samples",), problem)
        folder = known_state(job)
        self._notes = AnswerStore(folder) if folder else None  # what the job's runs have fixed
        self.store = self._notes if job.state else None
        self.model = pinned_model(job, self._notes)
        check_answerer(on_this_machine(job))
        self.activity = Activity()
        self._thread = threads.get(job, self.model, shared=not checked)
        self._job = job
        self._memory = Memory()
        self._lock = threading.Lock()
        self._store_checked = False

    def calibrated(self, prompters: Sequence[Prompter]) -> list[Prompter]:
        """A function never sees the whole table, so its priors must come from a run of the job."""
        found = calibrated(self._job, prompters, self._notes) if self._notes else list(prompters)
        if any(prompter.question.needs_priors for prompter in found):
            raise self._job.error(
                ("calibrate",),
                "a SQL function takes its priors from the job's state, which has none yet. "
                "Run the job once with `batchgen run`, or remove `calibrate`.",
            )
        return found

    def answer(self, slots: Iterable[CallSlot | StoredAnswer]) -> list[StoredAnswer]:
        """One answer for each slot. A slot that is an answer already is passed through."""
        with listening() as check_keyboard:

            def check() -> None:
                check_keyboard()
                self.activity.watch()

            try:
                fitted = []
                for slot in slots:
                    check()
                    fitted.append(slot)
                prompts = _distinct(slot.prompt for slot in fitted if isinstance(slot, CallSlot))
                found = self._recall(list(prompts))
                if missing := self._unanswered(prompts, found):
                    found |= self._generate(missing, check)
            except BaseException as error:
                self.activity.failure = error
                self._thread.stop(error)
                raise
        return [
            _flagged(found[slot.prompt.key], slot.cut) if isinstance(slot, CallSlot) else slot
            for slot in fitted
        ]

    def _recall(self, keys: Sequence[bytes]) -> dict[bytes, StoredAnswer]:
        found = self._memory.lookup(keys)
        if self.store and (missing := [key for key in keys if key not in found]):
            with self._lock:
                if not self._store_checked:
                    use = ExitStack()  # for as long as the function lives: no call knows that it is the last
                    use.enter_context(self.store.in_use())
                    weakref.finalize(self, use.close)
                    self.store.verify()
                    pin(self._job, self.store, self.model)
                    self._store_checked = True
                stored = self.store.lookup(missing)
                self.store.set_aside()
            self._memory.add(stored.values())
            found |= {key: answer for key, answer in stored.items() if not answer.transient}
        return found

    def _unanswered(
        self, prompts: Mapping[bytes, Prompt], found: Mapping[bytes, StoredAnswer]
    ) -> list[Prompt]:
        """Those with no answer, or with one that today's check overrules."""
        verdicts, missing = Verdicts(), []
        for key, prompt in prompts.items():
            if (answer := found.get(key)) and (check := prompt.question.check):
                verdicts.add(key, check, prompt.rows, answer.text, answer.rejected, answer.error)
            rejection = verdicts.failed.get(key)
            if key not in verdicts.standing and (not answer or rejection or answer.rejected is not None):
                missing.append(replace(prompt, attempt=1, rejection=rejection) if rejection else prompt)
        self._memory.forget(prompt.key for prompt in missing if prompt.key in found)
        return missing

    def _generate(self, prompts: list[Prompt], check: Callable[[], None]) -> dict[bytes, StoredAnswer]:
        prompts.sort(key=lambda prompt: (prompt.question.preamble.system, prompt.text))
        order, found = Order(self._memory, self.activity), dict[bytes, StoredAnswer]()
        with Saver(self.store) if self.store else nullcontext() as saver:

            def receive(seconds: float) -> None:
                answers = order.after(len(found), seconds)
                if saver:
                    saver.add(answers)
                found.update((answer.key, answer) for answer in answers)

            try:
                self._thread.place(order, prompts)
                while len(found) < len(prompts):
                    check()
                    receive(_POLL_SECONDS)
                    if order.failure:
                        raise order.failure
            except BaseException as error:
                self._thread.stop(error)
                receive(0)  # what is in memory is not looked for in the state again, so it must be saved
                raise
        if self.store:
            self.store.compact()
        return found


def _distinct(prompts: Iterable[Prompt]) -> dict[bytes, Prompt]:
    """Each with all the rows that have it."""
    found: dict[bytes, Prompt] = {}
    for prompt in prompts:
        first = found.setdefault(prompt.key, prompt)
        if prompt.rows and prompt.rows[0] not in first.rows:
            found[prompt.key] = replace(first, rows=[*first.rows, *prompt.rows])
    return found


def _flagged(answer: StoredAnswer, cut: str | None) -> StoredAnswer:
    if not cut or answer.status == "error":
        return answer
    return replace(answer, status="truncated", error=f"{answer.error}; {cut}" if answer.error else cut)
