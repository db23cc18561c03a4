"""Gets one prompt's reply, in the tightest form that the server takes. It runs on the loop that sends."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from batchgen.answering.answerer import Prompt
from batchgen.errors import BadPicture, BatchgenError, JobError, Unfinished
from batchgen.job.sections import ModelSpec
from batchgen.prompts.chat import Message
from batchgen.server.client import ServerReply
from batchgen.server.constraints import RequestForm
from batchgen.server.cuts import CutDetector
from batchgen.server.failures import Refused, TooLong
from batchgen.server.pacing import Pacer
from batchgen.server.pictures import with_words
from batchgen.server.requests import Body, Dialect, control_message, messages_of, without_row
from batchgen.server.sending import BreaksServer, Sender, prompt_tokens

MOST_BREAKING = 16  # prompts in a row. So many say more about the server than about themselves
_SHORTEN = "Give the server a longer context, or set `model.context_length` and `on_overflow: truncate`"


@dataclass(frozen=True)
class Replied:
    reply: ServerReply  # it has both counts of tokens
    constraint: RequestForm


@dataclass(frozen=True)
class Unanswered:
    """The server answers other prompts, but not this one."""

    reason: str
    transient: bool = True  # whether another server, or this one later, may answer it


class Asker:
    """The tasks that send share one."""

    def __init__(self, spec: ModelSpec, dialect: Dialect, pacer: Pacer, sender: Sender) -> None:
        self._spec = spec
        self._dialect = dialect
        self._pacer = pacer
        self._sender = sender
        self._cuts = CutDetector()
        self._breaking = 0

    async def ask(self, prompt: Prompt) -> Replied | Unanswered:
        """Raises `SendingStopped`, or a `BatchgenError` that ends the run."""
        try:
            return await self._ask(prompt)
        except BadPicture as problem:
            return Unanswered(f"the picture {problem}", problem.transient)

    async def _ask(self, prompt: Prompt) -> Replied | Unanswered:
        try:
            reply, constraint, body = await self._negotiate(prompt, await _made(messages_of, prompt))
        except TooLong as refusal:
            if prompt.rejection:  # the reason may be all that did not fit
                return await self.ask(replace(prompt, rejection=None))
            return await self._unanswered(prompt, refusal)
        except Refused as refusal:
            return await self._unanswered(prompt, refusal)
        self._breaking, estimate, counted = 0, prompt_tokens(body), reply.prompt_tokens
        if counted and await self._cuts.was_cut(counted, estimate, self._longer(body)):
            return Unanswered(f"the server cut the prompt to {counted:,} tokens, in silence. {_SHORTEN}")
        return Replied(replace(reply, prompt_tokens=counted or estimate), constraint)

    async def _negotiate(
        self, prompt: Prompt, messages: list[Message]
    ) -> tuple[ServerReply, RequestForm, Body]:
        """A constraint is given up only when the same prompt is taken without it."""
        dialect, form = self._dialect, prompt.question.format
        left, first_refusal = list(dialect.constraints(prompt)), None
        while True:
            body = dialect.body(prompt, messages, left[0])
            general = dialect.body(prompt, messages, left[-1]) if left[0].per_row else body
            control = dialect.with_budget(general | {"messages": [control_message(prompt)]}, 16)
            try:
                reply = await self._sender.send(body, control)
            except (TooLong, BreaksServer):
                raise
            except Refused as refusal:
                if dialect.learn(prompt, body, refusal):
                    continue
                if len(left) == 1:
                    raise
                left, first_refusal = left[1:], first_refusal or refusal
            else:
                dialect.keep(form, left[0], first_refusal)
                return reply, left[0], body

    async def _unanswered(self, prompt: Prompt, refusal: Refused) -> Unanswered:
        """The row gets an error only if the server takes the same request without the row's text."""
        server = self._spec.server
        if isinstance(refusal, BreaksServer):
            self._breaking += 1
            if self._breaking >= MOST_BREAKING:
                raise Unfinished(
                    f"The server at {server} failed on {MOST_BREAKING} prompts in a row ({refusal}). "
                    "Finished answers are saved: run again to go on."
                )
            return Unanswered(f"the server fails on this prompt ({refusal})")
        is_long = isinstance(refusal, TooLong)
        try:
            if not (is_long and self._pacer.has_succeeded):
                await self._negotiate(prompt, await _made(without_row, prompt))
        except Refused as general:
            kind = BatchgenError if self._pacer.has_succeeded else JobError
            advice = " Lower `max_tokens`, or shorten `system` and `examples`." * isinstance(general, TooLong)
            if not advice and prompt.question.pictures(prompt.text):
                advice = " The prompt has `image()`, so check that this model sees pictures."
            raise kind(
                f"The server at {server} refuses this job's requests for `{self._spec.name}`, whatever the "
                f"row: {general}.{advice}"
            ) from None
        if is_long:
            return Unanswered(f"the prompt is too long for the server ({refusal}). {_SHORTEN}")
        return Unanswered(f"the server refuses this prompt ({refusal})")

    def _longer(self, body: Body) -> Callable[[], Awaitable[int | None]]:
        async def count() -> int | None:
            *earlier, last = body["messages"]
            messages = [*earlier, with_words(last, CutDetector.ADDED_WORDS)]
            try:
                longer = self._dialect.with_budget(body | {"messages": messages}, 1)
                return (await self._sender.send(longer)).prompt_tokens
            except Refused:  # so it is not a server that cuts
                return None

        return count


async def _made(messages: Callable[[Prompt], list[Message]], prompt: Prompt) -> list[Message]:
    """Reading and decoding pictures would hold up the loop."""
    return (
        await asyncio.to_thread(messages, prompt) if prompt.question.preamble.pictures else messages(prompt)
    )
