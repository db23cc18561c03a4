"""Sets a file's requests against the state: one slot for each choice that a request asks for."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import jinja2
import pyarrow as pa

from batchgen.answering.local import Prompt
from batchgen.engine.settings import Demand
from batchgen.grammar.text_formats import FreeText
from batchgen.integrations.openai_batch.body import Body
from batchgen.integrations.openai_batch.lines import Line
from batchgen.integrations.openai_batch.questions import Questions
from batchgen.integrations.openai_batch.refusal import Refusal
from batchgen.integrations.openai_batch.requests import SeenIds, body_of, custom_id_of
from batchgen.io.batches import Spool, spool
from batchgen.pipeline.planner import Schedule, Slot
from batchgen.prompts.tokenizer import as_plain_text
from batchgen.questions.fitting import Unfit, fit_text
from batchgen.store.worksheet import SLOT_SCHEMA, Worksheet

# What a response needs besides its answers. `refusal` is JSON: [code, message, param].
ENTRY_SCHEMA = pa.schema(
    [
        ("line", pa.int64()),
        ("custom_id", pa.large_string()),
        ("choices", pa.int32()),
        ("free_text", pa.bool_()),
        ("refusal", pa.large_string()),
    ]
)
Entry = tuple[int, str, int, bool, str | None]

_ASKED, _REFUSED = 0, -1  # a slot's `question`
_BUFFER_CHARACTERS = 4 << 20
_BUFFER_SLOTS = 256


@dataclass(frozen=True)
class BatchSchedule(Schedule):
    """A slot's text is its conversation and then its recipe, so conversations decide the order."""

    questions: Questions

    @property
    def demand(self) -> Demand:
        return Demand(self.counts.pending, self.longest, 0)

    def pending(self) -> Iterator[Prompt]:
        for batch in self.sheet.pending():
            columns = (batch[name].to_pylist() for name in ("key", "question", "sample", "text", "slots"))
            for key, kind, sample, text, slots in zip(*columns, strict=True):
                if kind == _REFUSED:
                    yield Prompt(key, self.questions.plain, text, slots=slots, failed=True)
                else:
                    conversation, _, recipe = text.partition("\n")
                    yield Prompt(key, self.questions.get(recipe), conversation, sample, slots)


class Planner:
    """With `only_model`, a request that names another is refused."""

    def __init__(self, questions: Questions, only_model: str | None, *, describe_schemas: bool) -> None:
        self.too_long = self.longest = 0
        self._questions = questions
        self._only_model = only_model
        self._describe = describe_schemas

    def read(
        self, lines: Iterable[Line], sheet: Worksheet, scratch: Path, on_lines: Callable[[int], None]
    ) -> Spool:
        """Fills the worksheet, and returns an entry for each line."""

        def batches(seen: SeenIds) -> Iterator[pa.RecordBatch]:
            for entries, slots in _buffered(self._plan(line, seen) for line in lines):
                sheet.add(pa.record_batch(list(zip(*slots, strict=True)), schema=SLOT_SCHEMA))
                yield pa.record_batch(list(zip(*entries, strict=True)), schema=ENTRY_SCHEMA)
                on_lines(len(entries))

        with closing(SeenIds(scratch)) as seen:
            return spool(scratch, ENTRY_SCHEMA, batches(seen))

    def _plan(self, line: Line, seen: SeenIds) -> tuple[Entry, list[Slot]]:
        custom_id = "null"
        try:
            request = line.parse()
            custom_id = custom_id_of(request)
            seen.add(custom_id, line.number)
            body = Body.parse(body_of(request))
            slots = self._slots(body, custom_id)
            return (line.number, custom_id, len(slots), not body.form(), None), slots
        except Refusal as refusal:
            # It is stored like an answer, so that only the first run counts it against `max_error_rate`.
            key = self._questions.plain.failure_key(f"{refusal.code} {line.text}")
            details = json.dumps([refusal.code, str(refusal), refusal.param])
            slot = key, _REFUSED, 0, as_plain_text(str(refusal)), None, None
            return (line.number, custom_id, 1, False, details), [slot]

    def _slots(self, body: Body, custom_id: str) -> list[Slot]:
        if self._only_model and body.model not in (None, self._only_model):
            problem = (
                f"The file's model is {self._only_model}. Split the file, or pass --model to use one for all."
            )
            raise Refusal("mismatched_model", problem, "model")
        turns, recipe = body.turns(), self._questions.recipe(body)
        question = self._questions.get(recipe)
        if self._describe and not isinstance(question.format, FreeText):
            own = [turns.pop(0)[1]] if turns[0][0] == "system" and len(turns) > 1 else []
            turns.insert(0, ["system", "\n\n".join([*own, as_plain_text(question.format.describe())])])
        try:
            fitted = fit_text(question, json.dumps(turns, ensure_ascii=False))
        except jinja2.TemplateError as error:
            problem = f"The model's chat template refuses these messages: {error}"
            raise Refusal("invalid_value", problem, "messages") from None
        if isinstance(fitted, Unfit):
            self.too_long += 1
            problem = f"`messages`: {fitted.reason}. Shorten them, or lower `max_tokens`."
            raise Refusal("context_length_exceeded", problem, "messages")

        length = min(fitted.most_tokens + question.most_output, question.model.config.context_length)
        self.longest = max(self.longest, length)
        text = f"{fitted.text}\n{recipe}"
        samples = _samples(body, custom_id)
        return [(question.key(fitted.text, sample), _ASKED, sample, text, None, None) for sample in samples]


def _samples(body: Body, custom_id: str) -> list[int]:
    """The numbers that decide the choices' randomness.

    People repeat a request with no seed to get other answers. Its id, unlike its line, survives edits.
    """
    source = f"id {custom_id}" if body.seed is None else f"seed {body.seed}"
    digests = (hashlib.sha256(f"{index} {source}".encode()).digest() for index in range(body.n))
    return [int.from_bytes(digest[:4]) >> 1 for digest in digests]


def _buffered(planned: Iterable[tuple[Entry, list[Slot]]]) -> Iterator[tuple[list[Entry], list[Slot]]]:
    entries: list[Entry] = []
    slots: list[Slot] = []
    characters = 0
    for entry, own in planned:
        entries.append(entry)
        slots += own
        characters += len(entry[1]) + len(own) * len(own[0][3] or "")
        if len(slots) >= _BUFFER_SLOTS or characters > _BUFFER_CHARACTERS:
            yield entries, slots
            entries, slots, characters = [], [], 0
    if entries:
        yield entries, slots
