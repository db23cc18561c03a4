"""Sets a file's requests against the state: one slot for each choice that a request asks for."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import jinja2
import pyarrow as pa

from batchgen.grammar.text_formats import FreeText
from batchgen.integrations.openai_batch.body import Body
from batchgen.integrations.openai_batch.lines import Line, Refusal
from batchgen.integrations.openai_batch.questions import Questions
from batchgen.integrations.openai_batch.requests import SeenIds, body_of, custom_id_of
from batchgen.io.batches import Spool, spool
from batchgen.pipeline.planner import Planner
from batchgen.prompts.tokenizer import as_plain_text
from batchgen.questions.fitting import Fitted, Unfit, fit_text
from batchgen.questions.prompter import RowPrompt
from batchgen.questions.question import Question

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

_BATCH_ENTRIES = 256


class RequestPlanner:
    """A slot's text is its conversation and then its recipe, so conversations decide the order.

    With `only_model`, a request that names another is refused.
    """

    def __init__(self, questions: Questions, only_model: str | None, *, describe_schemas: bool) -> None:
        self._questions = questions
        self._only_model = only_model
        self._describe = describe_schemas

    def read(self, lines: Iterable[Line], planner: Planner, scratch: Path) -> Spool:
        """Gives the planner every slot, and returns an entry for each line."""

        def batches(entries: Iterator[Entry]) -> Iterator[pa.RecordBatch]:
            while some := list(islice(entries, _BATCH_ENTRIES)):
                yield pa.record_batch(list(zip(*some, strict=True)), schema=ENTRY_SCHEMA)
                planner.on_rows(len(some))

        with closing(SeenIds(scratch)) as seen:
            return spool(scratch, ENTRY_SCHEMA, batches(self._plan(line, seen, planner) for line in lines))

    def lookup(self, number: int, text: str) -> tuple[Question, str]:
        conversation, _, recipe = text.partition("\n")
        return self._questions.get(recipe) if recipe else self._questions.plain, conversation

    def _plan(self, line: Line, seen: SeenIds, planner: Planner) -> Entry:
        custom_id = "null"
        try:
            request = line.parse()
            custom_id = custom_id_of(request)
            seen.add(custom_id, line.number)
            body = Body.parse(body_of(request))
            recipe, fitted = self._prompt(body)
        except Refusal as refusal:
            unfit = Unfit("failed", as_plain_text(str(refusal)), f"{refusal.code} {line.text}")
            planner.add(self._questions.plain, RowPrompt(unfit))
            return line.number, custom_id, 1, False, json.dumps([refusal.code, str(refusal), refusal.param])
        for sample in _samples(body, custom_id):
            planner.add(self._questions.get(recipe), RowPrompt(fitted), sample=sample, ending=f"\n{recipe}")
        return line.number, custom_id, body.n, not body.form(), None

    def _prompt(self, body: Body) -> tuple[str, Fitted]:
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
        # No fingerprint says whether a turn is continued, so the space after the JSON gives it its own key.
        text = json.dumps(turns, ensure_ascii=False) + " " * body.continue_final_message
        try:
            fitted = fit_text(question, text)
        except jinja2.TemplateError as error:
            problem = f"The model's chat template refuses these messages: {error}"
            raise Refusal("invalid_value", problem, "messages") from None
        if isinstance(fitted, Unfit):
            problem = f"`messages`: {fitted.reason}. Shorten them, or lower `max_tokens`."
            raise Refusal("context_length_exceeded", problem, "messages")
        return recipe, fitted


def _samples(body: Body, custom_id: str) -> list[int]:
    """The numbers that decide the choices' randomness.

    People repeat a request with no seed to get other answers. Its id, unlike its line, survives edits.
    """
    source = f"id {custom_id}" if body.seed is None else f"seed {body.seed}"
    digests = (hashlib.sha256(f"{index} {source}".encode()).digest() for index in range(body.n))
    return [int.from_bytes(digest[:4]) >> 1 for digest in digests]
