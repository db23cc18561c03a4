"""The text that one answer has so far, and its state in the grammar."""

from collections import deque
from collections.abc import Sequence
from typing import Self

from batchgen.grammar.decoding.states import GrammarState, StateGraph
from batchgen.grammar.decoding.vocabulary import Mask, Vocabulary


class Walk:
    """Each method may raise Stuck."""

    state: GrammarState
    tokens: list[int]
    text: bytes

    def __init__(self, graph: StateGraph, vocabulary: Vocabulary) -> None:
        self._graph = graph
        self._vocabulary = vocabulary
        self._restart()

    def mask(self) -> Mask:
        mask = self.state.mask
        return self._graph.mask(self.state, self.tokens) if mask is None else mask

    def take(self, token: int) -> Sequence[int]:
        """Go on by a token that the grammar has, and by those that it then forces, which are returned."""
        state = self.state
        forced, text, self.state = state.edges.get(token) or self._graph.follow(state, token, self.tokens)
        self.tokens += (token, *forced)
        self.text += self._vocabulary.piece(token) + text
        return forced

    def take_plain(self, token: int) -> bool:
        """Go on if the token is plain text, of a length that others have been seen to have here."""
        length = self._vocabulary.plain_length(token)
        if step := length and self.state.edges.get(-length):
            self.state = step[2]
            self.tokens.append(token)
            self.text += self._vocabulary.piece(token)
        return bool(step)

    def fits(self, text: bytes, *, whole: bool = False) -> bool:
        walk = self if text.startswith(self.text) else Walk(self._graph, self._vocabulary)
        more = self._vocabulary.encode(text[len(walk.text) :])
        is_spelled = walk.text + self._vocabulary.decode(more) == text
        return is_spelled and self._graph.allows(walk.state, more, walk.tokens, whole=whole)

    def reach(self, text: bytes) -> bytes:
        """Make a text that fits the answer so far. Returns what the grammar forces after it."""
        if not text.startswith(self.text):
            self._restart()
        left: deque[int] = deque()
        while len(self.text) < len(text):
            left = left or deque(self._vocabulary.encode(text[len(self.text) :]))
            if self.take(left.popleft()):
                left.clear()
        return self.text[len(text) :]

    def fork(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.tokens, twin.state = list(self.tokens), self.state.for_another_answer()
        return twin

    def _restart(self) -> None:
        opening, self.state = self._graph.start
        self.tokens = list(opening)
        self.text = self._graph.opening_text
