"""Reads a cell that holds a conversation."""

import json
from collections.abc import Mapping

from batchgen.prompts.tokenizer import as_plain_text

_SHAPE = "a list of {role, content}"
_SHAREGPT_ROLES = {"system": "system", "human": "user", "user": "user"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant")


def read_turns(cell: object) -> list[list[str]]:
    """[role, content] for each message. The cell is a list of structs, or the same as JSON text."""
    if isinstance(cell, str | bytes):
        try:
            cell = json.loads(cell)
        except ValueError:
            raise ValueError(f"the messages are not {_SHAPE}, nor that as JSON") from None
    if not isinstance(cell, list) or not cell:
        raise ValueError(f"the messages are not {_SHAPE} with at least one entry")
    turns = []
    for number, message in enumerate(cell, 1):
        if isinstance(message, Mapping) and message.get("role") is None and message.get("from") is not None:
            message = _from_sharegpt(message, number)
        if (
            not isinstance(message, Mapping)
            or not isinstance(message.get("role"), str)
            or "content" not in message
        ):
            raise ValueError(f"message {number} needs a `role` and a `content`")
        if message.get("tool_calls"):
            raise ValueError(f"message {number} has tool calls, which are not supported")
        turns.append([as_plain_text(message["role"]), as_plain_text(_text_of(message["content"], number))])
    return turns


def _from_sharegpt(message: Mapping[str, object], number: int) -> Mapping[str, object]:
    if (role := _SHAREGPT_ROLES.get(str(message["from"]).lower())) is None:
        raise ValueError(
            f"message {number} is from {message['from']!r:.40}, and not from human, gpt or system"
        )
    if "value" not in message:
        raise ValueError(f"message {number} has a `from`, and so needs a `value`")
    return {**message, "role": role, "content": message["value"]}


def _text_of(content: object, number: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    raise ValueError(f"message {number} holds something other than text")
