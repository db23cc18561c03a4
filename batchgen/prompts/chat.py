"""Lays messages out as one text: by the model's chat template, or plainly where it has none.

Templates are rendered here, in the Jinja dialect of transformers, because importing its tokenizers costs
seconds. A test holds the two equal.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.errors import JobError

Message = Mapping[str, Any]
Layout = Callable[[Sequence[Message]], str]  # the text up to where the assistant's answer begins

_MARK = "probe text"
_END = "\ufdd3"  # a noncharacter, which marks where the words of an open turn end


@dataclass(frozen=True)
class Preamble:
    """What comes before a row's text. With `conversation`, that text is a JSON list of turns."""

    system: str = ""
    examples: tuple[tuple[str, str], ...] = ()
    chat: bool = True
    conversation: bool = False
    row_examples: bool = False  # the turns are a row's own examples and then the row, with no system message
    continues: bool = True  # whether the model goes on with a conversation's last turn, if that is its own
    pictures: bool = False  # whether the examples and a row's text may show any

    def messages(self) -> list[Message]:
        turns = [("system", self.system)] if self.system else []
        for asked, answered in self.examples:
            turns += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in turns]


def plain_layout(messages: Sequence[Message], ending: str = "\n") -> str:
    *earlier, last = messages
    turns = [message["content"] + ("\n" if message["role"] == "user" else "\n\n") for message in earlier]
    return "".join(turns) + str(last["content"]) + ending


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], *, thinking: bool, today: date = date.min
    ) -> None:
        self._variables = {
            **special_tokens,
            "enable_thinking": thinking,
            "tools": None,
            "documents": None,
            "raise_exception": _refuse,
            "strftime_now": today.strftime,
        }
        self._template = _compile(source)
        # A multimodal model's template may see text only in a list of parts.
        self._wants_parts = False
        probe = [{"role": "user", "content": _MARK}]
        self._wants_parts = not self._shows(probe) and self._shows(_in_parts(probe))
        self._has_system_role = self._shows(
            [{"role": "system", "content": _MARK}, {"role": "user", "content": "asked"}]
        )

    def __call__(self, messages: Sequence[Message]) -> str:
        return self.render(self._accepted(messages), add_generation_prompt=True)

    def left_open(self, messages: Sequence[Message]) -> str:
        """The text up to the end of the last message's words, as `continue_final_message` gives it."""
        marked = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{_END} "}]
        text, found, rest = self.render(self._accepted(marked), add_generation_prompt=False).rpartition(_END)
        if not found:
            raise jinja2.TemplateError("the chat template drops the last message, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()  # as the template trims messages

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        messages = _in_parts(messages) if self._wants_parts else messages
        return self._template.render(
            self._variables, messages=messages, add_generation_prompt=add_generation_prompt
        )

    def _accepted(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self._has_system_role or len(messages) < 2 or messages[0]["role"] != "system":
            return messages
        system, first, *rest = messages
        between = "\n\n" if isinstance(first["content"], str) else [{"type": "text", "text": "\n\n"}]
        return [{**first, "content": system["content"] + between + first["content"]}, *rest]

    def _shows(self, messages: Sequence[Message]) -> bool:
        try:
            return _MARK in self.render(messages, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError):
            return False


def after_answer(source: str, special_tokens: Mapping[str, str]) -> str:
    """What a template writes after the assistant's last words. Its first token ends a turn."""
    turns = [{"role": "user", "content": "asked"}, {"role": "assistant", "content": _MARK}]
    try:
        text = ChatTemplate(source, special_tokens, thinking=False).render(turns, add_generation_prompt=False)
    except (jinja2.TemplateError, TypeError, JobError):  # a job with `chat: false` needs no template
        return ""
    return text.partition(_MARK)[2]


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return [
        {**each, "content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each["content"], str)
        else each
        for each in messages
    ]


@lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise JobError(f"the model's chat template is not valid Jinja: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
