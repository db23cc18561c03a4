"""A language compiled for one vocabulary."""

from collections.abc import Sequence

from batchgen.errors import JobError
from batchgen.grammar.answer import Answer, Cells, Closed, Language
from batchgen.grammar.decoding.guide import AnswerGuide
from batchgen.grammar.decoding.row_rule import NOTHING_FITS, RowRule, RowRules
from batchgen.grammar.decoding.states import StateGraph
from batchgen.grammar.decoding.thinking import Thinking
from batchgen.grammar.decoding.vocabulary import Vocabulary
from batchgen.grammar.detours import Stuck

_MAX_INVALID_CLOSINGS = 24


class BudgetTooSmall(JobError):
    """No answer fits `max_tokens`."""


def usual_budget(language: Language, vocabulary: Vocabulary) -> int:
    """For a job that gives no `max_tokens`."""
    fewest = min(len(vocabulary.encode(each.text.encode())) for each in language.shortest)
    return max(language.usual_tokens, 2 * max(1, fewest))


class Constraint:
    """Everything that all the rows of a job share."""

    def __init__(
        self,
        language: Language,
        vocabulary: Vocabulary,
        max_tokens: int | None,
        thinking: Thinking | None,
        row_rules: RowRules | None = None,
    ) -> None:
        self._row_rules = row_rules
        self.language = language
        self.vocabulary = vocabulary
        self.thinking = thinking
        self.thinking_tokens = thinking.most_tokens if thinking else 0
        ends = [token for token in thinking.end if token < vocabulary.width] if thinking else []
        self.thinking_mask = vocabulary.text_mask | vocabulary.mask_of(ends)
        self.thinking_mask.flags.writeable = False

        self._shortest = min(language.shortest, key=self._length)
        self.min_tokens = max(1, self._length(self._shortest))
        self.max_tokens = usual_budget(language, vocabulary) if max_tokens is None else max_tokens
        if self.max_tokens < self.min_tokens:
            shown = self._shortest.text if len(self._shortest.text) < 80 else self._shortest.text[:77] + "..."
            raise BudgetTooSmall(
                f"`max_tokens` is {self.max_tokens}, but even the shortest answer ({shown}) needs "
                f"{self.min_tokens} tokens. Raise `max_tokens` to at least {self.min_tokens}, or leave it out"
            )

        try:
            self.graph = StateGraph(language, vocabulary)
            opening, first = self.graph.start
            self.graph.mask(first, opening)
        except Stuck as error:
            raise JobError(f"the grammar cannot be used with this tokenizer: {error}") from error

    def start(self, max_tokens: int | None = None, text: str = "", cells: Cells | None = None) -> AnswerGuide:
        """`text` is the row's own part of the prompt, from which the model may be copying."""
        budget = self.max_tokens if max_tokens is None else min(max_tokens, self.max_tokens)
        if budget < self.min_tokens:
            raise ValueError(f"a budget of {budget} is below the {self.min_tokens} tokens that are needed")
        return AnswerGuide(self, budget, text, self._row_rules(cells) if self._row_rules and cells else None)

    def close(self, tokens: Sequence[int], budget: int, rule: RowRule | None = None) -> Answer:
        """Finish an answer without the model, giving up its last tokens until the whole fits `budget`."""
        reason = f"the answer was closed at the budget of {budget} tokens"
        kept, invalid = min(len(tokens), budget), 0
        while kept > 0 and invalid < _MAX_INVALID_CLOSINGS:
            # Only the last character can be incomplete.
            closed = self.language.close(self.vocabulary.decode(tokens[:kept]).decode(errors="ignore"))
            closed = rule.mend(closed) if closed and rule else closed
            if closed and (excess := self._length(closed) - budget) > 0:
                kept -= (excess + 1) // 2
            elif closed and self.language.problem(closed.text) is None:
                return Answer("truncated", closed.text, reason, closed.filled)
            else:
                invalid += 1
                kept -= max(invalid, kept // 16)
        if (shortest := rule.mend(self._shortest) if rule else self._shortest) is None:
            return Answer("error", None, NOTHING_FITS)
        if problem := self.language.problem(shortest.text):
            return Answer("error", None, f"{reason}, but {problem}. Raise `max_tokens`", retryable=True)
        return Answer("truncated", shortest.text, reason, shortest.filled)

    def _length(self, closed: Closed) -> int:
        return len(self.vocabulary.encode(closed.text.encode()))
