"""What planning a job needs of its model, whether this machine runs it or a server does."""

from collections.abc import Sequence
from typing import Protocol

from batchgen.grammar import AnswerFormat, Thinking
from batchgen.model.stamps import Stamps
from batchgen.prompts.framing import Framing
from batchgen.prompts.tokenizer import Tokenizing


class AnswerRoom(Protocol):
    """What an answer takes of the context, besides its budget."""

    @property
    def min_tokens(self) -> int: ...

    @property
    def thinking_tokens(self) -> int: ...


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def revision(self) -> str | None: ...

    @property
    def identity(self) -> str:
        """What an answer's key has of the model."""

    @property
    def stamps(self) -> tuple[Stamps, ...]:
        """Of the files that `identity` was taken from."""

    @property
    def context_length(self) -> int: ...

    @property
    def tokenizer(self) -> Tokenizing: ...

    def load_tokenizer(self) -> object:
        """For a caller that wants the time or the faults of loading it now, and not at its first use."""

    def decode(self, tokens: Sequence[int]) -> str:
        """A prompt's tokens as text, for people to read."""

    def framing(self, chat: bool, thinking: int) -> Framing: ...

    def picture_identity(self) -> str:
        """What a key has of the way in which it is shown pictures. Raises JobError if it cannot see them."""

    def usual_budget(self, form: AnswerFormat) -> int:
        """For a job that gives no `max_tokens`."""

    def constrain(self, form: AnswerFormat, max_tokens: int, thinking: Thinking | None) -> AnswerRoom:
        """Raises JobError when it cannot give such an answer."""
