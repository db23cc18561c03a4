"""Free text that ends at the first of a request's `stop` strings, which the answer leaves out."""

from collections.abc import Sequence

from batchgen.grammar import Answer, AnswerGuide, Constraint, Thinking, Vocabulary
from batchgen.grammar.text_formats import FreeText


class TextUntil(FreeText):
    def __init__(self, stops: Sequence[str]) -> None:
        super().__init__()
        self._set_grammar("stop", self.lark, ascii(stops))
        self._stops = [stop.encode(errors="replace") for stop in stops]

    def compile(
        self, vocabulary: Vocabulary, *, max_tokens: int | None, thinking: Thinking | None = None
    ) -> Constraint:
        assert thinking is None, "a stop string would be looked for in the thinking too"
        return _Stopping(self, vocabulary, max_tokens, self._stops)


class _Stopping(Constraint):
    def __init__(
        self, text: FreeText, vocabulary: Vocabulary, max_tokens: int | None, stops: Sequence[bytes]
    ) -> None:
        super().__init__(text, vocabulary, max_tokens, None)
        self.stops = stops

    def start(self, max_tokens: int | None = None) -> AnswerGuide:
        return _StoppingGuide(self, min(max_tokens or self.max_tokens, self.max_tokens))


class _StoppingGuide(AnswerGuide):
    """Free text has no forced tokens, so `accept` sees all of it."""

    def __init__(self, constraint: _Stopping, budget: int) -> None:
        super().__init__(constraint, budget)
        self._stopping = constraint
        self._written = b""
        self._cut: int | None = None

    def accept(self, token: int) -> None:
        super().accept(token)
        vocabulary, seen = self._stopping.vocabulary, len(self._written)
        if token in vocabulary.end_tokens:
            return
        self._written += vocabulary.decode([token])
        places = (self._written.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stopping.stops)
        self._cut = min((place for place in places if place >= 0), default=None)
        if self._cut is not None:
            self.done = True

    def answer(self) -> Answer:
        if self._cut is None:
            return super().answer()
        return Answer("ok", self._written[: self._cut].decode(errors="replace"))
