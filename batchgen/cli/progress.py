"""Shows a run's progress: a live bar on a terminal, and a log line now and then elsewhere."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from batchgen.cli.terminal import Terminal
from batchgen.summary import Summary
from batchgen.text.durations import show_duration

log = logging.getLogger(__name__)

FIRST_LINE_SECONDS, LINE_SECONDS = 5.0, 30.0
_BAR_SECONDS = 0.2
_RATE_SECONDS = 120.0
_DOING = {
    "calibrating": "Calibrating",
    "planning": "Planning",
    "loading": "Loading the model",
    "teaching": "Teaching the student",
    "scoring": "The student is answering",
    "testing": "Testing the student",
    "publishing": "Writing the output",
}


class Pace:
    """The recent speed, which predicts better than the average since the rows arrive sorted."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int, int]] = deque()

    def describe(self, summary: Summary, now: float) -> str:
        self._marks.append((now, summary.rows_done, summary.remaining))
        while len(self._marks) > 2 and now - self._marks[1][0] > _RATE_SECONDS:
            self._marks.popleft()
        then, rows, remaining = self._marks[0]
        parts = [f"{summary.rows_done:,}/{summary.rows:,} rows"]
        if remaining > summary.remaining and now > then:
            left = summary.remaining * (now - then) / (remaining - summary.remaining)
            parts += [
                f"{(summary.rows_done - rows) / (now - then):,.1f} rows/s",
                f"{summary.saved_share:.0%} of tokens saved",
                f"{show_duration(left)} left",
            ]
        return ", ".join(parts)


@contextmanager
def watching(terminal: Terminal) -> Iterator[Callable[[Summary], None]]:
    pace, phase, due, (first, later) = Pace(), "starting", 0.0, intervals(terminal)
    with progress_bar(terminal) as show:

        def watch(summary: Summary) -> None:
            nonlocal phase, due
            terminal.raise_if_stopped()
            now, changed = time.monotonic(), summary.phase != phase
            if (changed or now >= due) and summary.phase not in ("starting", "done"):
                phase, due = summary.phase, now + (first if changed else later)
                figures = {
                    name: getattr(summary, name) for name in ("phase", "rows", "rows_done", "remaining")
                }
                total = summary.rows if phase == "generating" else None
                show(_describe(summary, pace, now), figures, summary.rows_done, total)

        yield watch


def intervals(terminal: Terminal) -> tuple[float, float]:
    """The seconds from a phase's first report to its second, and between the later ones."""
    return (_BAR_SECONDS, _BAR_SECONDS) if terminal.interactive else (FIRST_LINE_SECONDS, LINE_SECONDS)


@contextmanager
def progress_bar(
    terminal: Terminal,
) -> Iterator[Callable[[str, Mapping[str, object], int, int | None], None]]:
    """Yields what shows a text, its figures for a JSON log, and how much is done of a total."""
    if not terminal.interactive:
        yield lambda text, figures, done, total: log.info("%s", text, extra={"figures": figures})
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda text, figures, done, total: bar.update(
            task, description=text, total=total, completed=done
        )


def _describe(summary: Summary, pace: Pace, now: float) -> str:
    if summary.phase == "generating":
        return pace.describe(summary, now)
    so_far = f": {summary.rows:,} rows read" if summary.phase == "planning" and summary.rows else ""
    if summary.phase in ("teaching", "testing") and summary.remaining:
        so_far = f": {summary.generated:,} prompts answered, {summary.remaining:,} to go in this round"
    return _DOING[summary.phase] + so_far
