"""Stands in for the tokenizer of a model whose files are not here. Its counts are estimates."""

import re
from collections.abc import Sequence

from batchgen.prompts.tokenizer import as_plain_text

# Close to what recent tokenizers do with English and with numbers, and more than they need for other scripts.
_PIECE = re.compile(r" ?[A-Za-z]{1,8}|[0-9]{1,3}| ?[!-/:-@\[-`{-~]{1,2}|\s{1,8}|.", re.S)


def rough_count(text: str) -> int:
    return len(_PIECE.findall(text))


class RoughTokenizer:
    """A token's id is its own bytes, so that prompts can be compared and shown. It has no control tokens."""

    longest_token = 9

    def mark(self, text: str) -> str:
        return text

    def shield(self, text: str) -> str:
        return text

    def last_control(self, text: str) -> int:
        """The start of the last line will do, since no piece goes on from white space into it."""
        return text.rstrip("\n").rfind("\n") + 1

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        pieces = (_PIECE.findall(as_plain_text(text)) for text in texts)
        return [[int.from_bytes(b"\1" + piece.encode()) for piece in each] for each in pieces]

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(token.to_bytes((token.bit_length() + 7) // 8)[1:] for token in tokens).decode()
