"""What the driver and its workers say to each other, and the means by which they say it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from batchgen.questions.checks import Rejection
from batchgen.questions.priors import LabelOdds
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Usage


class SentPrompt(NamedTuple):
    """A prompt, with its question by fingerprint."""

    key: bytes
    question: bytes
    text: str
    sample: int
    attempt: int
    wants_odds: bool
    rejection: Rejection | None
    cells: str = ""
    pictures: Mapping[str, bytes] | None = None  # their files, by digest


class Reply(NamedTuple):
    """An `Answered`, without the prompt that the driver has."""

    attempt: int
    answer: StoredAnswer
    retryable: bool
    odds: Sequence[LabelOdds]


@dataclass(frozen=True)
class Unit:
    rows: Sequence[SentPrompt]
    parcel: object | None = None  # names the rows' KV pages in the object store


@dataclass(frozen=True)
class Loaded:
    kernels: str
    precision: str
    max_sequences: int
    max_batch_tokens: int
    cache_bytes_per_token: int  # 0 unless its pages travel


@dataclass
class Report:
    """What a worker did in one call."""

    usage: Usage = field(default_factory=Usage)
    answers: list[Reply] = field(default_factory=list)
    recalled: list[bytes] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    waiting: int = 0  # rows that it holds and has not begun
    unopened: int = 0  # parcels that it holds and has not emptied
    parcel: object | None = None
    pages: int = 0  # sent or received
    seconds: float = 0.0


class WorkerLost(Exception):
    """A worker died, or is in no state to go on."""


class Backend(Protocol):
    """Processes that each hold a `Worker`, and run the calls made to it in order."""

    def spawn(self) -> Any: ...

    def call(self, process: Any, method: str, *arguments: object) -> Hashable: ...

    def finished(self, calls: Sequence[Hashable], timeout: float) -> Sequence[Hashable]:
        """Waits for at least one, or for the timeout."""

    def result(self, call: Hashable) -> Any:
        """Raises the worker's JobError, and WorkerLost for any other failure."""

    def kill(self, process: Any) -> None: ...
