"""Chooses what surrounds a prompt: the chat template or a plain layout, and the place for thinking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from batchgen.grammar import Thinking
from batchgen.prompts.chat import ChatTemplate, Layout, Message, plain_layout
from batchgen.prompts.tokenizer import PromptTokenizer

THINK, END_THINK, AFTER_THINKING = "<think>", "</think>", "\n\n"


@dataclass(frozen=True)
class Framing:
    layout: Layout
    leading: Sequence[int]  # such as BOS. A chat template writes its own, so then there are none
    thinking: Thinking | None


def plain_framing(tokenizer: PromptTokenizer, *, verbatim: bool) -> Framing:
    return Framing(partial(plain_layout, ending="" if verbatim else "\n"), tokenizer.leading_tokens, None)


def chat_framing(
    tokenizer: PromptTokenizer, source: str, special_tokens: Mapping[str, str], thinking: int
) -> Framing:
    """A template may leave a think block open, close it, leave it to the model, or know of none."""
    template = ChatTemplate(source, special_tokens, thinking=thinking > 0)
    ending = template([{"role": "user", "content": "probe"}]).rstrip()
    is_open = ending.endswith(THINK)
    if is_open and not thinking:

        def closed(messages: Sequence[Message]) -> str:
            return f"{template(messages)}\n{END_THINK}{AFTER_THINKING}"

        return Framing(closed, (), None)
    if not thinking or ending.endswith(END_THINK) or not (is_open or END_THINK in source):
        return Framing(template, (), None)
    opening, end, after = tokenizer.encode(["" if is_open else THINK + "\n", END_THINK, AFTER_THINKING])
    return Framing(template, (), Thinking(thinking, tuple(opening), tuple(end), tuple(after)))
