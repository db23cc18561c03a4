"""The Answerer that runs the model on this machine's engine."""

import json
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from batchgen.answering.answerer import WINDOW_PROMPTS, Answered, Prompt, windows
from batchgen.answering.confidence import field_confidences
from batchgen.answering.pictures import picture_failure, with_pictures
from batchgen.engine.pages import Tokens, as_tokens
from batchgen.engine.request import Completion, Request, Sampling
from batchgen.grammar import AnswerGuide
from batchgen.model.language_model import local
from batchgen.questions.priors import Corrector
from batchgen.questions.question import Question
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Usage

if TYPE_CHECKING:
    from batchgen.engine.core import Engine

RETRY_TEMPERATURE = 1.0

Tokenized = tuple[Prompt, Tokens]
_Held = TypeVar("_Held", Tokens, list[int])


class LocalAnswerer:
    """Another thread tokenizes prompts during the steps before they are needed.

    `admit` may hold a prompt back, and with it those behind it, until a later step.
    """

    def __init__(
        self,
        start: Callable[[], "Engine"],
        usage: Usage,
        admit: Callable[[Prompt, Sequence[int]], bool] = lambda prompt, tokens: True,
    ) -> None:
        self._start = start
        self._usage = usage
        self._admit = admit
        self._engine: Engine | None = None
        self._thread = ThreadPoolExecutor(1, "batchgen-tokenizer")
        self._ahead: deque[tuple[list[Prompt], Future[list[Tokenized]]]] = deque()  # behind the backlog
        self._most_ahead = 1  # windows of prompts, as many as one step has ever made room for
        self._backlog: deque[Tokenized] = deque()
        self._requests: dict[Request, tuple[Prompt, AnswerGuide]] = {}

    @property
    def hungry(self) -> bool:
        if self._engine is None or len(self._ahead) < self._most_ahead:
            return True
        return not self._backlog and self._engine.hungry

    @property
    def busy(self) -> bool:
        return bool(self._ahead or self._backlog or self._requests)

    @property
    def waiting(self) -> int:
        """How many of its prompts the model has not begun."""
        held = len(self._backlog) + sum(len(window) for window, _ in self._ahead)
        return held + (self._engine.num_waiting if self._engine else 0)

    def submit(self, prompts: Sequence[Prompt]) -> None:
        # A later attempt goes first, while its prefix is in the cache.
        self._backlog.extendleft(_tokenized([prompt for prompt in prompts if prompt.attempt], as_tokens))
        for window in windows(prompt for prompt in prompts if not prompt.attempt):
            self._ahead.append((window, self._thread.submit(_tokenized, window, as_tokens)))
        self._fill(self._most_ahead)

    def step(self) -> list[Answered]:
        if self._engine is None:
            return []
        self._fill(0)
        usage, totals = self._usage, self._engine.totals
        before = replace(totals)
        completions = self._engine.step()
        if completions and self._engine.stands_idle:  # a GPU can work while they are validated
            self._fill(0)
            self._engine.begin_step()
        finished = [self._finish(completion) for completion in completions]
        for question in {each.prompt.question for each in finished}:
            local(question.model).check_not_overwritten()
        usage.computed_tokens += totals.computed_tokens - before.computed_tokens
        usage.drafted_tokens += totals.drafted_tokens - before.drafted_tokens
        usage.accepted_tokens += totals.accepted_tokens - before.accepted_tokens
        self._most_ahead = max(self._most_ahead, -(-len(finished) // WINDOW_PROMPTS))
        self._fill(self._most_ahead)
        return finished

    def cancel(self) -> None:
        self._engine = None
        self._thread.shutdown(cancel_futures=True)
        self._thread = ThreadPoolExecutor(1, "batchgen-tokenizer")  # it starts with its first task
        self._ahead.clear()
        self._backlog.clear()
        self._requests.clear()

    def withdraw(self, keys: Collection[bytes]) -> list[Prompt]:
        """Gives up those of the prompts with these keys that the model has not begun."""
        while self._ahead:
            self._backlog += self._ahead.popleft()[1].result()
        named = {request for request, (prompt, _) in self._requests.items() if prompt.key in keys}
        dropped = self._engine.withdraw(named) if self._engine else []
        prompts = [self._requests.pop(request)[0] for request in dropped]
        prompts += [prompt for prompt, _ in self._backlog if prompt.key in keys]
        self._backlog = deque(entry for entry in self._backlog if entry[0].key not in keys)
        self._fill(0)
        return prompts

    def _fill(self, spared: int) -> None:
        """Gives the engine what it can use, except the last `spared` windows, which may not be ready."""
        while self._backlog or self._ahead:
            self._engine = self._engine or self._start()
            if not self._engine.hungry or not (self._backlog or len(self._ahead) > spared):
                return
            if not self._backlog:
                self._backlog += self._ahead.popleft()[1].result()
            if not self._admit(*self._backlog[0]):
                return
            prompt, tokens = self._backlog.popleft()
            request, guide = engine_request(prompt, tokens)
            self._engine.submit(request := with_pictures(self._engine, prompt, request))
            self._requests[request] = prompt, guide

    def _finish(self, completion: Completion) -> Answered:
        prompt, guide = self._requests.pop(completion.request)
        usage = Usage() if prompt.wants_odds else self._usage  # calibration's answers are not the job's
        question, prompt_tokens = prompt.question, len(completion.request.prompt)
        usage.output_tokens += len(completion.tokens)
        usage.forced_tokens += completion.num_forced
        if completion.error:  # the machine's limit and not the row's fault, so the next run tries again
            return Answered(prompt, StoredAnswer.failure(prompt.key, completion.error, transient=True))
        if failure := picture_failure(prompt, completion.request):
            return Answered(prompt, failure)
        usage.generated += 1
        usage.shared_tokens += completion.num_shared
        usage.prompt_tokens += prompt_tokens
        answer = guide.answer()
        stored = StoredAnswer(
            *(prompt.key, answer.status, answer.text, answer.error, answer.filled, answer.thinking),
            confidence=field_confidences(question, completion, answer) if question.spec.confidence else None,
            prompt_tokens=prompt_tokens,
            output_tokens=len(completion.tokens),
        )
        odds = _corrector(question).odds(completion) if prompt.wants_odds else ()
        return Answered(prompt, stored, answer.retryable, odds)


def tokenize(prompts: Iterable[Prompt]) -> Iterator[tuple[Prompt, list[int]]]:
    """As lists, since the ids that stand in for a server's tokens fit no array."""
    for window in windows(prompts):
        yield from _tokenized(window, list)


def _tokenized(
    prompts: Sequence[Prompt], hold: Callable[[Iterable[int]], _Held]
) -> list[tuple[Prompt, _Held]]:
    texts: dict[Question, dict[str, None]] = {}
    for prompt in prompts:
        texts.setdefault(prompt.question, {})[prompt.text] = None
    tokens = {}
    for question, distinct in texts.items():
        encoder = question.compiled.encoder
        shared, own = hold(encoder.shared), encoder.encode_own(list(distinct))
        tokens[question] = {text: shared + hold(ids) for text, ids in zip(distinct, own, strict=True)}
    return [(prompt, tokens[prompt.question][prompt.text]) for prompt in prompts]


def engine_request(prompt: Prompt, tokens: Sequence[int]) -> tuple[Request, AnswerGuide]:
    question, sampling = prompt.question, prompt.question.sampling
    constraint, tokens = question.compiled.constraint, tokens or [local(question.model).start_token]
    was_told = False
    if rejection := prompt.rejection:
        shown = question.compiled.encoder.encode_with(prompt.text, rejection.answer, rejection.reply)
        if was_told := len(shown) <= question.compiled.prompt_limit:
            tokens = shown
    budget = min(question.max_tokens, question.compiled.room - len(tokens))
    if prompt.attempt > was_told:  # a model that has heard the reason first gets to give its best answer
        temperature = max(sampling.temperature, RETRY_TEMPERATURE)
        sampling = Sampling(temperature, seed=sampling.seed, attempt=prompt.attempt)
    if prompt.sample and question.sampling.temperature:
        sampling = replace(sampling, sample=prompt.sample)
    guide = constraint.start(budget, _own_words(prompt), prompt.drawn_from)
    steering = _corrector(question) if question.priors else None
    record = question.spec.confidence or prompt.wants_odds
    return Request(tokens, guide, budget + constraint.thinking_tokens, sampling, steering, record), guide


def _own_words(prompt: Prompt) -> str:
    """The row's text as the model reads it. A conversation is stored as JSON, with escapes of its own."""
    if not prompt.question.preamble.conversation:
        return prompt.text
    return "\n".join(content for _, content in json.loads(prompt.text))


def _corrector(question: Question) -> Corrector:
    return Corrector(question.format, question.priors or {})
