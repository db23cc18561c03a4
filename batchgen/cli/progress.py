"""Shows a run's progress: a live bar on a terminal, and a log line now and then elsewhere."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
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
    with _bar() if terminal.interactive else _lines() as show:

        def watch(summary: Summary) -> None:
            terminal.raise_if_stopped()
            show(summary)

        yield watch


@contextmanager
def _lines() -> Iterator[Callable[[Summary], None]]:
    pace, phase, due = Pace(), "starting", 0.0

    def show(summary: Summary) -> None:
        nonlocal phase, due
        now, changed = time.monotonic(), summary.phase != phase
        if (changed or now >= due) and summary.phase not in ("starting", "done"):
            phase, due = summary.phase, now + (FIRST_LINE_SECONDS if changed else LINE_SECONDS)
            figures = {name: getattr(summary, name) for name in ("phase", "rows", "rows_done", "remaining")}
            log.info("%s", _describe(summary, pace, now), extra={"figures": figures})

    yield show


@contextmanager
def _bar() -> Iterator[Callable[[Summary], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    pace, phase, due = Pace(), "starting", 0.0
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Starting", total=None)

        def show(summary: Summary) -> None:
            nonlocal phase, due
            now = time.monotonic()
            if summary.phase != phase or now >= due:
                phase, due = summary.phase, now + _BAR_SECONDS
                total = summary.rows if phase == "generating" else None
                bar.update(
                    task, description=_describe(summary, pace, now), total=total, completed=summary.rows_done
                )

        yield show


def _describe(summary: Summary, pace: Pace, now: float) -> str:
    if summary.phase == "generating":
        return pace.describe(summary, now)
    so_far = f": {summary.rows:,} rows read" if summary.phase == "planning" and summary.rows else ""
    return _DOING.get(summary.phase, "Done") + so_far
