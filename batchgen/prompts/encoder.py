"""Turns a row's rendered text into the token ids of its whole prompt."""

import json
from collections.abc import Callable, Sequence
from typing import Protocol

from batchgen.prompts.chat import Layout, Message
from batchgen.prompts.tokenizer import Tokenizing, as_plain_text

_SLOT = "\ufdd2"
_PROBES = ("a", " \n Two  lines\n\n<b>é</b> & {{ 1 }} \n", "", "\nx")


class Encoder(Protocol):
    @property
    def shared(self) -> Sequence[int]:
        """The tokens that every prompt starts with."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def encode_own(self, texts: Sequence[str]) -> list[list[int]]:
        """Each prompt's tokens after `shared`."""

    def encode_with(self, text: str, answer: str, reply: str) -> list[int]:
        """The prompt, then an answer that the model gave to it, and the user's reply to that."""

    def most_tokens(self, text: str) -> int:
        """An upper bound on the prompt's length that needs no tokenizing."""


class TurnEncoder:
    """For a text that is the last user turn, after the same system message and examples for every row.

    The chat template runs once, around a slot, and what lies outside the row's own turn is tokenized once.
    Probes check these short cuts against the long way, which remains for templates that fail them.
    """

    def __init__(
        self, tokenizer: Tokenizing, layout: Layout, preamble: Sequence[Message], leading: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._leading = list(leading)
        self._layout, self._preamble = layout, preamble
        self._frame: Callable[[str], str] = lambda text: layout(
            [*preamble, {"role": "user", "content": text}]
        )
        self.shared: list[int] = []
        self._ending: list[int] = []  # the tokens that every prompt ends with, which `_frame` leaves out

        whole = [self._frame(probe) for probe in _PROBES]
        before, _, after = self._frame(_SLOT).partition(_SLOT)
        for tidy in (str, str.strip):
            if whole == [before + tidy(probe) + after for probe in _PROBES]:
                self._use_frame(before, after, tidy)
                break
        self._frame_tokens = len(self._frame("").encode()) + len(self._ending)  # at most

    def _use_frame(self, before: str, after: str, tidy: Callable[[str], str]) -> None:
        expected = self.encode(_PROBES)
        cut = self._tokenizer.last_control(before)
        shared = self._led(self._tokenizer.encode([before[:cut]])[0]) if cut else []
        own = self._tokenizer.encode([before[cut:] + tidy(probe) + after for probe in _PROBES])
        if cut and [shared + ids for ids in own] == expected:
            self.shared, before = shared, before[cut:]
        self._frame = lambda text: before + tidy(text) + after
        if self.shared and self._tokenizer.leading_control(after) is not None and after == after.lstrip():
            ending, *own = self._tokenizer.encode([after, *(before + tidy(probe) for probe in _PROBES)])
            if [self.shared + ids + ending for ids in own] == expected:
                self._ending, self._frame = ending, lambda text: before + tidy(text)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.shared + ids for ids in self.encode_own(texts)]

    def encode_own(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode([self._frame(self._tokenizer.shield(text)) for text in texts])
        return [ids + self._ending if self.shared else self._led(ids) for ids in encoded]

    def encode_with(self, text: str, answer: str, reply: str) -> list[int]:
        turns = [("user", text), ("assistant", as_plain_text(answer)), ("user", reply)]
        whole = self._layout([*self._preamble, *_messages(self._tokenizer, turns)])
        return self._led(self._tokenizer.encode([whole])[0])

    def most_tokens(self, text: str) -> int:
        return len(self.shared) + len(self._leading) + self._frame_tokens + _most_tokens(text)

    def _led(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._leading)] == self._leading else self._leading + ids


class ConversationEncoder:
    """For a text that is a JSON list of [role, content].

    The preamble goes first, unless they start with a system message of their own.
    """

    shared = ()

    def __init__(
        self, tokenizer: Tokenizing, layout: Layout, preamble: Sequence[Message], leading: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._layout = layout
        self._preamble = list(preamble)
        self._leading = list(leading)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._leading + ids for ids in self._tokenizer.encode([self._frame(text) for text in texts])]

    encode_own = encode

    def encode_with(self, text: str, answer: str, reply: str) -> list[int]:
        turns = json.loads(text)
        begun = turns.pop()[1] if turns[-1][0] == "assistant" else ""  # the answer went on from there
        turns += [("assistant", begun + as_plain_text(answer)), ("user", reply)]
        return self.encode([json.dumps(turns)])[0]

    def most_tokens(self, text: str) -> int:
        return len(self._leading) + _most_tokens(self._frame(text))

    def _frame(self, text: str) -> str:
        messages = _messages(self._tokenizer, json.loads(text))
        return self._layout(messages if messages[0]["role"] == "system" else self._preamble + messages)


def _messages(tokenizer: Tokenizing, turns: Sequence[Sequence[str]]) -> list[Message]:
    return [{"role": tokenizer.shield(role), "content": tokenizer.shield(content)} for role, content in turns]


def _most_tokens(text: str) -> int:
    """A token holds at least one byte, but a tokenizer may add a space of its own."""
    return (len(text) if text.isascii() else len(text.encode())) + 2
