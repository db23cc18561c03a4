"""What an answer must pass besides its form: its Python type's validators, and the job's `check`."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchgen.errors import BatchgenError, JobError
from batchgen.grammar import AnswerFormat
from batchgen.grammar.user_code import REFERENCE, imported
from batchgen.prompts.tokenizer import as_plain_text

Row = Mapping[str, Any]

_MOST_CHARACTERS = 500


class Rejection(NamedTuple):
    answer: str
    reason: str

    @property
    def error(self) -> str:
        return f"the answer was rejected: {self.reason}"

    @property
    def reply(self) -> str:
        """What the model is told."""
        return f"That answer was rejected: {self.reason}\nGive a corrected answer."


@dataclass(frozen=True)
class Check:
    """It is no part of an answer's key, so stored answers are put to it again by every run."""

    format: AnswerFormat
    function: Callable[[Any, Row], object] | None = None

    def __call__(self, text: str, rows: Sequence[Row]) -> Rejection | None:
        """`rows` are those that have this prompt, and the answer must suit them all."""
        try:
            reason = self.format.objection(text) or next(
                filter(None, (self._ask(text, r) for r in rows)), None
            )
        except BatchgenError:
            raise
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            raise BatchgenError(
                f"The check raised {type(error).__name__} on the answer {text[:200]!r}. Finished answers are "
                f"saved.\n{''.join(traceback.format_exception(type(error), error, frames)).rstrip()}"
            ) from error
        return Rejection(text, as_plain_text(reason)[:_MOST_CHARACTERS]) if reason else None

    def _ask(self, text: str, row: Row) -> str | None:
        if self.function is None:
            return None
        answer = self.format.parse(text)
        try:
            verdict = self.function(answer, dict(row))
        except ValueError as error:
            return str(error) or "`check` raised ValueError"
        if verdict is None or isinstance(verdict, bool | np.bool_):
            return "`check` returned False" if verdict is not None and not verdict else None
        if isinstance(verdict, str):
            return verdict or "`check` gave no reason"
        raise JobError(
            f"`check` returned {verdict!r:.80}. It should return None or True to accept an answer, and "
            "False or a reason as text to reject it."
        )


def load_check(given: object, answer_format: AnswerFormat, base: Path) -> Check | None:
    """`given` is the job's `check`. None when there is nothing to check."""
    if given is None:
        return Check(answer_format) if answer_format.has_objections else None
    function = given
    if isinstance(given, str) and REFERENCE.fullmatch(given):
        with imported(given, base, "check") as function:
            pass
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise JobError(
            f"{given!r:.80} is not a plain function. Name one as module:name, such as rules:plausible."
        )
    try:
        inspect.signature(function).bind("answer", "row")
    except TypeError as error:
        raise JobError(f"should take two arguments, the answer and the row: {error}.") from error
    return Check(answer_format, function)
