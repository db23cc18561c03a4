"""Fits a prompt into the model's context."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from batchgen.prompts.cells import to_text
from batchgen.prompts.messages import read_turns
from batchgen.questions.question import Question


@dataclass(frozen=True, slots=True)
class Fitted:
    text: str
    most_tokens: int
    cut: str | None = None  # what was shortened
    cells: str = ""  # as JSON, those that the answer is drawn from

    @property
    def keyed(self) -> str:
        """All of the row that decides its answer. JSON has no NUL, so `split_keyed` finds the two again."""
        return f"{self.text}\0{self.cells}" if self.cells else self.text

    @property
    def problem(self) -> str | None:
        return self.cut


@dataclass(frozen=True, slots=True)
class Unfit:
    """Why a row has no prompt."""

    kind: Literal["skipped", "too long", "failed"]
    reason: str
    evidence: str = ""  # the same whenever the failure is

    @property
    def problem(self) -> str | None:
        return None if self.kind == "skipped" else self.reason


def split_keyed(question: Question, keyed: str) -> tuple[str, str]:
    """The text and the cells of `Fitted.keyed`."""
    text, found, cells = keyed.rpartition("\0") if question.format.drawn else ("", "", "")
    return (text, cells) if found else (keyed, "")


def fit_text(question: Question, text: str) -> Fitted | Unfit:
    """Tokenizes only when the text's size leaves the matter in doubt."""
    encoder, limit = question.compiled.encoder, question.compiled.prompt_limit
    if len(text) > limit and len(text) > limit * question.model.tokenizer.longest_token:
        length = f"{len(text):,} characters"
    elif (tokens := encoder.most_tokens(text)) <= limit or (
        tokens := len(encoder.encode([text])[0])
    ) <= limit:
        return Fitted(text, tokens)
    else:
        length = f"{tokens:,} tokens"
    context = question.model.context_length
    reason = (
        f"the prompt has {length}, and the limit is {limit:,} tokens "
        f"(a context of {context:,}, less {context - limit:,} for the answer)"
    )
    return Unfit("too long", reason, text)


def shorten(
    row: Mapping[str, Any],
    messages: str | None,
    fit: Callable[[Mapping[str, Any]], Fitted | Unfit],
    guess: int,
) -> Fitted | None:
    """Caps every cell at the greatest length that fits, so that the longest cell gives way first."""
    lengths = {column: _longest(cell, column == messages) for column, cell in row.items()}

    def capped(cap: int) -> Fitted | Unfit:
        return fit({c: _cap(row[c], cap, c == messages) if n > cap else row[c] for c, n in lengths.items()})

    cap = _greatest(lambda cap: isinstance(capped(cap), Fitted), guess, max([0, *lengths.values()]))
    if not cap or not isinstance(fitted := capped(cap), Fitted):
        return None
    names = ", ".join(f"`{column}` from {length:,}" for column, length in lengths.items() if length > cap)
    return replace(fitted, cut=f"the input was cut to fit the context: {names} to {cap:,} characters")


def _greatest(fits: Callable[[int], bool], guess: int, too_many: int) -> int:
    """Searches upwards from `guess` first, so that the cost follows the context and not the cell."""
    low = 0
    while guess < too_many and fits(guess):
        low, guess = guess, guess * 2
    high = min(guess, too_many)
    while high - low > max(1, low // 200):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _longest(cell: Any, is_messages: bool) -> int:
    return max(len(content) for _, content in read_turns(cell)) if is_messages else len(to_text(cell))


def _cap(cell: Any, cap: int, is_messages: bool) -> Any:
    """A list or a struct keeps its shape, since the template may look inside it."""
    if is_messages:
        turns = read_turns(cell)
        return [{"role": role, "content": text if role == "system" else text[:cap]} for role, text in turns]
    if isinstance(cell, str | bytes):
        return cell[:cap]
    if isinstance(cell, dict):
        return {name: _cap(item, cap, False) for name, item in cell.items()}
    if not isinstance(cell, list):
        return cell
    items = []
    for item in cell:
        if cap <= 0:
            break
        items.append(_cap(item, cap, False))
        cap -= len(to_text(items[-1])) + 1
    return items
