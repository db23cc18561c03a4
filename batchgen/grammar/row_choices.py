"""`choices: {column: ...}`: an answer that is one of its row's own labels."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchgen.grammar.answer import Cells, Closed
from batchgen.grammar.decoding.row_rule import Move, Moves, RowRules, without_short_steps
from batchgen.grammar.decoding.vocabulary import Vocabulary
from batchgen.grammar.decoding.walk import Walk
from batchgen.grammar.detours import Rejoin
from batchgen.grammar.text_formats import FreeText


class RowChoices(FreeText):
    """Its grammar has any text, so none is compiled for a row."""

    def __init__(self, column: str) -> None:
        super().__init__()
        self._set_grammar("choices", self.lark, f"column {column}")
        self.form = {"listed": column}
        self.listed = column

    def row_rules(self, vocabulary: Vocabulary) -> RowRules:
        return lambda cells: _Labels([label.encode() for label in cells[str(self.listed)]], vocabulary)

    def row_problem(self, text: str, cells: Cells, *, whole_words: bool = True) -> str | None:
        labels = cells[str(self.listed)]
        if text in labels:
            return None
        return f"{text!r:.80} is not one of the row's choices: {', '.join(labels[:20])}"


@dataclass(frozen=True)
class _Labels:
    labels: Sequence[bytes]
    vocabulary: Vocabulary

    def moves(self, walk: Walk) -> Moves:
        moves: dict[int, Move] = {}
        endings = [label[len(walk.text) :] for label in self._starting(walk.text)]
        for ending in endings:
            for piece, tokens in self.vocabulary.spellings.starts_of(ending, 0, len(ending)):
                moves |= dict.fromkeys(tokens, Move(piece))
        if b"" in endings:
            moves |= dict.fromkeys(self.vocabulary.end_tokens, Move(b""))
        return without_short_steps(moves, endings, self.vocabulary)

    def rejoin(self, walk: Walk, piece: bytes, move: Move) -> Rejoin | None:
        """The answer ends as soon as one label is left."""
        left = self._starting(walk.text + piece)
        return Rejoin(left[0], is_whole=True) if len(left) == 1 else None

    def mend(self, closed: Closed) -> Closed | None:
        label = min(self._starting(closed.text.encode()), key=len, default=None)
        return None if label is None else Closed(label.decode(), closed.filled)

    def _starting(self, text: bytes) -> list[bytes]:
        return [label for label in self.labels if label.startswith(text)]
