"""Free text that ends at the first of a request's `stop` strings."""

from collections.abc import Sequence

from batchgen.grammar import Answer, AnswerGuide, Constraint, Thinking, Vocabulary
from batchgen.grammar.answer import Cells
from batchgen.grammar.text_formats import FreeText


class TextUntil(FreeText):
    def __init__(self, stop: Sequence[str], keep_stop: bool = False) -> None:
        super().__init__()
        self._set_grammar("kept stop" if keep_stop else "stop", self.lark, ascii(stop))
        self._stops = [each.encode(errors="replace") for each in stop]
        self._keep_stop = keep_stop

    def compile(
        self, vocabulary: Vocabulary, *, max_tokens: int | None, thinking: Thinking | None = None
    ) -> Constraint:
        assert thinking is None, "a stop string would be looked for in the thinking too"
        return _Stopping(self, vocabulary, max_tokens, self._stops, self._keep_stop)


class _Stopping(Constraint):
    def __init__(
        self,
        text: FreeText,
        vocabulary: Vocabulary,
        max_tokens: int | None,
        stops: Sequence[bytes],
        keep_stop: bool,
    ) -> None:
        super().__init__(text, vocabulary, max_tokens, None)
        self.stops = stops
        self.keep_stop = keep_stop

    def start(self, max_tokens: int | None = None, text: str = "", cells: Cells | None = None) -> AnswerGuide:
        return _StoppingGuide(self, min(max_tokens or self.max_tokens, self.max_tokens))


class _StoppingGuide(AnswerGuide):
    """Free text has no forced tokens, so `accept` sees all of it."""

    def __init__(self, constraint: _Stopping, budget: int) -> None:
        super().__init__(constraint, budget, row="", rule=None)
        self._stopping = constraint
        self._written = b""
        self._cut: int | None = None

    def accept(self, token: int) -> None:
        super().accept(token)
        vocabulary, seen = self._stopping.vocabulary, len(self._written)
        if token in vocabulary.end_tokens:
            return
        self._written += vocabulary.decode([token])
        places = ((self._written.find(s, max(0, seen - len(s) + 1)), len(s)) for s in self._stopping.stops)
        if found := [(start, length) for start, length in places if start >= 0]:
            start, length = min(found)
            self._cut, self.done = start + length * self._stopping.keep_stop, True

    def answer(self) -> Answer:
        if self._cut is None:
            return super().answer()
        return Answer("ok", self._written[: self._cut].decode(errors="replace"))
