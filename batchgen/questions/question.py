"""A question's identity: everything that decides an answer, except the row's own text."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property

from batchgen.engine.request import Sampling
from batchgen.engine.settings import Precision
from batchgen.grammar import AnswerFormat
from batchgen.job.sections import QuestionSpec
from batchgen.model.interface import Model
from batchgen.prompts.chat import Preamble
from batchgen.prompts.pictures import Picture, pictures_in
from batchgen.prompts.shelves import MemoryShelf, Shelf
from batchgen.questions.checks import Check
from batchgen.questions.compiled import CompiledQuestion
from batchgen.questions.priors import Priors

# Raise this when the same job and model would give a row other prompt tokens than before.
PROMPT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Question:
    model: Model
    precision: Precision
    format: AnswerFormat
    spec: QuestionSpec
    preamble: Preamble
    priors: Priors | None = None
    check: Check | None = None
    shelf: Shelf = field(default_factory=MemoryShelf)  # has the files of the pictures in its prompts

    @cached_property
    def compiled(self) -> CompiledQuestion:
        """Only what counts tokens or runs the engine needs it. No key depends on it."""
        return CompiledQuestion(self.model, self.format, self.preamble, self.max_tokens, self.spec.thinking)

    @cached_property
    def max_tokens(self) -> int:
        return self.spec.max_tokens or self.model.usual_budget(self.format)

    @cached_property
    def sampling(self) -> Sampling:
        spec = self.spec
        if not spec.temperature:
            return Sampling(seed=spec.seed)
        return Sampling(spec.temperature, spec.top_p, spec.top_k, spec.seed)

    @cached_property
    def fingerprint(self) -> bytes:
        preamble, spec, sampling = self.preamble, self.spec, self.sampling
        decisive = [
            [PROMPT_VERSION, self.model.identity, str(self.precision)],
            [preamble.system, preamble.examples, preamble.chat, preamble.conversation],
            [self.format.fingerprint, self.max_tokens, spec.thinking],
            [spec.confidence, spec.calibrate],
            [float(sampling.temperature), float(sampling.top_p), sampling.top_k, sampling.seed],
            *([self.model.picture_identity()] if preamble.pictures else []),
        ]
        plain = hashlib.sha256(json.dumps(decisive).encode()).digest()
        if self.priors is None:
            return plain
        return hashlib.sha256(plain + json.dumps(self.priors, sort_keys=True).encode()).digest()

    @property
    def needs_priors(self) -> bool:
        return self.spec.calibrate and self.priors is None

    def compile(self) -> CompiledQuestion:
        """For a caller that wants a JobError now, and not at the first row."""
        return self.compiled

    def with_priors(self, priors: Priors) -> "Question":
        return replace(self, priors=priors)

    def pictures(self, text: str) -> list[Picture]:
        """All that the prompt with this text shows, in order."""
        if not self.preamble.pictures:
            return []
        return [
            each
            for turn in (*(asked for asked, _ in self.preamble.examples), text)
            for each in pictures_in(turn)
        ]

    def key(self, text: str, sample: int = 0) -> bytes:
        """The answer's name in the store. Greedy samples are all alike, so they share one."""
        number = sample if self.sampling.temperature else 0
        return hashlib.sha256(self.fingerprint + number.to_bytes(4) + text.encode()).digest()[:16]

    def failure_key(self, evidence: str) -> bytes:
        """For a row that fails before it has a prompt. No sample has this number, so no answer this key."""
        data = evidence.encode(errors="replace")
        return hashlib.sha256(self.fingerprint + b"\xff" * 4 + data).digest()[:16]
