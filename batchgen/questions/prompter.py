"""Turns a row into the prompt for one question, or says why it cannot be asked."""

import json
from dataclasses import dataclass
from functools import cached_property

from batchgen.prompts.messages import read_turns
from batchgen.prompts.template import RowTemplate
from batchgen.questions.checks import Row
from batchgen.questions.fitting import Fitted, Unfit, fit_text, shorten
from batchgen.questions.question import Question

SEPARATOR = "\n\n"
_SKIPPED = Unfit("skipped", "every column that the prompt uses is NULL")


@dataclass(frozen=True)
class Wording:
    """How a row becomes a prompt's text: the part that all questions share, then this question's own."""

    shared: RowTemplate | None = None
    messages: str | None = None  # a column
    own: RowTemplate | None = None
    description: str = ""

    @cached_property
    def columns(self) -> tuple[str, ...]:
        used = [column for template in (self.shared, self.own) if template for column in template.columns]
        return tuple(dict.fromkeys([self.messages, *used] if self.messages else used))

    def render(self, row: Row) -> str:
        """Raises whatever the template's expressions raise, and ValueError for malformed messages."""
        own = SEPARATOR.join(filter(None, [self.own.render(row), self.description])) if self.own else ""
        if self.messages is None:
            shared = self.shared.render(row) if self.shared else ""
            return f"{shared}{SEPARATOR}{own}" if shared and own else shared or own
        turns = read_turns(row[self.messages])
        if own and turns[-1][0] == "user":
            turns[-1][1] += SEPARATOR + own
        elif own:
            turns.append(["user", own])
        return json.dumps(turns, ensure_ascii=False)


@dataclass(frozen=True)
class Prompter:
    name: str | None  # None in a job without `questions`
    wording: Wording
    question: Question
    truncate: bool = False  # whether a row that is too long is shortened

    def prompt(self, row: Row) -> Fitted | Unfit:
        """The one place where a row is skipped, rendered and fitted into the model's context."""
        wording = self.wording
        if wording.columns and all(row[column] is None for column in wording.columns):
            return _SKIPPED
        try:
            fitted = self._fit(row)
            if isinstance(fitted, Fitted):
                return fitted
            if self.truncate:
                cells = {column: row[column] for column in wording.columns}
                return (
                    shorten(cells, wording.messages, self._fit, self.question.compiled.prompt_limit) or fitted
                )
            advice = "Set `on_overflow: truncate` to shorten it"
            return Unfit("too long", f"{fitted.reason}. {advice}", fitted.evidence)
        except Exception as error:  # a template runs the user's expressions on the row's values
            reason = f"the prompt could not be made: {error or type(error).__name__}"[:500]
            return Unfit("failed", reason, f"{reason} {[row[column] for column in wording.columns]!r}")

    def for_check(self, row: Row) -> Row | None:
        """The cells that the job's `check` gets, if it has one."""
        check = self.question.check
        return {column: row[column] for column in self.wording.columns} if check and check.function else None

    def _fit(self, row: Row) -> Fitted | Unfit:
        return fit_text(self.question, self.wording.render(row))
