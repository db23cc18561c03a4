"""Tokenizes prompts so that a control token typed in a cell, such as `<|im_end|>`, stays ordinary text.

Two Unicode noncharacters, which are reserved for a program's internal use, carry the distinction. They
are replaced in cells, so no cell can forge them.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from tokenizers import AddedToken, Tokenizer

from batchgen.errors import JobError
from batchgen.prompts.overlaps import encode_overlapping

MEANT = "\ufdd0"  # precedes a control token that the job's author wrote
BROKEN = "\ufdd1"  # splits any other one, while the chat template adds its own

_RESERVED = re.compile(f"[{MEANT}{BROKEN}\ud800-\udfff]")
_MARKUP = re.compile(r"<.+>|\[.+\]")


def as_plain_text(text: str) -> str:
    return text if text.isascii() else _RESERVED.sub("\ufffd", text)


class Tokenizing(Protocol):
    """The part of `PromptTokenizer` that planning needs."""

    @property
    def longest_token(self) -> int: ...

    def mark(self, text: str) -> str: ...

    def shield(self, text: str) -> str: ...

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def leading_control(self, text: str) -> int | None: ...

    def last_control(self, text: str) -> int: ...


class PromptTokenizer:
    def __init__(self, definition: str, chat_template: str = "") -> None:
        """`definition` is the text of a tokenizer.json."""
        self.definition = definition
        try:
            self._tokenizer = _load(definition)
        except Exception as error:  # the library raises plain Exception
            raise JobError(f"the model's tokenizer.json cannot be read: {error}") from error
        # Some models leave tokens such as `<think>` unmarked, and give them meaning in the chat template.
        self.controls: dict[int, AddedToken] = {
            number: token
            for number, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
            or token.content.startswith("<|")
            or (_MARKUP.fullmatch(token.content) and token.content in chat_template)
        }
        self._control_ids = {token.content: number for number, token in self.controls.items()}
        spellings = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._unmeant = re.compile(f"(?<!{MEANT})(?:{self._control.pattern})")

    def mark(self, text: str) -> str:
        """Declare that the control tokens in `text` are meant."""
        return self._control.sub(lambda found: MEANT + found[0], text)

    def shield(self, text: str) -> str:
        """Ready `text` for the chat template and `encode`: only its marked control tokens will count."""
        if not self._control.search(text):
            return text.replace(MEANT, "")
        while True:  # one token's spelling may hide inside another's
            text, count = self._unmeant.subn(lambda found: found[0][0] + BROKEN + found[0][1:], text)
            if not count or not all(len(token.content) > 1 for token in self.controls.values()):
                return text.replace(MEANT, "")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds no BOS or other token of its own."""
        return encode_overlapping(self._encode_each, texts)

    def _encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        ordinary = [text for text in texts if BROKEN not in text]
        encoded = iter(self._tokenizer.encode_batch_fast(ordinary, add_special_tokens=False))
        return [self._encode_shielded(text) if BROKEN in text else next(encoded).ids for text in texts]

    def token_id(self, spelling: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(spelling)
        return number

    def leading_control(self, text: str) -> int | None:
        found = self._control.match(text.lstrip())
        return self._control_ids[found[0]] if found else None

    def last_control(self, text: str) -> int:
        """Where the last control token starts, or 0. Text can be tokenized in pieces only at such a place."""
        return max((found.start() for found in self._control.finditer(text)), default=0)

    @cached_property
    def leading_tokens(self) -> list[int]:
        """What the tokenizer would put before a text that has no chat template, such as BOS."""
        encoding = self._tokenizer.encode("a")
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    @cached_property
    def longest_token(self) -> int:
        """In characters, at most."""
        return max(map(len, self._tokenizer.get_vocab()))

    def _encode_shielded(self, text: str) -> list[int]:
        tokenizer, originals = self._renamed
        text = self._control.sub(lambda found: _alias(self._control_ids[found[0]]), text)
        ids = tokenizer.encode(text.replace(BROKEN, ""), add_special_tokens=False).ids
        return [originals.get(number, number) for number in ids]

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, int]]:
        """A twin that knows the control tokens only by aliases, and the way back from its ids.

        The whole prompt is then still tokenized in one piece, with each token's own whitespace rules.
        """
        definition = json.loads(self.definition)
        spellings = {}
        for token in definition["added_tokens"]:
            if token["id"] in self.controls:
                token["content"] = _alias(token["id"])
            spellings[token["content"]] = token["id"]
        twin = _load(json.dumps(definition))
        ids = twin.get_vocab()
        return twin, {ids[spelling]: number for spelling, number in spellings.items()}


def _alias(number: int) -> str:
    return f"{MEANT}{number}{MEANT}"


def _load(definition: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
