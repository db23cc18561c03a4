"""What a row gets back, and what each kind of answer provides to make one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import pyarrow as pa

from batchgen.grammar.adjustments import Adjustment
from batchgen.grammar.detours import Leeway

# Starts the reason of a `truncated` answer that is whole, but has other values than the model wrote.
ADJUSTED = "the answer was adjusted to fit the schema"
MAX_VERBATIM = 100  # text any longer than this seldom comes up twice

Cells = Mapping[str, Any]  # what an answer is drawn from: by column, the text to quote or the list of choices


@dataclass(frozen=True)
class Answer:
    """`error` is the reason for anything but `ok`. `retryable` means that another sample may pass."""

    status: Literal["ok", "truncated", "error"]
    text: str | None
    error: str | None = None
    filled: tuple[str, ...] = ()
    thinking: str | None = None
    retryable: bool = False


@dataclass(frozen=True)
class Closed:
    """A whole answer made from the start of one, with the fields that are not the model's."""

    text: str
    filled: tuple[str, ...]


class Span(NamedTuple):
    """`cell[start:end]` is the value at the JSON Pointer `path`."""

    path: str
    column: str
    start: int
    end: int


class PrefixSummary(NamedTuple):
    """Stands for the start of an answer. The same texts can follow any two that have one summary.

    `in_plain_text` says that of the ordinary characters that come next, only the count matters.
    """

    text: bytes
    in_plain_text: bool = False


@dataclass(frozen=True)
class OpenLabels:
    place: str  # the same for every answer at this point of this field
    endings: tuple[bytes, ...]  # what each value that is still possible has yet to write


def among(texts: Iterable[str], written: bytes, field: str = "") -> OpenLabels | None:
    spelled = (text.encode() for text in texts)
    endings = tuple(text[len(written) :] for text in spelled if text.startswith(written))
    return OpenLabels(f"{field} {written.decode('latin-1')}", endings) if len(endings) > 1 else None


class Veto(Protocol):
    def __call__(self, continuation: bytes) -> bool:
        """Whether the answer must not go on with these bytes."""


class Language(Protocol):
    """The texts that count as answers."""

    @property
    def lark(self) -> str:
        """The grammar, in llguidance's Lark dialect."""

    @property
    def shortest(self) -> tuple[Closed, ...]:
        """One or more very short answers. The one with the fewest tokens sets the smallest budget."""

    @property
    def usual_tokens(self) -> int:
        """A budget that a reasonable answer stays within."""

    @property
    def has_vetoes(self) -> bool: ...

    @property
    def fields(self) -> Sequence[pa.Field]: ...

    @property
    def is_record(self) -> bool: ...

    def summarise(self, prefix: bytes) -> PrefixSummary | None:
        """None when it is not worth remembering. In `prefix`, a summary may stand for the first part."""

    def veto(self, prefix: bytes) -> Veto | None:
        """What cannot follow `prefix` although the grammar allows it."""

    def leeway(self, prefix: bytes) -> Leeway | None:
        """What can follow `prefix` although the grammar lacks it. A summary may stand for `prefix`."""

    def close(self, prefix: str) -> Closed | None:
        """A short answer that keeps as much of `prefix` as it can."""

    def tidy(self, text: str) -> tuple[str, tuple[Adjustment, ...]]:
        """A whole text without the repeats that its lists must not have."""

    def problem(self, text: str) -> str | None:
        """Why a text that the grammar produced is still no answer."""


def split_last_character(prefix: bytes) -> tuple[str, bytes]:
    """The whole characters, and the bytes of one that a token has only begun."""
    text = prefix.decode(errors="ignore")
    return text, prefix[len(text.encode()) :]
