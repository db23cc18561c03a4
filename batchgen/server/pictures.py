"""A message with pictures as the content parts of a chat request."""

import base64
import io
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from batchgen.prompts.chat import Message
from batchgen.prompts.pictures import Picture, pictures_in, pieces_of
from batchgen.prompts.rough import rough_count, rough_picture_tokens
from batchgen.prompts.shelves import Shelf

_decoding = threading.Semaphore(4)  # decoded pictures are large


class _PicturePart(dict[str, Any]):
    tokens = 0  # an estimate


def with_parts(message: Message, shelf: Shelf) -> Message:
    """Raises BadPicture."""
    if not pictures_in(message["content"]):
        return message
    parts = [
        _text_part(piece) if isinstance(piece, str) else _picture_part(piece, shelf)
        for piece in pieces_of(message["content"])
        if not (isinstance(piece, str) and piece.isspace())  # some servers refuse a part of white space
    ]
    return {**message, "content": parts}


def with_words(message: Message, words: str) -> Message:
    content = message["content"]
    return {**message, "content": content + (words if isinstance(content, str) else [_text_part(words)])}


def with_blank_picture(message: Message) -> Message:
    """For a request that any server which sees pictures answers."""
    return {**message, "content": [_part("image/png", _blank(), 64), _text_part(message["content"])]}


def content_tokens(content: str | Sequence[Message]) -> int:
    """An estimate."""
    if isinstance(content, str):
        return rough_count(content)
    return sum(
        part.tokens if isinstance(part, _PicturePart) else rough_count(part["text"]) for part in content
    )


def _picture_part(picture: Picture, shelf: Shelf) -> _PicturePart:
    from batchgen.prompts.picture_files import for_sending

    with _decoding:
        return _part(*for_sending(shelf.read(picture.digest), picture), rough_picture_tokens(picture))


def _part(media_type: str, data: bytes, tokens: int) -> _PicturePart:
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    part = _PicturePart(type="image_url", image_url={"url": url})
    part.tokens = tokens
    return part


def _text_part(text: str) -> Message:
    return {"type": "text", "text": text}


@cache
def _blank() -> bytes:
    from PIL import Image

    Image.new("RGB", (64, 64), "white").save(file := io.BytesIO(), "PNG")
    return file.getvalue()
