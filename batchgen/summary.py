"""What a run has done so far, and in the end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

Phase = Literal[
    "starting",
    "calibrating",
    "planning",
    "loading",
    "teaching",
    "scoring",
    "testing",
    "generating",
    "publishing",
    "done",
]

_TIMELINE_POINTS = 100


class Result:
    """A dataclass that `--json` prints. `result["rows"]` is the same as in that object."""

    def as_dict(self: Any) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return self.as_dict()[name]


@dataclass
class Usage:
    generated: int = 0
    """Prompts that the model answered in this run."""
    prompt_tokens: int = 0
    """The tokens in those prompts, as a server would count them."""
    shared_tokens: int = 0
    """Those of them that another prompt had already computed."""
    computed_tokens: int = 0
    """Every token that went through the model, answers' included."""
    output_tokens: int = 0
    forced_tokens: int = 0
    """The output tokens that the grammar left no choice about."""
    drafted_tokens: int = 0
    """The computed tokens that were speculation's guesses."""
    accepted_tokens: int = 0
    """Those guesses that proved right."""
    retries: int = 0

    def since(self, before: "Usage") -> "Usage":
        return Usage(*(getattr(self, each.name) - getattr(before, each.name) for each in fields(Usage)))

    @property
    def saved_share(self) -> float:
        """Of the prompt and output tokens, the share that never went through the model."""
        total = self.prompt_tokens + self.output_tokens
        return max(0.0, 1 - self.computed_tokens / total) if total else 0.0


@dataclass
class Summary(Usage, Result):
    """The result of `batchgen.run`."""

    rows: int = 0
    """Output rows: one for each input row and sample."""
    reused: int = 0
    """Answers that came from the state or from an identical row."""
    remaining: int = 0
    """Prompts that are still to be answered."""
    ok: int = 0
    truncated: int = 0
    skipped: int = 0
    errors: int = 0
    error_rate: float = 0.0
    """Of the rows not answered from the state, the share that failed or that the engine closed."""
    load_seconds: float = 0.0
    run_seconds: float = 0.0
    kernels: str = "none"
    precision: str | None = None
    model: str | None = None
    revision: str | None = None
    output: str | None = None
    state: str | None = None
    workers: list[dict[str, Any]] = field(default_factory=list)
    """With `cluster`: each worker's own figures."""
    phase: Phase = "starting"
    exit_code: int = 0
    """3 when `error_rate` is above the job's `max_error_rate`."""

    rows_done: int = field(default=0, repr=False)
    timeline: list[tuple[float, int, int]] = field(default_factory=list, repr=False)
    """Seconds from the start, `rows_done` and `computed_tokens`, at times while the model ran."""
    _started: float = field(default_factory=time.monotonic, repr=False, compare=False)
    by_label: int = 0
    """Rows that took any field from the job's `labels`."""
    empty: int = 0
    """Rows that were not skipped, although every column that a prompt uses is empty or only white space."""
    cost: float | None = None
    """With `model.price`: what this run's requests cost."""
    by_student: int = 0
    """Rows that took any answer from a cascade's student, and none from the labels."""
    cascade: dict[str, Any] | None = None
    """With `cascade`: what was promised and measured. docs/cascades.md lists its keys."""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Books the block's time as imports, weights and warm-up."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.load_seconds += time.monotonic() - start

    def mark_time(self) -> None:
        """The last point is always the latest, and the others thin out as the run grows."""
        points, now = self.timeline, self.elapsed
        if len(points) > 1 and points[-1][0] - points[-2][0] < max(
            0.5, (now - points[0][0]) / _TIMELINE_POINTS
        ):
            points.pop()
        points.append((round(now, 2), self.rows_done, self.computed_tokens))
        if len(points) > 2 * _TIMELINE_POINTS:
            del points[1:-1:2]

    def stop_clock(self) -> None:
        self.run_seconds = self.elapsed - self.load_seconds

    def as_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {"rows": self.rows} | {
            k: round(v, 8 if k == "cost" else 4) if isinstance(v, float) else v for k, v in values.items()
        }
