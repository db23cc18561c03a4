"""A chat endpoint, through the `openai` client. The key goes no further than this file and its transport."""

import asyncio
import json
import math
import os
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2
import openai

from batchgen.errors import JobError
from batchgen.job.sections import ModelSpec
from batchgen.server.failures import Broken, Failure, NotFound, Strained, Unreachable, from_status
from batchgen.server.transport import CONNECT_SECONDS, Transport
from batchgen.version import __version__

UNREADABLE = "unreadable"  # a finish reason of our own
_UNPARSED = "Failed to parse input at pos"  # llama.cpp, about its model's output, such as broken UTF-8
# Each that is left out is made afresh for every request. None of them reaches the transport.
_OPTIONS: openai.RequestOptions = {
    "headers": {},
    "params": {},
    "max_retries": 0,
    "timeout": None,
    "idempotency_key": "",
}
_MOST_SAID = 400
_SHORTEST_SECRET = 16  # a shorter key may be an ordinary word, which an answer is free to contain


@dataclass(frozen=True, slots=True)
class Token:
    data: bytes
    probability: float
    others: Sequence["Token"] = ()  # the likeliest at its place


@dataclass(frozen=True, slots=True)
class ServerReply:
    text: str
    finish_reason: str | None
    refusal: str | None = None
    model: str = ""
    tokens: Sequence[Token] = ()  # when log-probabilities were asked for and given
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    output_tokens: int | None = None


@dataclass(frozen=True)
class Endpoint:
    """What the job and the environment say of a server."""

    url: str
    timeout: float
    key: str = field(repr=False)
    tls: ssl.SSLContext

    @classmethod
    def of(cls, spec: ModelSpec) -> "Endpoint":
        key = os.environ.get(spec.api_key_env, "").strip() if spec.api_key_env else ""
        if spec.api_key_env and not key:
            raise JobError(f"The variable {spec.api_key_env}, which `model.api_key_env` names, is not set.")
        if not (key.isascii() and key.isprintable()):
            raise JobError(f"The variable {spec.api_key_env} holds characters that no key has. Set it again.")
        return cls(str(spec.server), spec.timeout, key, httpx2.create_ssl_context())


class _OpenAI(openai.AsyncOpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {}  # the transport would drop them


class Client:
    """Its requests raise only `Failure`, whose text never has the key."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._key = endpoint.key
        headers = {
            "User-Agent": f"batchgen/{__version__}",
            "Accept": "application/json",
            "Content-Type": "application/json",
        } | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        http = Transport(endpoint.url, headers, endpoint.timeout, endpoint.tls)
        self._client = _OpenAI(base_url=endpoint.url, api_key="unused", max_retries=0, http_client=http)
        self._completions = f"{endpoint.url}/chat/completions"  # `openai` is slow to join them

    async def aclose(self) -> None:
        await self._client.close()

    async def complete(self, body: Mapping[str, Any]) -> ServerReply:
        try:
            # The typed methods would build and check models, at several times the cost of the request.
            response = await self._client.post(
                self._completions,
                content=json.dumps(body).encode(),
                cast_to=httpx2.Response,
                options=_OPTIONS,
            )
        except openai.APIStatusError as error:
            if error.status_code == 500 and _UNPARSED in str(error.body):
                return ServerReply("", UNREADABLE)
            raise self._failure(error.status_code, error.body, error.response.headers) from None
        except openai.APIConnectionError as error:
            raise self._lost(error.__cause__ or error) from None
        if "html" in response.headers.get("content-type", ""):
            raise NotFound("a web page")
        try:
            return self._reply(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Broken(f"a reply that is no chat completion: {self._said(response.text)}") from None

    async def model_names(self) -> list[str] | None:
        """None when the address lists none."""
        with suppress(openai.OpenAIError, TimeoutError, ValueError, LookupError, TypeError):
            listed = await asyncio.wait_for(
                self._client.get("/models", cast_to=httpx2.Response), CONNECT_SECONDS
            )
            return [self._said(each["id"]) for each in listed.json()["data"] or ()]
        return None

    def _reply(self, body: Any) -> ServerReply:
        if body.get("error"):  # a gateway that had sent its status before the model failed
            code = body["error"].get("code")
            raise self._failure(code if isinstance(code, int) and code >= 400 else 500, body["error"], {})
        choice, usage = body["choices"][0], body.get("usage") or {}
        message, reason = choice["message"], choice.get("finish_reason")
        if reason in ("abort", "error"):
            raise Broken(f"a reply that ends with `{reason}`")
        text = message.get("content") or ""
        text = text if isinstance(text, str) else "".join(part.get("text", "") for part in text)
        return ServerReply(
            text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text,
            reason,
            self._said(message["refusal"]) if message.get("refusal") else None,
            self._said(body.get("model") or ""),
            list(map(_token, (choice.get("logprobs") or {}).get("content") or ())),
            int(usage.get("prompt_tokens") or 0) or None,
            int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
            int(usage.get("completion_tokens") or 0) or None,
        )

    def _failure(self, status: int, body: object, headers: Mapping[str, str]) -> Failure:
        if not isinstance(body, Mapping):
            return from_status(status, self._said(body or ""), "", headers)
        said = self._said(body.get("message") or body.get("detail") or body)
        return from_status(status, said, f"{body.get('code')} {body.get('type')}", headers)

    def _lost(self, error: BaseException) -> Failure:
        said = self._said(str(error) or type(error).__name__)
        if isinstance(error, httpx2.ConnectError | httpx2.ProxyError):
            return Unreachable(said)
        if isinstance(error, httpx2.TimeoutException):
            return Strained("no answer within `model.timeout`")
        return Broken(f"a dropped connection: {said}")

    def _said(self, text: object) -> str:
        hidden = str(text).replace(self._key, "[key]") if self._key else str(text)
        words = "".join(c if c.isprintable() else " " for c in hidden[: 2 * _MOST_SAID]).split()
        return " ".join(words)[:_MOST_SAID].rstrip(".")


def _token(entry: Mapping[str, Any]) -> Token:
    data = bytes(entry["bytes"]) if entry.get("bytes") else entry["token"].encode(errors="replace")
    probability = 0.0 if entry["logprob"] is None else math.exp(min(0.0, entry["logprob"]))
    return Token(data, probability, list(map(_token, entry.get("top_logprobs") or ())))
