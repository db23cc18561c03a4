"""One kind of request to a model: everything that decides an answer, except the row's own text."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgen.engine.request import Request, Sampling
from batchgen.engine.settings import Precision
from batchgen.grammar import AnswerFormat, AnswerGuide
from batchgen.job.spec import QuestionSpec
from batchgen.model.language_model import LanguageModel
from batchgen.prompts.chat import Message
from batchgen.prompts.encoder import ConversationEncoder, Encoder, TurnEncoder
from batchgen.prompts.framing import chat_framing, plain_framing
from batchgen.questions.priors import Corrector, Priors

# Raise this when the same job and model would give a row other prompt tokens than before.
PROMPT_VERSION = 1
RETRY_TEMPERATURE = 1.0


@dataclass(frozen=True)
class Preamble:
    """What comes before a row's text. With `conversation`, that text is a JSON list of turns."""

    system: str = ""
    examples: tuple[tuple[str, str], ...] = ()
    chat: bool = True
    conversation: bool = False

    def messages(self) -> list[Message]:
        turns = [("system", self.system)] if self.system else []
        for asked, answered in self.examples:
            turns += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in turns]


class Question:
    def __init__(
        self,
        model: LanguageModel,
        precision: Precision,
        answer_format: AnswerFormat,
        spec: QuestionSpec,
        preamble: Preamble,
    ) -> None:
        tokenizer = model.tokenizer
        if preamble.chat and model.chat_template:
            framing = chat_framing(
                tokenizer, model.chat_template, model.special_tokens, spec.thinking, model.today
            )
        else:
            framing = plain_framing(tokenizer, verbatim=not preamble.chat)
        self.model = model
        self.format = answer_format
        self.spec = spec
        self.preamble = preamble
        self.priors: Priors | None = None
        self.encoder: Encoder = (
            ConversationEncoder(tokenizer, framing.layout, preamble.system, framing.leading)
            if preamble.conversation
            else TurnEncoder(tokenizer, framing.layout, preamble.messages(), framing.leading)
        )
        self.constraint = answer_format.compile(
            model.vocabulary, max_tokens=spec.max_tokens, thinking=framing.thinking
        )
        self.sampling = (
            Sampling(spec.temperature, spec.top_p, spec.top_k, spec.seed)
            if spec.temperature
            else Sampling(seed=spec.seed)
        )

        # A generous budget must not crowd out the prompt: a long row gets what the context has left.
        self._room = model.config.context_length - self.constraint.thinking_tokens
        reserve = max(self.constraint.min_tokens, min(self.constraint.max_tokens, self._room // 4))
        self.prompt_limit = self._room - reserve
        self.most_output = self.constraint.max_tokens + self.constraint.thinking_tokens

        sampling = self.sampling
        decisive = [
            [PROMPT_VERSION, model.identity, str(precision)],
            [preamble.system, preamble.examples, preamble.chat, preamble.conversation],
            [answer_format.fingerprint, self.constraint.max_tokens, spec.thinking],
            [spec.confidence, spec.calibrate],
            [float(sampling.temperature), float(sampling.top_p), sampling.top_k, sampling.seed],
        ]
        self.fingerprint = hashlib.sha256(json.dumps(decisive).encode()).digest()

    @property
    def needs_priors(self) -> bool:
        return self.spec.calibrate and self.priors is None

    @property
    def corrector(self) -> Corrector:
        return Corrector(self.format, self.constraint, self.priors or {})

    def with_priors(self, priors: Priors) -> "Question":
        assert self.priors is None
        twin = copy.copy(self)
        twin.priors = priors
        twin.fingerprint = hashlib.sha256(
            self.fingerprint + json.dumps(priors, sort_keys=True).encode()
        ).digest()
        return twin

    def key(self, text: str, sample: int = 0) -> bytes:
        """The answer's name in the store. Greedy samples are all alike, so they share one."""
        number = sample if self.sampling.temperature else 0
        return hashlib.sha256(self.fingerprint + number.to_bytes(4) + text.encode()).digest()[:16]

    def failure_key(self, evidence: str) -> bytes:
        """For a row that fails before it has a prompt. No sample has this number, so no answer this key."""
        data = evidence.encode(errors="replace")
        return hashlib.sha256(self.fingerprint + b"\xff" * 4 + data).digest()[:16]

    def request(self, prompt: Sequence[int], sample: int, attempt: int = 0) -> tuple[Request, AnswerGuide]:
        """Later attempts follow an answer that failed a check, so they must be free to differ from it."""
        prompt = prompt or [self.model.start_token]
        budget = min(self.constraint.max_tokens, self._room - len(prompt))
        sampling = self.sampling
        if attempt:
            temperature = max(sampling.temperature, RETRY_TEMPERATURE)
            sampling = Sampling(temperature, seed=sampling.seed, attempt=attempt)
        if sample and self.sampling.temperature:
            sampling = replace(sampling, sample=sample)
        guide = self.constraint.start(budget)
        most, steering = budget + self.constraint.thinking_tokens, self.corrector if self.priors else None
        return Request(prompt, guide, most, sampling, steering, self.spec.confidence), guide
