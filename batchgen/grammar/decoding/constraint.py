"""A language compiled for one vocabulary, and each answer's way through it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from batchgen.errors import JobError
from batchgen.grammar.answer import Answer, Closed, Language
from batchgen.grammar.decoding.states import StateGraph, Stuck
from batchgen.grammar.decoding.thinking import Thinking, Thought
from batchgen.grammar.decoding.vocabulary import Mask, Vocabulary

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
        self, language: Language, vocabulary: Vocabulary, max_tokens: int | None, thinking: Thinking | None
    ) -> None:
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

    def start(self, max_tokens: int | None = None) -> "AnswerGuide":
        budget = self.max_tokens if max_tokens is None else min(max_tokens, self.max_tokens)
        if budget < self.min_tokens:
            raise ValueError(f"a budget of {budget} is below the {self.min_tokens} tokens that are needed")
        return AnswerGuide(self, budget)

    def answer_offset(self, output: bytes) -> int | None:
        """Where the answer starts in all that was written for a row, or None while the thinking lasts."""
        offset = 0
        for tokens in (self.thinking.end, self.thinking.after) if self.thinking else ():
            marker = self.vocabulary.decode(tokens)
            if (found := output.find(marker, offset)) < 0:
                return None
            offset = found + len(marker)
        return offset

    def close(self, tokens: Sequence[int], budget: int) -> Answer:
        """Finish an answer without the model, giving up its last tokens until the whole fits `budget`."""
        reason = f"the answer was closed at the budget of {budget} tokens"
        kept, invalid = min(len(tokens), budget), 0
        while kept > 0 and invalid < _MAX_INVALID_CLOSINGS:
            # Only the last character can be incomplete.
            closed = self.language.close(self.vocabulary.decode(tokens[:kept]).decode(errors="ignore"))
            if closed and (excess := self._length(closed) - budget) > 0:
                kept -= (excess + 1) // 2
            elif closed and self.language.problem(closed.text) is None:
                return Answer("truncated", closed.text, reason, closed.filled)
            else:
                invalid += 1
                kept -= max(invalid, kept // 16)
        if problem := self.language.problem(self._shortest.text):
            return Answer("error", None, f"{reason}, but {problem}. Raise `max_tokens`", retryable=True)
        return Answer("truncated", self._shortest.text, reason, self._shortest.filled)

    def _length(self, closed: Closed) -> int:
        return len(self.vocabulary.encode(closed.text.encode()))


class AnswerGuide:
    """One answer's position in its grammar.

    Forced tokens are worked out as soon as the model has chosen, so `done` is already true when
    only they remain.
    """

    def __init__(self, constraint: Constraint, budget: int) -> None:
        self.done = False
        self._constraint = constraint
        self._vocabulary = constraint.vocabulary
        self._budget = budget
        opening, self._state = constraint.graph.start
        self._tokens = list(opening)
        self._pending: list[int] = []
        self._complete = False
        self._error: str | None = None
        self._thought = Thought(constraint.thinking, self._vocabulary) if constraint.thinking else None
        if self._thought:
            self._pending += self._thought.begin()
        if not self._thought or self._thought.finished:
            self._announce(opening)

    def forced(self) -> Sequence[int]:
        pending, self._pending = self._pending, []
        return pending

    def allowed(self) -> Mask:
        if self._thought and not self._thought.finished:
            return self._constraint.thinking_mask
        if (mask := self._state.mask) is not None:
            return mask
        try:
            return self._constraint.graph.mask(self._state, self._tokens)
        except Stuck as error:
            self._fail(error)
            return np.zeros_like(self._vocabulary.text_mask)

    def accept(self, token: int) -> None:
        if self._thought and not self._thought.finished:
            self._pending += self._thought.accept(token)
            if self._thought.finished:
                self._announce(self._tokens)
        elif token in self._vocabulary.end_tokens:
            self._complete = self.done = True
        else:
            state, graph = self._state, self._constraint.graph
            try:
                forced, self._state = state.edges.get(token) or graph.follow(state, token, self._tokens)
            except Stuck as error:
                self._fail(error)
                return
            self._tokens.append(token)
            self._tokens += forced
            self._announce(forced)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._tokens, twin._pending = list(self._tokens), list(self._pending)
        twin._state, twin._thought = self._state.for_another_answer(), copy.copy(self._thought)
        return twin

    def answer(self) -> Answer:
        answer = self._answer()
        return replace(answer, thinking=self._thought.text) if self._thought else answer

    def _announce(self, forced: Sequence[int]) -> None:
        """Queue the answer's last tokens for the engine, and see whether it ends with them."""
        excess = len(self._tokens) - self._budget
        self._pending += forced[:-excess] if excess > 0 else forced
        self._complete = self._state.is_final
        self.done = self._complete or excess >= 0

    def _fail(self, error: Stuck) -> None:
        self._error = f"the grammar could not go on: {error}"
        self.done = True

    def _answer(self) -> Answer:
        if self._error:
            return Answer("error", None, self._error, retryable=True)
        if not self._complete:
            return self._constraint.close(self._tokens, self._budget)
        data = self._vocabulary.decode(self._tokens)
        if len(self._tokens) > self._budget and len(self._vocabulary.encode(data)) > self._budget:
            return self._constraint.close(self._tokens, self._budget)
        text = self._constraint.language.tidy(data.decode(errors="replace"))
        if problem := self._constraint.language.problem(text):
            return Answer("error", None, problem, retryable=True)
        return Answer("ok", text)
