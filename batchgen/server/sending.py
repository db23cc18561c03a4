"""Gets one request through: waits its turn, tries again after faults, and decides whose fault one is."""

import logging
import time
from dataclasses import replace
from itertools import count

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.job.sections import ModelSpec
from batchgen.prompts.rough import rough_count
from batchgen.server.client import Client, ServerReply
from batchgen.server.failures import (
    Broken,
    Denied,
    Failure,
    NoQuota,
    NotFound,
    Overloaded,
    Refused,
    Unreachable,
)
from batchgen.server.pacing import Pacer
from batchgen.server.pictures import content_tokens
from batchgen.server.requests import Body

log = logging.getLogger(__name__)

FIRST_CONTACT_SECONDS = 3.0
PATIENCE_SECONDS = 45.0
OVERLOAD_PATIENCE_SECONDS = 120.0  # a rate limit may take a minute to lift
MOST_FAULTS = 8  # of one prompt, before it is suspected
_TELL_AFTER_SECONDS = 5.0
_TURN_TOKENS = 4
_SAVED = "Finished answers are saved"


class BreaksServer(Refused):
    """The server fails on this prompt, though it answers another."""


def prompt_tokens(body: Body) -> int:
    """An estimate."""
    return sum(content_tokens(message["content"]) + _TURN_TOKENS for message in body["messages"])


class Sender:
    """The tasks that send share one."""

    def __init__(self, spec: ModelSpec, pacer: Pacer, client: Client) -> None:
        self._spec = spec
        self._pacer = pacer
        self._client = client
        self._has_heard = False  # anything at all, from the address
        self._told_at = float("-inf")

    async def send(self, body: Body, control: Body | None = None) -> ServerReply:
        """Raises `Refused` for a fault of this request, and a `BatchgenError` for one that ends the run.

        `control` is a request that any working server answers. If this one fails before and after it,
        the prompt is the cause.
        """
        faults, server_works = 0, False
        for failures in count(1):
            try:
                return await self._once(body)
            except (Broken, Overloaded, Unreachable) as failure:
                if server_works and isinstance(failure, Broken):
                    raise BreaksServer(str(failure)) from None
                faults += isinstance(failure, Broken)
                suspect = faults >= MOST_FAULTS or self._pacer.failing_seconds > PATIENCE_SECONDS
                server_works = bool(control and faults and suspect and await self._answers(control))
                self._check_patience(failure)
                await self._pacer.back_off(failures)
        raise AssertionError

    async def _answers(self, body: Body) -> bool:
        try:
            await self._once(body)
        except Failure:
            return False
        return True

    async def _once(self, body: Body) -> ServerReply:
        estimate = prompt_tokens(body)
        budget = body.get("max_tokens") or body["max_completion_tokens"]
        async with self._pacer.turn(estimate + budget) as turn:
            try:
                reply = await self._client.complete(body)
            except Failure as failure:
                self._has_heard |= not isinstance(failure, Unreachable)
                await self._stop_for(failure)
                raise
            self._has_heard = True
            used = reply.prompt_tokens or estimate, reply.output_tokens or rough_count(reply.text)
            turn.tokens, turn.cost = sum(used), self._spec.price.of(*used) if self._spec.price else 0.0
        return replace(reply, output_tokens=used[1])

    async def _stop_for(self, failure: Failure) -> None:
        """Raises when no request can succeed until somebody acts. Those that wait are never sent."""
        if not isinstance(failure, NoQuota | Denied | NotFound):
            return
        self._pacer.stop()
        spec = self._spec
        if isinstance(failure, NoQuota):
            raise BatchgenError(
                f"The quota at {spec.server} is used up ({failure}). {_SAVED}: add to it, and run again."
            ) from None
        if isinstance(failure, Denied) and spec.api_key_env:
            problem = f"refuses the key in {spec.api_key_env} ({failure}). Check it, and what it may use."
        elif isinstance(failure, Denied):
            problem = f"wants a key ({failure}). Put it in a variable, and name that in `model.api_key_env`."
        elif (names := await self._client.model_names()) is not None or spec.name in str(failure):
            known = f" It has {', '.join(names[:10])}{', ...' * (len(names) > 10)}." if names else ""
            problem = f"has no chat model `{spec.name}` ({failure}). Check `model.name`.{known}"
        else:
            problem = f"gives {failure}. Check `model.server`, which usually ends in /v1."
        raise JobError(f"The server at {spec.server} {problem}") from None

    def _check_patience(self, failure: Failure) -> None:
        server, failing = self._spec.server, self._pacer.failing_seconds
        if not self._has_heard and failing > FIRST_CONTACT_SECONDS:
            raise BatchgenError(
                f"Cannot reach the server at {server}: {failure}. Start it, or correct `model.server`."
            ) from None
        patience = OVERLOAD_PATIENCE_SECONDS if isinstance(failure, Overloaded) else PATIENCE_SECONDS
        if failing > patience or (failure.wait or 0) > OVERLOAD_PATIENCE_SECONDS:
            state = (
                f"has failed for {failing:.0f} s"
                if failing > patience
                else f"asks for a wait of {failure.wait:,.0f} s"
            )
            raise Unfinished(
                f"The server at {server} {state} ({failure}). {_SAVED}: run again to go on."
            ) from None
        if failing > _TELL_AFTER_SECONDS and time.monotonic() - self._told_at > PATIENCE_SECONDS:
            self._told_at = time.monotonic()
            log.warning("The server at %s is not answering (%s). Trying again.", server, failure)
