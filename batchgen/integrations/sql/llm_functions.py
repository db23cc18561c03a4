"""`llm_choice`, `llm_bool` and `llm_json`: questions whose labels or schema come from the query."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.grammar.answer import ADJUSTED
from batchgen.grammar.schema.wrappers import without_padding
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from batchgen.integrations.sql.arguments import read_rows
from batchgen.integrations.sql.lookup import AnswerLookup, CallSlot, as_slot, unanswered
from batchgen.job.spec import INHERITED, Job, Origin
from batchgen.questions.binding import bind, load_formats
from batchgen.questions.prompter import Prompter
from batchgen.store.answers import StoredAnswer
from batchgen.text.suggestions import suggest

log = logging.getLogger(__name__)

KEYS: tuple[str, ...] = ("model", "system", "chat", "on_overflow", "skip_empty", "state", "engine")
KEYS += tuple(key for key in INHERITED if key not in ("confidence", "calibrate"))  # those need a job
YES, NO = "yes", "no"
_REMEMBERED_FORMS = 256
_REPEAT_SECONDS = 30.0
_TABLE = pa.schema([("prompt", pa.string())])
_NULL = unanswered("an argument is NULL", "skipped")


class LlmFunctions:
    """Each list of labels and each schema makes a small job, so its answers are those of `batchgen run`."""

    def __init__(self, keys: Mapping[str, Any], threads: AnsweringThreads) -> None:
        if unknown := [key for key in keys if key not in KEYS]:
            hint = suggest(unknown[0], KEYS, "keys")
            raise JobError(f"llm_choice, llm_bool and llm_json take no `{unknown[0]}`. {hint}")
        self._keys = {key: value for key, value in keys.items() if value is not None}
        self._keys["prompt"] = "{{ prompt }}"
        self._origin = Origin()
        self.lookup = AnswerLookup(Job.parse(self._keys, self._origin), threads)
        self._prompter = lru_cache(_REMEMBERED_FORMS)(self._make_prompter)
        self._warned = "", 0.0

    def choice(self, prompt: pa.ChunkedArray, labels: pa.ChunkedArray) -> pa.Array:
        answers = self._answer("llm_choice", "choices", read_rows([prompt, labels]))
        return pa.array(answers, pa.string())

    def boolean(self, prompt: pa.ChunkedArray) -> pa.Array:
        answers = self._answer("llm_bool", "choices", [(cell, [YES, NO]) for (cell,) in read_rows([prompt])])
        return pa.array([None if text is None else text == YES for text in answers], pa.bool_())

    def json(self, prompt: pa.ChunkedArray, schema: pa.ChunkedArray) -> pa.Array:
        answers = self._answer("llm_json", "schema", read_rows([prompt, schema]))
        return pa.array(answers, pa.string()).cast(pa.json_())

    def _answer(self, name: str, form: str, rows: Sequence[tuple[Any, ...]]) -> list[str | None]:
        prompters: dict[str, Prompter | StoredAnswer] = {}  # a chunk may hold more forms than are remembered

        def slot(prompt: object, value: object) -> CallSlot | StoredAnswer:
            if prompt is None or value is None:
                return _NULL
            text = value if isinstance(value, str) else json.dumps(without_padding(value), default=_plain)
            prompter = prompters[text] = prompters.get(text) or self._prompter(form, text)
            row = {"prompt": prompt}
            return (
                prompter
                if isinstance(prompter, StoredAnswer)
                else as_slot(prompter, row, prompter.prompt(row))
            )

        answers = self.lookup.answer(slot(*row) for row in rows)
        self._warn(name, answers)
        return [answer.text for answer in answers]

    def _make_prompter(self, form: str, text: str) -> Prompter | StoredAnswer:
        try:
            job = Job.parse(self._keys | {form: _read_form(form, text)}, self._origin)
            return bind(job, self.lookup.model, load_formats(job), _TABLE)[0]
        except JobError as error:
            return unanswered(str(error).removeprefix(f"{self._origin.where(())}: "))

    def _warn(self, name: str, answers: Sequence[StoredAnswer]) -> None:
        """These functions have no `_error` to give the reason in."""
        for status, outcome in (("error", "gave NULL for"), ("truncated", "cut short")):
            if reasons := [answer.error or "" for answer in answers if answer.status == status]:
                if self._warned[0] != reasons[0] or time.monotonic() > self._warned[1]:
                    self._warned = reasons[0], time.monotonic() + _REPEAT_SECONDS
                    count = f"{len(reasons):,} of {len(answers):,}"
                    outcome = "adjusted" if reasons[0].startswith(ADJUSTED) else outcome
                    log.warning("%s %s %s rows. The first reason: %s", name, outcome, count, reasons[0])
                return


def _read_form(form: str, text: str) -> object:
    """A value from a table is data. Unlike a job's `schema`, it never names a file or a module."""
    if form == "schema":
        if not text.lstrip().startswith("{"):
            raise JobError(f'the schema should be JSON text such as {{"type": "integer"}}, not {text[:60]!r}')
        return text
    try:
        labels = json.loads(text)
    except (ValueError, RecursionError):
        labels = None
    if not isinstance(labels, list):
        raise JobError(f"the labels should be a list such as ['good', 'bad'], not {text[:60]!r}")
    if None in labels:
        raise JobError("a label is NULL. Leave it out, or add one such as 'unknown'")
    return labels


def _plain(value: Any) -> object:
    """SQL reads 0.5 as a decimal."""
    return float(value) if isinstance(value, Decimal) else str(value)
