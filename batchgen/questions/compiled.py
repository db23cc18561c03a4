"""A question in one model's tokens: its chat framing, its grammar, and the room that a row has."""

from batchgen.engine.pages import common_length
from batchgen.grammar import AnswerFormat
from batchgen.model.language_model import LanguageModel
from batchgen.prompts.chat import Preamble
from batchgen.prompts.encoder import ConversationEncoder, Encoder, TurnEncoder
from batchgen.prompts.framing import chat_framing, plain_framing


class CompiledQuestion:
    def __init__(
        self, model: LanguageModel, form: AnswerFormat, preamble: Preamble, max_tokens: int, thinking: int
    ) -> None:
        tokenizer = model.tokenizer
        if preamble.chat and model.chat_template:
            framing = chat_framing(
                tokenizer, model.chat_template, model.special_tokens, thinking, model.today
            )
        else:
            framing = plain_framing(tokenizer, verbatim=not preamble.chat)
        layout = framing.continuing if preamble.conversation and preamble.continues else framing.layout
        kind = ConversationEncoder if preamble.conversation else TurnEncoder
        self.encoder: Encoder = kind(tokenizer, layout, preamble.messages(), framing.leading)
        self.shared = self.encoder.shared  # the tokens that every prompt starts with
        if preamble.row_examples:
            first, second = self.encoder.encode(['[["user", "a"]]', '[["user", "1"]]'])
            self.shared = first[: max(0, common_length(first, second) - 1)]
        self.constraint = form.compile(model.vocabulary, max_tokens=max_tokens, thinking=framing.thinking)
        # A generous budget must not crowd out the prompt: a long row gets what the context has left.
        self.room = model.config.context_length - self.constraint.thinking_tokens
        self.prompt_limit = self.room - max(self.constraint.min_tokens, min(max_tokens, self.room // 4))
        self.most_output = max_tokens + self.constraint.thinking_tokens
