"""One connection to a chat endpoint, through the `openai` client. The key goes no further than this file."""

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
from batchgen.version import __version__

CONNECT_SECONDS = 4.0
UNREADABLE = "unreadable"  # a finish reason of our own
_UNPARSED = "Failed to parse input at pos"  # llama.cpp, about its model's output, such as broken UTF-8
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
    """What all the connections to a server share."""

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


class Client:
    """Its requests raise only `Failure`, whose text never has the key."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._key = endpoint.key
        http = httpx2.Client(verify=endpoint.tls, event_hooks={"request": [self._set_headers]})
        self._client = openai.OpenAI(
            base_url=endpoint.url,
            api_key="unused",
            timeout=httpx2.Timeout(endpoint.timeout, connect=CONNECT_SECONDS),
            max_retries=0,
            http_client=http,
        )

    def close(self) -> None:
        self._client.close()

    def complete(self, body: Mapping[str, Any]) -> ServerReply:
        try:
            # The typed methods would build and check models, at several times the cost of the request.
            response = self._client.post("/chat/completions", body=body, cast_to=httpx2.Response)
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

    def model_names(self) -> list[str] | None:
        """None when the address lists none."""
        with suppress(openai.OpenAIError, ValueError, LookupError, TypeError):
            listed = self._client.get(
                "/models", cast_to=httpx2.Response, options={"timeout": CONNECT_SECONDS}
            )
            return [self._said(each["id"]) for each in listed.json()["data"] or ()]
        return None

    def _set_headers(self, request: httpx2.Request) -> None:
        """They replace the client's own, which it also takes from OPENAI_ORG_ID and other variables."""
        headers = {
            "Host": request.url.netloc.decode(),
            "User-Agent": f"batchgen/{__version__}",
            "Accept": "application/json",
        }
        if request.content:
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(request.content))}
        request.headers = httpx2.Headers(
            headers | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        )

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
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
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
