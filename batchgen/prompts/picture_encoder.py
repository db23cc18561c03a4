"""Turns a prompt with pictures into token ids."""

import json
from collections.abc import Callable, Sequence

from batchgen.engine.pictures import FIRST_PICTURE_TOKEN
from batchgen.errors import JobError
from batchgen.prompts.chat import Layout, Message
from batchgen.prompts.encoder import Encoder
from batchgen.prompts.pictures import Picture, pictures_in, pieces_of
from batchgen.prompts.tokenizer import BROKEN, PromptTokenizer

PLACEHOLDER = "<image>"  # what a chat template writes for a picture, and what stands for each of its tokens
_AS_TEXT = PLACEHOLDER.replace("<", f"<{BROKEN}")


class PictureTokenizer(PromptTokenizer):
    """A picture's own tokens all get one id, which follows from its content. An engine gives them others."""

    def __init__(
        self, definition: str, chat_template: str, spell: Callable[[Picture], list[str]], size: int
    ) -> None:
        """`spell` gives the text around a picture's tiles, and each tile is `size` tokens."""
        super().__init__(definition, chat_template)
        self._spell, self._size = spell, size

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return (
            list(map(self._with_pictures, texts)) if any(map(pictures_in, texts)) else super().encode(texts)
        )

    def _with_pictures(self, text: str) -> list[int]:
        if not pictures_in(text):
            return super().encode([text])[0]
        words, tiles = [], []
        for piece in pieces_of(text):
            if isinstance(piece, str):
                words.append(piece.replace(PLACEHOLDER, _AS_TEXT))
            else:
                words.append(PLACEHOLDER.join(around := self._spell(piece)))
                tiles += [FIRST_PICTURE_TOKEN + int(piece.digest[:7], 16) + piece.page] * (len(around) - 1)
        [tokens], placeholder, ids = super().encode(["".join(words)]), self.token_id(PLACEHOLDER), iter(tiles)
        if tokens.count(placeholder or -1) != len(tiles):
            raise JobError(f"the model's tokenizer has no token `{PLACEHOLDER}` for a picture.")
        return [
            n for token in tokens for n in ([next(ids)] * self._size if token == placeholder else [token])
        ]


def with_picture_parts(layout: Layout) -> Layout:
    """A chat template may lay a message out differently when it has a picture among its parts."""

    def lay_out(messages: Sequence[Message]) -> str:
        markers = [picture.marker for message in messages for picture in pictures_in(message["content"])]
        if not markers:
            return layout(messages)
        first, *rest = layout([{**each, "content": _parts(each["content"])} for each in messages]).split(
            PLACEHOLDER
        )
        if len(rest) != len(markers):
            raise JobError("the model's chat template does not show each picture of a message.")
        return first + "".join(marker + text for marker, text in zip(markers, rest, strict=True))

    return lay_out


def _parts(content: str) -> list[Message]:
    return [
        {"type": "text", "text": piece.replace(PLACEHOLDER, _AS_TEXT)}
        if isinstance(piece, str)
        else {"type": "image"}
        for piece in list(pieces_of(content)) or [""]
    ]


class PictureEncoder:
    """Takes the long way for every prompt, since a picture changes the frame and is more tokens than text."""

    shared = ()

    def __init__(self, whole: Encoder, *, conversation: bool) -> None:
        self._whole = whole
        self._conversation = conversation

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._whole.encode(list(map(self._turns, texts)))

    encode_own = encode

    def encode_with(self, text: str, answer: str, reply: str) -> list[int]:
        return self._whole.encode_with(self._turns(text), answer, reply)

    def most_tokens(self, text: str) -> int:
        return len(self.encode([text])[0])

    def _turns(self, text: str) -> str:
        return text if self._conversation else json.dumps([["user", text]])
