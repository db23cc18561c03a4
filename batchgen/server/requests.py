"""A prompt as the body of a chat request, in the dialect that the server has shown itself to speak."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from batchgen.answering.answerer import Prompt
from batchgen.answering.local import RETRY_TEMPERATURE
from batchgen.grammar import AnswerFormat
from batchgen.job.sections import ModelSpec
from batchgen.prompts.chat import Message
from batchgen.questions.question import Question
from batchgen.server.constraints import RequestForm, constraints, of_row
from batchgen.server.failures import Refused
from batchgen.server.pictures import with_blank_picture, with_parts

log = logging.getLogger(__name__)

Body = dict[str, Any]

_CONTROL = {"role": "user", "content": "Reply with an empty JSON object."}
_WRAPPER_TOKENS = 8
_TOP_TOKENS = 20  # OpenAI's and vLLM's limit
_DISPENSABLE = re.compile(r"\b(top_logprobs|logprobs|temperature|seed)\b")


def messages_of(prompt: Prompt) -> list[Message]:
    """Raises BadPicture."""
    question, preamble = prompt.question, prompt.question.preamble
    turns = json.loads(prompt.text) if preamble.conversation else [("user", prompt.text)]
    own: list[Message] = [{"role": role, "content": content} for role, content in turns]
    messages = _shown(question, own if own[0]["role"] == "system" else preamble.messages() + own)
    if rejection := prompt.rejection:
        messages += [
            {"role": "assistant", "content": rejection.answer},
            {"role": "user", "content": rejection.reply},
        ]
    return messages


def control_message(prompt: Prompt) -> Message:
    """What any working server answers. It has a picture if the prompt does, as a model may see none."""
    return with_blank_picture(_CONTROL) if prompt.question.pictures(prompt.text) else _CONTROL


def without_row(prompt: Prompt) -> list[Message]:
    """Raises BadPicture."""
    return [*_shown(prompt.question, prompt.question.preamble.messages()), control_message(prompt)]


def _shown(question: Question, messages: list[Message]) -> list[Message]:
    return [with_parts(each, question.shelf) for each in messages] if question.preamble.pictures else messages


def own_choices(prompt: Prompt) -> Sequence[str]:
    """Empty unless the job has `choices: {column}`."""
    column = prompt.question.format.listed
    return () if column is None else (prompt.drawn_from or {}).get(column, ())


class Dialect:
    """Learns from the server's refusals."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._budget_key = "max_tokens"  # Ollama would ignore the newer name, where OpenAI refuses this one
        self._dropped: set[str] = set()
        self._constraints: WeakKeyDictionary[AnswerFormat, Sequence[RequestForm]] = WeakKeyDictionary()

    def constraints(self, prompt: Prompt) -> Sequence[RequestForm]:
        """Those to try, in order. Once the server has taken one that suits all rows, it is the only one."""
        form = prompt.question.format
        if form not in self._constraints:
            self._constraints[form] = constraints(form)
        known = self._constraints[form]
        return of_row(own_choices(prompt)) if known[0].per_row else known

    def keep(self, form: AnswerFormat, taken: RequestForm, refusal: Refused | None) -> None:
        if len(self._constraints[form]) == 1:  # it is settled, whatever one row's choices needed
            return
        if refusal:
            log.warning(
                "The server refuses the answer's exact form (%s), so it is asked with %s. "
                "Every answer is still checked here.",
                *(refusal, taken.name),
            )
        self._constraints[form] = [taken]

    def body(self, prompt: Prompt, messages: Sequence[Message], constraint: RequestForm) -> Body:
        question, sampling = prompt.question, prompt.question.sampling
        body: Body = {"model": self._spec.name, "messages": messages, "temperature": sampling.temperature}
        if prompt.attempt > bool(prompt.rejection):  # as on our own engine
            body["temperature"] = max(sampling.temperature, RETRY_TEMPERATURE)
        body[self._budget_key] = question.max_tokens + _WRAPPER_TOKENS * constraint.wraps
        if body["temperature"]:
            drawn = hashlib.sha256(prompt.key + prompt.attempt.to_bytes(4)).digest()
            body["seed"] = int.from_bytes(drawn[:4]) >> 1  # the key covers the job's seed and the sample
        if sampling.temperature and sampling.top_p < 1:
            body["top_p"] = sampling.top_p
        if question.spec.confidence:
            body |= {"logprobs": True} | ({"top_logprobs": _TOP_TOKENS} if constraint.labels else {})
        kept = {key: value for key, value in body.items() if key not in self._dropped}
        return kept | constraint.body | self._spec.extra_body

    def with_budget(self, body: Body, tokens: int) -> Body:
        return body | {self._budget_key: tokens}

    def learn(self, prompt: Prompt, body: Body, refusal: Refused) -> bool:
        """Whether the refusal names a part of `body` that later ones go without."""
        if "max_completion_tokens" in str(refusal) and "max_tokens" in body:
            self._budget_key = "max_completion_tokens"
            return "max_tokens" not in self._spec.extra_body
        needed = {*self._spec.extra_body, *["temperature"] * bool(prompt.question.spec.temperature)}
        named = [key for key in _DISPENSABLE.findall(str(refusal)) if key in body and key not in needed]
        if named and named[0] not in self._dropped:
            log.warning("The server refuses `%s`, so requests go without it.", named[0])
            self._dropped |= {named[0], "top_logprobs"} if named[0] == "logprobs" else {named[0]}
        return bool(named)
