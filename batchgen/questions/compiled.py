"""A question in one model's tokens: its chat framing, its grammar, and the room that a row has."""

from batchgen.engine.pages import common_length
from batchgen.grammar import AnswerFormat, Constraint
from batchgen.model.interface import Model
from batchgen.prompts.chat import Preamble
from batchgen.prompts.encoder import ConversationEncoder, Encoder, TurnEncoder
from batchgen.prompts.picture_encoder import PictureEncoder


class CompiledQuestion:
    def __init__(
        self, model: Model, form: AnswerFormat, preamble: Preamble, max_tokens: int, thinking: int
    ) -> None:
        tokenizer, framing = model.tokenizer, model.framing(preamble.chat, thinking)
        layout = framing.continuing if preamble.conversation and preamble.continues else framing.layout
        kind = ConversationEncoder if preamble.conversation else TurnEncoder
        self.encoder: Encoder = kind(tokenizer, layout, preamble.messages(), framing.leading)
        self.shared = self.encoder.shared  # the tokens that every prompt starts with
        if preamble.pictures:
            whole = ConversationEncoder(tokenizer, layout, preamble.messages(), framing.leading)
            self.encoder = PictureEncoder(whole, conversation=preamble.conversation)
        if preamble.row_examples:
            first, second = self.encoder.encode(['[["user", "a"]]', '[["user", "1"]]'])
            self.shared = first[: max(0, common_length(first, second) - 1)]
        self._answer = answer = model.constrain(form, max_tokens, framing.thinking)
        # A generous budget must not crowd out the prompt: a long row gets what the context has left.
        self.room = model.context_length - answer.thinking_tokens
        self.prompt_limit = self.room - max(answer.min_tokens, min(max_tokens, self.room // 4))
        self.most_output = max_tokens + answer.thinking_tokens

    @property
    def constraint(self) -> Constraint:
        """For the engine. A model that a server runs has none."""
        assert isinstance(self._answer, Constraint)
        return self._answer
