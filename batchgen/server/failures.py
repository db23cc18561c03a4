"""What a request's failure means, whichever server words it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time

_NO_QUOTA = re.compile(r"insufficient_quota|credit balance|billing_hard_limit")
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length"
    r"|(prompt|input) is too (long|large)|request too large",
    re.I,
)
_BAD_REQUEST = re.compile(r"schema|grammar|input is not supported", re.I)  # llama.cpp gives these a 500


class Failure(Exception):
    """Its text is what the server or the connection said."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait  # the seconds that the server asked for


class Unreachable(Failure):
    """No connection was made."""


class Overloaded(Failure):
    """A rate limit, or a full queue."""


class Broken(Failure):
    """An error of the server's own, or a connection that was dropped. The prompt may be the cause."""


class Strained(Broken):
    """It ran out of time or of memory, which fewer requests at once may cure."""


class Refused(Failure):
    """The same request will never be taken."""


class TooLong(Refused):
    """The prompt and the budget do not fit the context."""


class Denied(Failure):
    """The key is wrong or missing."""


class NotFound(Failure):
    """The address or the model's name is wrong."""


class NoQuota(Failure):
    """The account's credit is used up."""


def from_status(status: int, said: str, code: str, headers: Mapping[str, str]) -> Failure:
    message, both = f"HTTP {status}: {said}" if said else f"HTTP {status}", f"{code} {said}"
    if status == 402 or _NO_QUOTA.search(both):
        return NoQuota(message)
    if status in (401, 403):
        return Denied(f"HTTP {status}")  # servers quote a part of the key
    if status < 400:
        return NotFound(f"HTTP {status}, a redirect, which is not followed")
    if status in (404, 405, 410, 501):
        return NotFound(message)
    if status == 413 or _TOO_LONG.search(both):
        return Strained(message) if status >= 500 else TooLong(message)
    if status in (429, 503, 529):
        return Overloaded(message, _wait(headers))
    if status in (408, 409) or (status >= 500 and not _BAD_REQUEST.search(said)):
        return Broken(message, _wait(headers))
    return Refused(message)


def _wait(headers: Mapping[str, str]) -> float | None:
    for name, seconds in (
        ("retry-after-ms", lambda text: float(text) / 1000),
        ("retry-after", float),
        ("retry-after", lambda text: parsedate_to_datetime(text).timestamp() - time()),
    ):
        with suppress(KeyError, ValueError):
            return max(0.0, float(seconds(headers[name])))
    return None
