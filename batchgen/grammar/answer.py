"""What a row gets back, and what each kind of answer provides to make one."""

from dataclasses import dataclass
from typing import Literal, Protocol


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

    def veto(self, prefix: bytes) -> Veto | None:
        """What cannot follow `prefix` although the grammar allows it."""

    def close(self, prefix: str) -> Closed | None:
        """A short answer that keeps as much of `prefix` as it can."""

    def problem(self, text: str) -> str | None:
        """Why a text that the grammar produced is still no answer."""
