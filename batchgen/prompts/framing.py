"""Chooses what surrounds a prompt: the chat template or a plain layout, and the place for thinking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial

from batchgen.grammar import Thinking
from batchgen.prompts.chat import ChatTemplate, Layout, Message, plain_layout
from batchgen.prompts.tokenizer import PromptTokenizer


@dataclass(frozen=True)
class _Style:
    """How a family of models sets its reasoning apart from its answer."""

    sign: str  # in the chat template's source
    opening: str
    end: str
    after: str = ""
    instead: str = ""  # what must precede an answer that has no reasoning


_FINAL_CHANNEL = "<|channel|>final<|message|>"
_STYLES = (
    _Style(
        _FINAL_CHANNEL,
        "<|channel|>analysis<|message|>",
        "<|end|>",
        f"<|start|>assistant{_FINAL_CHANNEL}",
        _FINAL_CHANNEL,
    ),  # gpt-oss
    _Style("<channel|>", "<|channel>thought\n", "<channel|>"),  # Gemma 4
    _Style("[/THINK]", "[THINK]", "[/THINK]"),  # Mistral
    _Style("</think>", "<think>\n", "</think>", "\n\n"),
)


@dataclass(frozen=True)
class Framing:
    layout: Layout
    leading: Sequence[int]  # such as BOS. A chat template writes its own, so then there are none
    thinking: Thinking | None
    left_open: Layout  # up to the last word of the last message

    def continuing(self, messages: Sequence[Message]) -> str:
        """The layout in which the model goes on with a last turn of its own, and opens no other."""
        *earlier, last = messages
        if last["role"] != "assistant":
            return self.layout(messages)
        if earlier and not last["content"]:
            return self.layout(earlier)
        if self.thinking:
            raise ValueError("the assistant's turn has begun, and so cannot think first. Remove `thinking`")
        return self.left_open(messages)


def plain_framing(tokenizer: PromptTokenizer, *, verbatim: bool) -> Framing:
    layout, left_open = (partial(plain_layout, ending=end) for end in ("" if verbatim else "\n", ""))
    return Framing(layout, tokenizer.leading_tokens, None, left_open)


def chat_framing(
    tokenizer: PromptTokenizer, source: str, special_tokens: Mapping[str, str], thinking: int, today: date
) -> Framing:
    """A template may leave a think block open, close it, leave it to the model, or know of none."""
    template = ChatTemplate(source, special_tokens, thinking=thinking > 0, today=today)
    style = next((style for style in _STYLES if style.sign in source), _STYLES[-1])
    ending = template([{"role": "user", "content": "probe"}]).rstrip()
    is_open = ending.endswith(style.opening.rstrip())
    if not thinking:
        closing = f"\n{style.end}{style.after}" if is_open else style.instead
        return Framing(lambda messages: template(messages) + closing, (), None, template.left_open)
    if ending.endswith(style.end) or not (is_open or style.sign in source):
        return Framing(template, (), None, template.left_open)
    opening, end, after = tokenizer.encode(["" if is_open else style.opening, style.end, style.after])
    budget = Thinking(thinking, tuple(opening), tuple(end), tuple(after))
    return Framing(template, (), budget, template.left_open)
