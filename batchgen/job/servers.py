"""Checks the keys of a job whose model a server runs. No message repeats what may be a secret."""

import re
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from batchgen.text.yamlfile import Location

if TYPE_CHECKING:
    from batchgen.job.spec import Job

_EXAMPLE = "http://127.0.0.1:8080/v1"
_SERVER_KEYS = (
    "api_key_env",
    "concurrency",
    "requests_per_minute",
    "tokens_per_minute",
    "timeout",
    "context_length",
    "price",
    "max_cost",
    "extra_body",
)
_CHECKPOINT_KEYS = ("file", "dtype", "quantize", "adapter", "trust_remote_code", "long_context")
_BEYOND_SERVERS = {
    "calibrate": "changes the odds of each token, which a server does not allow. Remove it.",
    "thinking": "is a budget that a server cannot keep. Raise `max_tokens`, and give the server's own "
    "setting in `model.extra_body`.",
    "top_k": "is not a field of OpenAI's requests. If the server knows it, put it in `model.extra_body`.",
}


def checked_name(name: str) -> str:
    if re.match(r"(?i)https?://((www\.)?huggingface\.co|hf\.co)/", name):
        raise ValueError(
            "is a URL. For a model on the Hub write only OWNER/NAME, and for an endpoint use `server`"
        )
    if re.match(r"(?i)https?://", name):
        raise ValueError(
            f"is a URL. For a model on a server, write `model: {{name: ITS_NAME, server: {_EXAMPLE}}}`"
        )
    return name


def checked_address(address: str) -> str:
    try:
        parts = urlsplit(address)
        is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or not address.isprintable() or " " in address:
        raise ValueError(f"should be a URL, such as {_EXAMPLE}")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("is recorded in the output, so it takes no password or query. Use `api_key_env`")
    return address.rstrip("/").removesuffix("/chat/completions")


def checked_variable(name: str) -> str:
    looks_like_key = len(name) >= 32 and name != name.upper() and any(map(str.isdigit, name))
    if looks_like_key or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("should be the name of a variable, such as MY_KEY, and not the key itself")
    return name


def server_conflict(job: "Job") -> tuple[Location, str] | None:
    """The first key that needs a server and has none, or that a server cannot honour, and why."""
    given = job.model.model_dump(exclude_defaults=True)
    if not job.model.server:
        key = next((key for key in _SERVER_KEYS if key in given), None)
        return (("model", key), "needs `model.server`. Add that, or remove this.") if key else None
    if key := next((key for key in _CHECKPOINT_KEYS if key in given), None):
        return ("model", key), "is for the server to decide. Remove it."
    if job.model.max_cost is not None and job.model.price is None:
        return ("model", "max_cost"), "needs `model.price`, such as {input: 0.15, output: 0.60}."
    if job.cluster:
        return ("cluster",), "runs the model itself. With `model.server`, raise `model.concurrency` instead."
    if not job.chat:
        return ("chat",), "a server always applies its chat template. Remove `chat: false`."
    if job.on_overflow == "truncate" and job.model.context_length is None:
        return ("on_overflow",), "needs `model.context_length`, to know what fits the server."
    if job.split and job.split.tokens is None and job.model.context_length is None:
        return ("split",), "needs `tokens` or `model.context_length`, to know what fits the server."
    for name, spec in {None: job, **job.asked}.items():
        for key, problem in _BEYOND_SERVERS.items():
            if getattr(spec, key):
                return ((key,) if name is None else ("questions", name, key)), problem
    return None
