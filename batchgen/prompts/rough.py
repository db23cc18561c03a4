"""Stands in for the tokenizer of a model whose files are not here. Its counts are estimates."""

import re
from collections.abc import Sequence

from batchgen.prompts.pictures import Picture, pieces_of
from batchgen.prompts.tokenizer import as_plain_text

# Close to what recent tokenizers do with English and with numbers, and more than they need for other scripts.
_PIECE = re.compile(r" ?[A-Za-z]{1,8}|[0-9]{1,3}| ?[!-/:-@\[-`{-~]{1,2}|\s{1,8}|.", re.S)


def rough_count(text: str) -> int:
    return len(_PIECE.findall(text))


def rough_picture_tokens(picture: Picture) -> int:
    """Servers differ tenfold. Many take a token for each square of about 28 pixels, up to a limit."""
    longest = max(picture.width, picture.height)
    shrink = min(1.0, (picture.size or longest) / longest)
    return min(max(round(picture.width * picture.height * (shrink / 28) ** 2), 64), 1536)


class RoughTokenizer:
    """A token's id is its own bytes, so that prompts can be compared and shown. It has no control tokens."""

    longest_token = 9

    def mark(self, text: str) -> str:
        return text

    def shield(self, text: str) -> str:
        return text

    def leading_control(self, text: str) -> None:
        return None

    def last_control(self, text: str) -> int:
        """The start of the last line will do, since no piece goes on from white space into it."""
        return text.rstrip("\n").rfind("\n") + 1

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        pieces = ([token for piece in pieces_of(text) for token in _tokens(piece)] for text in texts)
        return [[int.from_bytes(b"\1" + piece.encode()) for piece in each] for each in pieces]

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(token.to_bytes((token.bit_length() + 7) // 8)[1:] for token in tokens).decode()


def _tokens(piece: str | Picture) -> list[str]:
    if isinstance(piece, str):
        return _PIECE.findall(as_plain_text(piece))
    return [piece.label, *[""] * (rough_picture_tokens(piece) - 1)]
