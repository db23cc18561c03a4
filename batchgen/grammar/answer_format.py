"""What a job asks for, before any model is known."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.grammar.adjustments import Adjustment
from batchgen.grammar.answer import MAX_VERBATIM, Cells, Closed, OpenLabels, PrefixSummary, Span, Veto
from batchgen.grammar.decoding.constraint import Constraint
from batchgen.grammar.decoding.matchers import byte_matcher, failure
from batchgen.grammar.decoding.row_rule import RowRules
from batchgen.grammar.decoding.thinking import Thinking
from batchgen.grammar.decoding.vocabulary import Vocabulary
from batchgen.grammar.detours import Leeway

# Raising this makes every stored answer stale. That is for a change after which they are invalid.
GRAMMAR_VERSION = 1


class AnswerFormat(ABC):
    """The valid answers, how to tell a model about them, and the columns that they become."""

    fields: tuple[pa.Field, ...]
    is_record = False  # whether the fields are the members of an object
    json_schema: object | None = None
    labels: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # about keywords that have no effect
    quoted: tuple[str, ...] = ()  # the columns that `x-quote` names
    listed: str | None = None  # the column that has each row's choices
    fingerprint: str
    form: Mapping[str, Any]  # the arguments of `load_format` that give this format, with no file or module

    lark: str
    shortest: tuple[Closed, ...]
    usual_tokens: int
    has_vetoes = False
    has_objections = False

    def compile(
        self, vocabulary: Vocabulary, *, max_tokens: int | None, thinking: Thinking | None = None
    ) -> Constraint:
        return Constraint(self, vocabulary, max_tokens, thinking, self.row_rules(vocabulary))

    @property
    def drawn(self) -> tuple[str, ...]:
        """The columns whose cells decide which answers a row can have."""
        return self.quoted if self.listed is None else (self.listed,)

    def row_rules(self, vocabulary: Vocabulary) -> RowRules | None:
        return None

    def row_problem(self, text: str, cells: Cells, *, whole_words: bool = True) -> str | None:
        """Why a valid answer is not drawn from these cells."""
        return None

    def mend(self, closed: Closed, cells: Cells) -> Closed | None:
        """With its quotes made exact, if the cells have any that fit."""
        return closed

    def spans(self, text: str, cells: Cells) -> list[Span]:
        """Where an answer's quotes are in their cells."""
        return []

    @abstractmethod
    def describe(self) -> str:
        """The body of the default system message."""

    @abstractmethod
    def render_example(self, value: object) -> str:
        """A few-shot output as the grammar would write it. Raises JobError when it is not an answer."""

    @abstractmethod
    def to_columns(self, texts: Sequence[str | None]) -> list[pa.Array]:
        """Answers' texts as one array for each of `fields`."""

    @abstractmethod
    def close(self, prefix: str) -> Closed | None: ...

    @abstractmethod
    def problem(self, text: str) -> str | None: ...

    def objection(self, text: str) -> str | None:
        """Why a Python type refuses a valid answer. It runs the user's code, and may raise anything."""
        return None

    def parse(self, text: str) -> object:
        """An answer as a Python value."""
        return text

    def summarise(self, prefix: bytes) -> PrefixSummary | None:
        return PrefixSummary(prefix) if len(prefix) <= MAX_VERBATIM else None

    def tidy(self, text: str) -> tuple[str, tuple[Adjustment, ...]]:
        return text, ()

    def open_labels(self, prefix: bytes) -> OpenLabels | None:
        """The listed values that an answer with this start is now choosing among, if it is."""
        return None

    def veto(self, prefix: bytes) -> Veto | None:
        return None

    def leeway(self, prefix: bytes) -> Leeway | None:
        return None

    def _set_grammar(self, key: str, lark: str, source: str, keyed: str | None = None) -> None:
        """Adopt a grammar that the job's `key` gave, once llguidance has accepted it.

        The fingerprint takes `keyed` in its place: a narrower grammar, whose stored answers are still valid.
        """
        if (matcher := byte_matcher(lark)).is_error():
            raise JobError(
                f"{key}: the grammar cannot be compiled: {failure(matcher)}. Correct or simplify it"
            )
        self.lark = lark
        identity = (GRAMMAR_VERSION, key, source, keyed or lark)
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()
