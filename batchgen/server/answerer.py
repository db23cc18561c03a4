"""The Answerer that has a server write each answer, and checks it here."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from batchgen.answering.answerer import Answered, Prompt
from batchgen.answering.retries import ATTEMPTS
from batchgen.errors import Unfinished
from batchgen.grammar import Answer
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.job.sections import ModelSpec
from batchgen.questions.checks import Rejection
from batchgen.server.asking import Replied, Unanswered
from batchgen.server.client import UNREADABLE, ServerReply
from batchgen.server.confidence import field_confidences
from batchgen.server.loop import SendingLoop
from batchgen.server.reading import read_answer, with_exact_quotes
from batchgen.server.requests import Dialect, own_choices
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Summary
from batchgen.text.amounts import show_amount

log = logging.getLogger(__name__)

_STEP_SECONDS = 0.1
_GATHER_SECONDS = 0.01  # so that a step brings several answers, and leaves the interpreter to the loop
_LAST_ANSWERS_SECONDS = 5.0  # how long a failure waits for the requests in flight, which are paid for
_LEAST_WAITING = 256
_SPOILT = {
    "repetition": "the server stopped an answer that repeated itself",
    UNREADABLE: "the server could not read what its model wrote",
}


class ServerAnswerer:
    def __init__(self, spec: ModelSpec, summary: Summary, on_started: Callable[[], None]) -> None:
        self._spec = spec
        self._summary = summary
        self._on_started = on_started
        self._dialect = Dialect(spec)
        self._sending: SendingLoop | None = None
        self._held = 0
        self._spent = 0.0  # as far as the summary has it
        self._give_up_at: float | None = None
        self._invalid: dict[bytes, Rejection] = {}  # answers that are about to be asked for again
        self._warned: set[str] = set()

    @property
    def hungry(self) -> bool:
        return not self._sending or self._sending.waiting < max(_LEAST_WAITING, 2 * self._spec.concurrency)

    @property
    def busy(self) -> bool:
        return self._held > 0

    def submit(self, prompts: Sequence[Prompt]) -> None:
        if prompts and self._sending is None:
            self._spent = self._summary.cost or 0.0
            self._sending = SendingLoop(self._spec, self._dialect, self._spent)
            self._summary.kernels = "server"
            self._on_started()
        if self._sending:
            self._held += len(prompts)
            self._sending.add(list(map(self._with_reason, prompts)))

    def step(self) -> list[Answered]:
        if (sending := self._sending) is None or not self._held:
            return []
        time.sleep(_GATHER_SECONDS)
        has_stopped = sending.has_stopped  # before their last outcomes are taken
        outcomes = sending.outcomes(_STEP_SECONDS)
        self._held -= len(outcomes)
        if self._spec.price:
            spent = sending.pacer.spent
            self._summary.cost, self._spent = (self._summary.cost or 0.0) + spent - self._spent, spent
        if not outcomes:
            self._raise_if_over(sending, has_stopped)
        return [self._finish(*outcome) for outcome in outcomes]

    def cancel(self) -> None:
        if self._sending:
            self._sending.close()
        self._sending, self._held, self._give_up_at = None, 0, None
        self._invalid.clear()

    def _raise_if_over(self, sending: SendingLoop, has_stopped: bool) -> None:
        if sending.failure:
            self._give_up_at = self._give_up_at or time.monotonic() + _LAST_ANSWERS_SECONDS
            if has_stopped or time.monotonic() > self._give_up_at:
                raise sending.failure
        elif has_stopped:
            raise Unfinished(
                f"The run has cost {show_amount(self._spent)}, which reaches its limit. "
                "Finished answers are saved: run again to go on."
            )

    def _with_reason(self, prompt: Prompt) -> Prompt:
        rejection = self._invalid.pop(prompt.key, None)
        return replace(prompt, rejection=rejection) if rejection and prompt.attempt else prompt

    def _finish(self, prompt: Prompt, outcome: Replied | Unanswered) -> Answered:
        if isinstance(outcome, Unanswered):
            return Answered(
                prompt, StoredAnswer.failure(prompt.key, outcome.reason, transient=outcome.transient)
            )
        question, reply = prompt.question, outcome.reply
        prompt_tokens, output_tokens = reply.prompt_tokens or 0, reply.output_tokens or 0
        summary = self._summary
        summary.generated += 1
        summary.prompt_tokens += prompt_tokens
        summary.shared_tokens += reply.cached_tokens
        summary.output_tokens += output_tokens
        summary.computed_tokens += prompt_tokens - reply.cached_tokens + output_tokens
        self._remark_on(reply, question.spec.confidence)

        answer, confidence = _answer(prompt, outcome), None
        if answer.retryable and prompt.attempt + 1 < ATTEMPTS and reply.text.strip():
            self._invalid[prompt.key] = Rejection(
                reply.text.encode(errors="replace").decode(), str(answer.error)
            )
        if question.spec.confidence:
            confidence = field_confidences(question.format, outcome.constraint, reply.tokens, answer)
        stored = StoredAnswer(
            *(prompt.key, answer.status, answer.text, answer.error, answer.filled, None),
            confidence=confidence,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
        )
        return Answered(replace(prompt, rejection=None), stored, answer.retryable)

    def _remark_on(self, reply: ServerReply, wants_confidence: bool) -> None:
        name, remarks = self._spec.name, []
        if reply.model and name.casefold() not in reply.model.casefold():
            remarks.append(f"The job asks for `{name}`, and the server answers as `{reply.model}`.")
        if wants_confidence and reply.text and not reply.tokens:
            remarks.append("The server gives no log-probabilities, so `_confidence` is NULL.")
        for remark in remarks:
            if remark not in self._warned:
                self._warned.add(remark)
                log.warning("%s", remark)


def _answer(prompt: Prompt, replied: Replied) -> Answer:
    question, reply = prompt.question, replied.reply
    if reply.refusal or reply.finish_reason == "content_filter":
        return Answer("error", None, f"the model refused: {reply.refusal or 'a content filter stopped it'}")
    if reason := _SPOILT.get(reply.finish_reason or ""):
        return Answer("error", None, reason, retryable=True)
    cut_at = question.max_tokens if reply.finish_reason == "length" else None
    answer = read_answer(question.format, reply.text, wrapped=replied.constraint.wraps, cut_at=cut_at)
    if isinstance(question.format, JsonFormat) and (cells := prompt.drawn_from):
        return with_exact_quotes(question.format, answer, cells)
    if answer.text and (choices := own_choices(prompt)) and answer.text not in choices:
        return replace(answer, text=answer.text.strip())
    return answer
