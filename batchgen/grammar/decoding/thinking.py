"""Free reasoning before the answer."""

from dataclasses import dataclass

from batchgen.grammar.decoding.vocabulary import Vocabulary


@dataclass(frozen=True)
class Thinking:
    """Force `opening`, let the model write until `end` or for `budget` tokens, then force `after`."""

    budget: int
    opening: tuple[int, ...]
    end: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def most_tokens(self) -> int:
        return len(self.opening) + self.budget + len(self.end) + len(self.after)


class Thought:
    """One row's reasoning. The end is found in the text, since a model may split it in any way."""

    def __init__(self, thinking: Thinking, vocabulary: Vocabulary) -> None:
        self.finished = False
        self._thinking = thinking
        self._vocabulary = vocabulary
        self._end = vocabulary.decode(thinking.end)
        self._text = b""
        self._left = thinking.budget

    @property
    def text(self) -> str:
        return self._text.decode(errors="ignore").strip()

    def begin(self) -> list[int]:
        """The tokens that are forced first."""
        return [*self._thinking.opening, *self._end_if_spent()]

    def accept(self, token: int) -> list[int]:
        """Take the model's token, and return those that are forced after it."""
        self._left -= 1
        searched = max(0, len(self._text) - len(self._end))
        self._text += self._vocabulary.decode([token])
        position = self._text.find(self._end, searched)
        if position < 0:
            return self._end_if_spent()
        overshoot = self._text[position + len(self._end) :]
        self._text = self._text[:position]
        self.finished = True
        after = self._vocabulary.decode(self._thinking.after)
        if overshoot and after.startswith(overshoot):
            return self._vocabulary.encode(after[len(overshoot) :])[: len(self._thinking.after)]
        return list(self._thinking.after)

    def _end_if_spent(self) -> list[int]:
        if self._left > 0:
            return []
        self.finished = True
        # The budget may run out in the middle of the end, which is then finished and not written again.
        end, decode = self._thinking.end, self._vocabulary.decode
        begun = next((n for n in range(len(end) - 1, 0, -1) if self._text.endswith(decode(end[:n]))), 0)
        self._text = self._text.removesuffix(decode(end[:begun]))
        return [*end[begun:], *self._thinking.after]
