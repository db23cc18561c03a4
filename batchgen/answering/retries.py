"""Wraps any Answerer, and asks again after an answer that is invalid or that a check rejects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgen.answering.answerer import Answered, Answerer, Prompt
from batchgen.prompts.tokenizer import as_plain_text
from batchgen.questions.checks import Rejection
from batchgen.summary import Usage

ATTEMPTS = 4


@dataclass(frozen=True)
class Retrying:
    inner: Answerer
    usage: Usage

    @property
    def hungry(self) -> bool:
        return self.inner.hungry

    @property
    def busy(self) -> bool:
        return self.inner.busy

    def submit(self, prompts: Sequence[Prompt]) -> None:
        self.inner.submit(prompts)

    def step(self) -> list[Answered]:
        finished, again = [], []
        for answered in self.inner.step():
            prompt, answer = answered.prompt, answered.answer
            check = None if prompt.wants_odds else prompt.question.check
            rejection = stray = _not_from_row(prompt, answer.text)
            if check and answer.text is not None and not stray:
                rejection = check(answer.text, prompt.rows)
            if not (rejection or answered.retryable) or prompt.wants_odds:
                finished.append(answered)
            elif prompt.attempt + 1 < ATTEMPTS:
                again.append(replace(prompt, attempt=prompt.attempt + 1, rejection=rejection))
            else:
                error = f"{rejection.error if rejection else answer.error} (after {ATTEMPTS} attempts)"
                failure = replace(answer, status="error", text=None, error=error, filled=(), confidence=None)
                finished.append(Answered(prompt, replace(failure, rejected=None if stray else answer.text)))
        if again:
            self.usage.retries += len(again)
            self.usage.generated -= len(again)  # a prompt counts once, when its last attempt ends
            self.inner.submit(again)
        return finished

    def cancel(self) -> None:
        self.inner.cancel()


def _not_from_row(prompt: Prompt, text: str | None) -> Rejection | None:
    """The cells are part of the key, so unlike a check this need not be asked again of a stored answer."""
    if text is None or (cells := prompt.drawn_from) is None:
        return None
    problem = prompt.question.format.row_problem(text, cells)
    return Rejection(text, as_plain_text(problem)) if problem else None
