"""Lays messages out as one text: by the model's chat template, or plainly where it has none.

Templates are rendered here, in the Jinja dialect of transformers, because importing its tokenizers costs
seconds. A test holds the two equal.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, Protocol

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.errors import JobError

Message = Mapping[str, Any]


class Layout(Protocol):
    def __call__(self, messages: Sequence[Message]) -> str:
        """The text up to where the assistant's answer begins."""


def plain_layout(messages: Sequence[Message], ending: str = "\n") -> str:
    *earlier, last = messages
    turns = [message["content"] + ("\n" if message["role"] == "user" else "\n\n") for message in earlier]
    return "".join(turns) + str(last["content"]) + ending


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], *, thinking: bool) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        self._variables = {
            **special_tokens,
            "add_generation_prompt": True,
            "enable_thinking": thinking,
            "tools": None,
            "documents": None,
            "raise_exception": _refuse,
            "strftime_now": datetime.now().strftime,
        }
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise JobError(f"the model's chat template is not valid Jinja: {error}") from error
        self._has_system_role = self._shows_system_message()

    def __call__(self, messages: Sequence[Message]) -> str:
        if not self._has_system_role and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._template.render(self._variables, messages=messages)

    def _shows_system_message(self) -> bool:
        probe = [{"role": "system", "content": "first probe"}, {"role": "user", "content": "second probe"}]
        try:
            return "first probe" in self._template.render(self._variables, messages=probe)
        except jinja2.TemplateError:
            return False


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
