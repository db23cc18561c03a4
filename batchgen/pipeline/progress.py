"""How a run is asked to go, and how it tells its caller where it is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Self

from batchgen.answering.engines import PROCESS_ENGINES, EngineStarter
from batchgen.errors import Unfinished
from batchgen.summary import Phase, Summary


@dataclass(frozen=True)
class Options:
    limit: int | None = None
    output_named: bool = False  # by the caller, so that even a limited run may replace it
    max_time: float | None = None  # seconds
    fresh: bool = False
    retry_errors: bool = False
    watch: Callable[[Summary], None] = lambda summary: None  # called often, so it must be quick
    start_engine: EngineStarter = PROCESS_ENGINES


@dataclass(frozen=True)
class Progress:
    """`summary` is kept up to date, and so also describes a run that raised."""

    options: Options = field(default_factory=Options)
    summary: Summary = field(default_factory=Summary)
    lifetime: ExitStack = field(default_factory=ExitStack)

    @contextmanager
    def running(self) -> Iterator[Self]:
        """`lifetime` closes after the clock stops: leaving a cluster takes seconds that nothing needs."""
        with self.lifetime:
            try:
                yield self
                self.enter("done")
            finally:
                self.summary.stop_clock()

    def enter(self, phase: Phase) -> None:
        self.summary.phase = phase
        self.options.watch(self.summary)

    def count_rows(self, count: int) -> None:
        self.summary.rows += count
        self.report()

    def report(self) -> None:
        """Call it wherever the run can stop without losing work."""
        summary, max_time = self.summary, self.options.max_time
        self.options.watch(summary)
        if max_time is not None and summary.elapsed > max_time:
            left = (
                f"with {summary.remaining:,} prompts left" if summary.remaining else f"while {summary.phase}"
            )
            raise Unfinished(f"The time limit passed {left}. Finished answers are saved: run again to go on.")
