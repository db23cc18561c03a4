"""What tuning has done so far, and in the end."""

from dataclasses import dataclass, field
from typing import Literal

from batchgen.summary import Result

Phase = Literal["starting", "reading", "before", "loading", "training", "after", "done"]


@dataclass
class Tuning(Result):
    """The result of `batchgen.tune`. Scores are of the held-out rows, and None where there are none."""

    adapter: str | None = None
    trained_rows: int = 0
    held_out_rows: int = 0
    before: float | None = None
    """The share of cells that the job gets right without the adapter."""
    after: float | None = None
    baseline: float | None = None
    """The share that always giving each field's commonest label gets right."""
    f1_before: float | None = None
    """Only of fields that may be null or are lists, and not in a job with several `questions`."""
    f1_after: float | None = None
    fields: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each field's accuracy `before` and `after`."""
    helped: bool | None = None
    """Whether `after` is above both `before` and `baseline`."""
    epochs: int = 0
    steps: int = 0
    steps_done: int = 0
    new_steps: int = 0
    """Those that this call took."""
    loss: float | None = None
    """Of a choice, as a running mean over this call's steps."""
    training_seconds: float = 0.0
    """In this call, without loading and scoring."""
    seconds_left: float | None = None
    phase: Phase = "starting"
    exit_code: int = 0
