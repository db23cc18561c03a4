"""Feeds prompts to an engine, and turns what comes back into answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from batchgen.answering.confidence import field_confidences
from batchgen.answering.engines import RequestEngine
from batchgen.engine.request import Completion, Request
from batchgen.grammar import AnswerGuide
from batchgen.questions.question import Question
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Usage

ATTEMPTS = 4
_WINDOW_PROMPTS = 256
_WINDOW_CHARACTERS = 1 << 20


@dataclass(frozen=True, slots=True)
class Prompt:
    key: bytes
    question: Question
    text: str
    sample: int = 0
    slots: int = 1  # how many of the output's answers it gives
    failed: bool = False  # it cannot be asked, and `text` is the reason


@dataclass(frozen=True, slots=True)
class Answered:
    prompt: Prompt
    answer: StoredAnswer


@dataclass(frozen=True, slots=True)
class _Attempt:
    prompt: Prompt
    guide: AnswerGuide
    number: int


class Generation:
    """The engine starts at the first prompt that needs it."""

    def __init__(self, start: Callable[[], RequestEngine], usage: Usage) -> None:
        self._start = start
        self._usage = usage
        self._attempts: dict[Request, _Attempt] = {}

    @cached_property
    def engine(self) -> RequestEngine:
        return self._start()

    def steps(self, prompts: Iterable[Prompt]) -> Iterator[list[Answered]]:
        """Yields after every step, with or without answers, so that the caller can save, report and stop."""
        for window in _windows(prompts):
            if failed := [_failure(prompt, prompt.text) for prompt in window if prompt.failed]:
                yield failed
            for prompt, tokens in tokenize([prompt for prompt in window if not prompt.failed]):
                while self._attempts and not self.engine.hungry:
                    yield self._step()
                self._submit(prompt, *prompt.question.request(tokens, prompt.sample), number=0)
        while self._attempts:
            yield self._step()

    def cancel(self) -> None:
        """Forget the prompts of an iteration that was left part-way, so that another can begin."""
        if "engine" in vars(self):
            self.engine.cancel()
        self._attempts.clear()

    def _submit(self, prompt: Prompt, request: Request, guide: AnswerGuide, number: int) -> None:
        self.engine.submit(request)
        self._attempts[request] = _Attempt(prompt, guide, number)

    def _step(self) -> list[Answered]:
        completions = counted_step(self.engine, self._usage)
        return [answered for completion in completions if (answered := self._finish(completion))]

    def _finish(self, completion: Completion) -> Answered | None:
        attempt, usage = self._attempts.pop(completion.request), self._usage
        prompt = attempt.prompt
        usage.output_tokens += len(completion.tokens)
        usage.forced_tokens += completion.num_forced
        if completion.error:  # the machine's limit and not the row's fault, so the next run tries again
            return _failure(prompt, completion.error, passing=True)
        answer = attempt.guide.answer()
        if answer.retryable and (number := attempt.number + 1) < ATTEMPTS:
            usage.retries += 1
            self._submit(
                prompt, *prompt.question.request(completion.request.prompt, prompt.sample, number), number
            )
            return None
        usage.generated += 1
        usage.shared_tokens += completion.num_shared
        usage.prompt_tokens += len(completion.request.prompt)
        error = f"{answer.error} (after {ATTEMPTS} attempts)" if answer.retryable else answer.error
        stored = StoredAnswer(
            *(prompt.key, answer.status, answer.text, error, answer.filled, answer.thinking),
            confidence=field_confidences(prompt.question, completion, answer)
            if completion.request.record
            else None,
            prompt_tokens=len(completion.request.prompt),
            output_tokens=len(completion.tokens),
        )
        return Answered(prompt, stored)


def counted_step(engine: RequestEngine, usage: Usage) -> list[Completion]:
    before = replace(engine.totals)
    completions, after = engine.step(), engine.totals
    usage.computed_tokens += after.computed_tokens - before.computed_tokens
    usage.drafted_tokens += after.drafted_tokens - before.drafted_tokens
    usage.accepted_tokens += after.accepted_tokens - before.accepted_tokens
    return completions


def tokenize(prompts: Iterable[Prompt]) -> Iterator[tuple[Prompt, list[int]]]:
    for window in _windows(prompts):
        texts: dict[Question, dict[str, None]] = {}
        for prompt in window:
            texts.setdefault(prompt.question, {})[prompt.text] = None
        tokens = {
            question: dict(zip(distinct, question.encoder.encode(list(distinct)), strict=True))
            for question, distinct in texts.items()
        }
        yield from ((prompt, tokens[prompt.question][prompt.text]) for prompt in window)


def _windows(prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
    window: list[Prompt] = []
    characters = 0
    for prompt in prompts:
        window.append(prompt)
        characters += len(prompt.text)
        if len(window) == _WINDOW_PROMPTS or characters > _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window


def _failure(prompt: Prompt, reason: str, *, passing: bool = False) -> Answered:
    return Answered(prompt, StoredAnswer(prompt.key, "error", None, reason, (), None, passing))
