"""One answer, from the model's first token to the row's text."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from batchgen.grammar.adjustments import Adjustment, explain
from batchgen.grammar.answer import ADJUSTED, Answer
from batchgen.grammar.decoding.forks import Fork
from batchgen.grammar.decoding.row_rule import NOTHING_FITS, Move, RowRule
from batchgen.grammar.decoding.thinking import Thought
from batchgen.grammar.decoding.vocabulary import Mask, has_token
from batchgen.grammar.decoding.walk import Walk
from batchgen.grammar.detours import Detour, Rejoin, Stuck, common_length

if TYPE_CHECKING:
    from batchgen.grammar.decoding.constraint import Constraint


class AnswerGuide:
    """Takes the model's tokens, which are the answer's own except on a detour.

    Forced tokens are worked out as soon as the model has chosen, so `done` is already true when only they
    remain. A position is an index among all the tokens after the prompt.
    """

    def __init__(self, constraint: "Constraint", budget: int, row: str, rule: RowRule | None) -> None:
        self.done = self.wants_odds = self.wants_mass = False
        self._constraint = constraint
        self._language, self._vocabulary = constraint.language, constraint.vocabulary
        self._budget = budget
        self._row = row
        self._rule = rule
        self._moves: Mapping[int, Move] = {}  # the tokens that the rule has just allowed
        self._odds: Mapping[int, float] = {}  # of the choice that is being made
        self._fork: Fork | None = None  # the last choice, if its move has a way out
        self._way_out: Rejoin | None = None  # to take in place of the next token
        self._is_stranded = False  # the rule allowed none
        self._thought = Thought(constraint.thinking, self._vocabulary) if constraint.thinking else None
        self._walk = Walk(constraint.graph, self._vocabulary)
        self._detour: Detour | None = None
        self._adjustments: tuple[Adjustment, ...] = ()
        self._pending: list[int] = []
        self._position = 0
        self._start: int | None = None  # the position of the answer's first token, once the thinking is over
        self._choices: dict[int, tuple[int, bytes]] = {}  # by position: the text's length, a detour's label
        self._complete = False
        self._error: str | None = None
        self._after_thinking(self._thought.begin() if self._thought else [])

    def forced(self) -> Sequence[int]:
        pending, self._pending = self._pending, []
        return pending

    def allowed(self) -> Mask:
        if self._thought and self._start is None:
            return self._constraint.thinking_mask
        if self._detour:
            return self._vocabulary.offered(self._detour.offer)
        try:
            return self._within(self._rule) if self._rule else self._offered()
        except Stuck as error:
            self._fail(error)
            return np.zeros_like(self._vocabulary.text_mask)

    def hear_odds(self, odds: Mapping[int, float]) -> None:
        self._odds = odds

    def weigh(self, probability: float, mass: float) -> float:
        assert self._fork
        self._way_out, factor = self._fork.weigh(probability, mass)
        return factor

    def accept(self, token: int) -> int | None:
        position = self._position
        self._position += 1
        if self._thought and self._start is None:
            self._after_thinking(self._thought.accept(token))
            return None
        walk, detour = self._walk, self._detour
        self._choices[position] = len(walk.text), detour.label if detour else b""
        if not (detour or self._moves) and walk.take_plain(token):  # most of a string's tokens
            self._announce((), walk.state.is_final)
            return None
        try:
            return self._take(token)
        except Stuck as error:
            self._fail(error)
            return None

    def fork(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._walk, twin._thought = self._walk.fork(), copy.copy(self._thought)
        twin._pending, twin._choices = list(self._pending), dict(self._choices)
        return twin

    def text(self, position: int | None = None) -> bytes | None:
        """The answer so far, or as it was for the model's choice at `position`. None while it thinks."""
        if position is None and self._start is not None:
            return self._walk.text + (self._detour.label if self._detour else b"")
        if position not in self._choices:
            return None
        length, label = self._choices[position]
        return self._walk.text[:length] + label

    def offset(self, position: int) -> int | None:
        """The byte of `text` that the choice at `position` was about. None while the model thinks."""
        return self._choices[position][0] if position in self._choices else None

    def answer(self) -> Answer:
        answer = self._answer()
        return replace(answer, thinking=self._thought.text) if self._thought else answer

    def _offered(self) -> Mask:
        walk = self._walk
        mask, leeway = walk.mask(), walk.state.leeway
        pieces = leeway.pieces(walk.text, self._row, walk.fits) if leeway else ()
        return self._vocabulary.with_first_tokens(mask, pieces) if pieces else mask

    def _within(self, rule: RowRule) -> Mask:
        self._moves, is_complete, barred = rule.moves(self._walk)
        mask = self._vocabulary.mask_of(self._moves) if is_complete else self._offered()
        if barred:
            mask = mask & ~self._vocabulary.mask_of(barred)
        self.done = self._is_stranded = not mask.any()
        self.wants_odds = not is_complete and any(move.way_out for move in self._moves.values())
        self.wants_mass = self._fork is not None and not self.done
        return mask

    def _after_thinking(self, forced: Sequence[int]) -> None:
        self._pending += forced
        self._position += len(forced)
        if not self._thought or self._thought.finished:
            self._start = self._position
            self._announce(self._walk.tokens, self._walk.state.is_final)

    def _take(self, token: int) -> int | None:
        walk, is_end = self._walk, token in self._vocabulary.end_tokens
        state, leeway = walk.state, walk.state.leeway
        piece = b"" if is_end else self._vocabulary.piece(token)
        move = None
        if self._moves:
            move, self._moves = self._moves.get(token), {}
            self._note_fork(move, piece)
        step: Detour | Rejoin | None = None
        if self._detour:
            step = self._detour.take(piece, walk.fits)
        elif self._way_out:
            step, self._way_out = replace(self._way_out, dropped=len(piece)), None
        elif move and self._rule:
            step = self._rule.rejoin(walk, piece, move)
        elif leeway and (not has_token(state.strict, token) or leeway.doubts(piece, walk.text, self._row)):
            step = leeway.leave(piece, walk.text, self._row, walk.fits)
        if step is None:
            self._announce(() if is_end else walk.take(token), is_end or walk.state.is_final)
            return None
        if isinstance(step, Rejoin):
            return self._rejoin(step, piece)
        self._detour = step
        first = self._in_place_of(piece, step.respelled or piece, b"", is_final=False)
        if self._left <= 0:
            self._rejoin(step.cut(walk.fits), piece)
        return first

    def _note_fork(self, move: Move | None, piece: bytes) -> None:
        odds, self._odds, self._fork = self._odds, {}, None
        self.wants_odds = self.wants_mass = False
        if move and move.way_out:
            pieces = [(self._vocabulary.piece(token), odd) for token, odd in odds.items()]
            self._fork = Fork.at(self._walk.text, piece, move.way_out, pieces)

    def _rejoin(self, end: Rejoin, piece: bytes) -> int | None:
        if not end.text.startswith(self._walk.text):
            same = common_length(end.text, self._walk.text)
            self._choices = {at: (min(length, same), label) for at, (length, label) in self._choices.items()}
        forced = self._walk.reach(end.text)
        self._detour, self._adjustments = None, self._adjustments + end.adjustments
        if end.is_whole:
            self._announce((), is_final=True)
            return None
        last = piece[: max(0, len(piece) - end.dropped)] + end.added
        return self._in_place_of(piece, last, forced, is_final=self._walk.state.is_final)

    def _in_place_of(self, piece: bytes, last: bytes, forced: bytes, *, is_final: bool) -> int | None:
        """Has the model read `last` for its own piece. Returns the first token of that, if they differ."""
        if piece and last == piece:
            self._announce(self._vocabulary.encode(forced) if forced else (), is_final)
            return None
        first, *others = self._vocabulary.encode(last + forced or b" ")
        self._announce(others, is_final)
        return first

    @property
    def _left(self) -> int:
        return self._budget - (self._position - (self._start or 0))

    def _announce(self, forced: Sequence[int], is_final: bool) -> None:
        """Queue the answer's last tokens for the engine, and see whether it ends with them."""
        left = self._left
        if forced:
            self._pending += forced[: max(0, left)]
            self._position += len(forced)
            left -= len(forced)
        self._complete = is_final or (left <= 0 and self._walk.state.matcher.is_stopped())
        self.done = is_final or left <= 0

    def _fail(self, error: Stuck) -> None:
        self._error = f"the grammar could not go on: {error}"
        self.done = True

    def _answer(self) -> Answer:
        if self._error:
            return Answer("error", None, self._error, retryable=True)
        data, adjustments = self._walk.text, self._adjustments
        if self._is_stranded:
            return self._marked(replace(self._closed(), error=NOTHING_FITS), adjustments)
        if not self._complete or (self._left < 0 and len(self._vocabulary.encode(data)) > self._budget):
            return self._marked(self._closed(), adjustments)
        text, repeats = self._language.tidy(data.decode(errors="replace"))
        if problem := self._language.problem(text):
            return Answer("error", None, problem, retryable=True)
        return self._marked(Answer("ok", text), adjustments + repeats)

    def _closed(self) -> Answer:
        return self._constraint.close(self._walk.tokens, self._budget, self._rule)

    def _marked(self, answer: Answer, adjustments: Sequence[Adjustment]) -> Answer:
        if not adjustments or answer.text is None:
            return answer
        names = [field.name for field in self._language.fields]
        whole = None if self._language.is_record else names[0]
        changed = {*answer.filled, *(each.path[0] if whole is None else whole for each in adjustments)}
        reason = f"{ADJUSTED}: {explain(adjustments, whole)}"
        filled = tuple(name for name in names if name in changed)
        return Answer(
            "truncated", answer.text, f"{answer.error}, and {reason}" if answer.error else reason, filled
        )
