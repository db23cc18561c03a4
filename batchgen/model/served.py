"""A model that a server runs. Nothing is known of it but what the job says."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batchgen.grammar import AnswerFormat, Thinking
from batchgen.job.sections import ModelSpec
from batchgen.prompts.chat import Message
from batchgen.prompts.framing import Framing
from batchgen.prompts.rough import RoughTokenizer, rough_count

_LONGEST_CONTEXT = 1 << 22  # when the job gives none, the server judges all but absurd prompts
_SPACING_TOKENS = 32  # a server lets the model indent its JSON


class _Room(NamedTuple):
    min_tokens: int
    thinking_tokens: int = 0


@dataclass(frozen=True)
class ServedModel:
    name: str
    revision: str | None
    identity: str
    context_length: int
    tokenizer = RoughTokenizer()
    stamps = ()

    @classmethod
    def of(cls, spec: ModelSpec) -> "ServedModel":
        """The address, key, limits and price decide no answer, and so are no part of the identity."""
        decisive = json.dumps([spec.name, spec.revision, spec.extra_body], sort_keys=True)
        identity = f"served {hashlib.sha256(decisive.encode()).hexdigest()[:32]}"
        return cls(spec.name, spec.revision, identity, spec.context_length or _LONGEST_CONTEXT)

    def load_tokenizer(self) -> None:
        pass

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    def framing(self, chat: bool, thinking: int) -> Framing:
        return Framing(_by_role, (), None, _by_role)

    def picture_identity(self) -> str:
        """Only the server can say whether its model sees them."""
        return ""

    def usual_budget(self, form: AnswerFormat) -> int:
        fewest = min(rough_count(each.text) for each in form.shortest)
        return max(form.usual_tokens, 2 * fewest) + _SPACING_TOKENS

    def constrain(self, form: AnswerFormat, max_tokens: int, thinking: Thinking | None) -> _Room:
        """A server wants room for the whole budget."""
        return _Room(max_tokens)


def _by_role(messages: Sequence[Message]) -> str:
    return "".join(f"[{message['role']}]\n{message['content']}\n" for message in messages)
