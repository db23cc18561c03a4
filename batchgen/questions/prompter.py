"""Turns a row into the prompt for one question, or says why it cannot be asked."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from batchgen.errors import BadPicture, BatchgenError
from batchgen.io.sources.source import UNREADABLE
from batchgen.prompts.messages import read_turns
from batchgen.prompts.template import RowTemplate
from batchgen.questions.checks import Row
from batchgen.questions.drawn import Drawn
from batchgen.questions.fitting import Fitted, Unfit, fit_text, shorten
from batchgen.questions.question import Question

SEPARATOR = "\n\n"
_SKIPPED = Unfit("skipped", "every column that the prompt uses is NULL")
_SKIPPED_EMPTY = Unfit("skipped", "every column that the prompt uses is NULL, empty or only white space")


@dataclass(frozen=True)
class Wording:
    """How a row becomes a prompt's text: the part that all questions share, then this question's own."""

    shared: RowTemplate | None = None
    messages: str | None = None  # a column
    own: RowTemplate | None = None
    description: str = ""
    drawn: Drawn | None = None

    @property
    def templates(self) -> list[RowTemplate]:
        return [template for template in (self.shared, self.own) if template]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """All that decide the answer."""
        return tuple(dict.fromkeys([*self.printed, *(self.drawn.columns.values() if self.drawn else ())]))

    @cached_property
    def printed(self) -> tuple[str, ...]:
        """Those that the job's own words use."""
        used = [column for template in self.templates for column in template.columns]
        return tuple(dict.fromkeys([self.messages, *used] if self.messages else used))

    @property
    def shows_pictures(self) -> bool:
        return any(template.shows_pictures for template in self.templates)

    @property
    def pictured(self) -> set[str]:
        """The columns that hold or name its pictures."""
        return {column for template in self.templates for column in template.pictured}

    def skipped(self, row: Row, *, empty_too: bool) -> Unfit | None:
        if self.printed and all(row[column] is None for column in self.printed):
            return _SKIPPED
        return _SKIPPED_EMPTY if empty_too and self.is_empty(row) else None

    def is_empty(self, row: Row) -> bool:
        """Whether its cells say nothing, though not all are NULL."""
        found = False
        for column in self.printed:
            if (cell := row[column]) is not None:
                if not _says_nothing(cell):
                    return False
                found = True
        return found

    def render(self, row: Row) -> str:
        """Raises whatever the template's expressions raise, and ValueError for malformed messages."""
        own = SEPARATOR.join(filter(None, [self.own.render(row), self.description])) if self.own else ""
        if self.drawn and self.drawn.listed not in (None, *self.printed):
            own = SEPARATOR.join(filter(None, [own, self.drawn.describe(row)]))
        if self.messages is None:
            shared = self.shared.render(row) if self.shared else ""
            return f"{shared}{SEPARATOR}{own}" if shared and own else shared or own
        turns = read_turns(row[self.messages])
        if own and turns[-1][0] == "user":
            turns[-1][1] += SEPARATOR + own
        elif own:
            turns.append(["user", own])
        return json.dumps(turns, ensure_ascii=False)


Turns = Sequence[tuple[str, str]]  # each a row's text and its answer


class Label(NamedTuple):
    text: str
    whole: bool  # or else `text` is a JSON object with some of the fields


class Labels(Protocol):
    """The labelled rows of one question."""

    @property
    def columns(self) -> Sequence[str]:
        """Those of the input by which a row is matched."""

    def label(self, row: Row) -> Label | None: ...

    def examples(self, rows: Sequence[Row]) -> Sequence[Turns]:
        """For each row its nearest labelled ones, the nearest last."""


class RowPrompt(NamedTuple):
    outcome: Fitted | Unfit | None  # None when the label is the whole answer
    label: str | None = None


@dataclass(frozen=True)
class Prompter:
    """The one place where a row is skipped, rendered and fitted into the model's context."""

    name: str | None  # None in a job without `questions`
    wording: Wording
    question: Question
    truncate: bool = False  # whether a row that is too long is shortened
    skip_empty: bool = False
    labels: Labels | None = None
    unreadable: bool = False  # whether the source says which rows it could not read

    @property
    def columns(self) -> tuple[str, ...]:
        """All that it needs of a row."""
        own = [*self.wording.columns, *[UNREADABLE.name] * self.unreadable]
        return tuple(dict.fromkeys([*own, *(self.labels.columns if self.labels else ())]))

    def prompts(self, rows: Sequence[Row]) -> Iterator[RowPrompt]:
        if self.labels is None:
            return (RowPrompt(self.prompt(row)) for row in rows)
        labels = list(map(self.labels.label, rows))
        asked = [row for row, label in zip(rows, labels, strict=True) if not (label and label.whole)]
        outcomes = map(self.prompt, asked, self.labels.examples(asked))
        return (
            RowPrompt(None if label and label.whole else next(outcomes), label and label.text)
            for label in labels
        )

    def prompt(self, row: Row, examples: Turns = ()) -> Fitted | Unfit:
        """Where the context is short, the farthest examples give way first, and then the row's cells."""
        wording = self.wording
        if self.unreadable and (problem := row.get(UNREADABLE.name)):
            return Unfit("failed", problem, problem)
        if skipped := wording.skipped(row, empty_too=self.skip_empty):
            return skipped
        try:
            if wording.drawn and (lacking := wording.drawn.lacking(row)):
                return Unfit("skipped", lacking)
            while isinstance(fitted := self._fit(row, examples), Unfit) and examples:
                examples = examples[1:]
            if isinstance(fitted, Fitted):
                return fitted
            if self.truncate:
                return self._shortened(row) or fitted
            advice = "Set `on_overflow: truncate` to shorten it, or `split` to ask it in pieces"
            if wording.shows_pictures:
                advice += ". A picture takes fewer tokens with a `size`, as in image(photo, size=512)"
            return Unfit("too long", f"{fitted.reason}. {advice}", fitted.evidence)
        except BadPicture as problem:
            return Unfit("failed", str(problem), str(problem))
        except BatchgenError:  # such as a full disk, which is no fault of the row's
            raise
        except Exception as error:  # a template runs the user's expressions on the row's values
            reason = unrenderable(error)
            return Unfit("failed", reason, f"{reason} {[row[column] for column in wording.columns]!r}")

    def fits(self, row: Row) -> bool:
        """Whether the row makes a prompt that needs no shortening."""
        try:
            return isinstance(self._fit(row), Fitted)
        except Exception:  # `prompt` gives the reason
            return False

    def is_empty(self, row: Row) -> bool:
        return self.wording.is_empty(row)

    def for_check(self, row: Row) -> Row | None:
        """The cells that the job's `check` gets, if it has one."""
        check = self.question.check
        return {column: row[column] for column in self.wording.columns} if check and check.function else None

    def _shortened(self, row: Row) -> Fitted | None:
        wording, drawn = self.wording, self.wording.drawn
        whole = {drawn and drawn.listed, *wording.pictured}
        cells = {column: row[column] for column in wording.printed if column not in whole}

        def fit(cut: Row) -> Fitted | Unfit:
            return self._fit(drawn.shortened(row, cut) if drawn else {**row, **cut})

        return shorten(cells, wording.messages, fit, self.question.compiled.prompt_limit)

    def _fit(self, row: Row, examples: Turns = ()) -> Fitted | Unfit:
        text = self.wording.render(row)
        if self.question.preamble.row_examples:
            turns = [turn for asked, answer in examples for turn in (["user", asked], ["assistant", answer])]
            text = json.dumps([*turns, ["user", text]], ensure_ascii=False)
        fitted, drawn = fit_text(self.question, text), self.wording.drawn
        if drawn and isinstance(fitted, Fitted):
            return replace(fitted, cells=json.dumps(drawn.cells(row), ensure_ascii=False))
        return fitted


def unrenderable(error: Exception) -> str:
    return f"the prompt could not be made: {error or type(error).__name__}"[:500]


def _says_nothing(cell: object) -> bool:
    if isinstance(cell, str | bytes):
        return not cell or cell.isspace()
    return isinstance(cell, list | dict) and not cell
