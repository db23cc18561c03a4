"""What every command does around its work: logging, signals, errors in words, JSON and the exit code."""

import atexit
import gc
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any

import click

from batchgen.cli.logs import logging_to_stderr, printable
from batchgen.errors import BatchgenError

log = logging.getLogger("batchgen")

Command = Callable[..., None]

# At Python's usual 700, the collector spends most of a second going over the objects that torch imports.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Stopped(KeyboardInterrupt):
    """Raised in the main thread by SIGINT, SIGTERM or SIGHUP, so that every `finally` saves its work."""


@dataclass
class Terminal:
    as_json: bool
    quiet: bool
    json_logs: bool
    exit_code: int = 0
    partial: Callable[[], Mapping[str, Any]] = dict  # what `--json` prints beside an error
    stop_message: str = "Stopped. Finished answers are saved: run again to go on."
    _signals: list[int] = field(default_factory=list)

    @property
    def interactive(self) -> bool:
        return sys.stderr.isatty() and not self.quiet and not self.json_logs

    def result(self, values: Mapping[str, Any], text: str | None = None) -> None:
        """Standard output gets the one or the other."""
        if self.as_json or text is not None:
            click.echo(json.dumps(values, default=str) if self.as_json else printable(text or ""))

    def raise_if_stopped(self) -> None:
        """A library may swallow the exception, so long work asks again."""
        if self._signals:
            raise Stopped

    @contextmanager
    def session(self) -> Iterator[None]:
        handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        thresholds, hook = gc.get_threshold(), sys.unraisablehook
        try:
            sys.unraisablehook = self._dropped
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            atexit.register(_skip_last_collection)
            for number, previous in handlers.items():
                if number != signal.SIGHUP or previous != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, self._stop)
            yield
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, click.ClickException | BrokenPipeError):
                raise
            self._fail(error)
        finally:
            gc.set_threshold(*thresholds)
            sys.unraisablehook = hook
            for number, previous in handlers.items():
                signal.signal(number, previous)
        if self.exit_code:
            sys.exit(self.exit_code)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        callers = (each.f_code.co_qualname for each, _ in traceback.walk_stack(frame))
        if any(name.startswith("ExtensionFileLoader.") for name in callers):
            _send_again(number)  # a native library that is starting may abort at an exception
            return
        self._signals.append(number)
        # A repeat must not cut the saving short, unless someone at the keyboard insists.
        if len(self._signals) == 1 or self._signals.count(signal.SIGINT) > 2:
            raise Stopped

    def _dropped(self, unraisable: Any) -> None:
        """Python drops an exception that is raised in a finalizer."""
        if isinstance(unraisable.exc_value, Stopped):
            _send_again(self._signals.pop())
        else:
            sys.__unraisablehook__(unraisable)

    def _fail(self, error: BaseException) -> None:
        unexpected = False
        if self._signals or isinstance(error, KeyboardInterrupt):  # libraries wrap it in errors of their own
            self.exit_code = 128 + (self._signals[0] if self._signals else signal.SIGINT)
            message = self.stop_message
        elif isinstance(error, BatchgenError):
            self.exit_code, message = error.exit_code, str(error)
        elif isinstance(error, MemoryError):
            self.exit_code, message = 1, "Out of memory. Lower engine.kv_cache, or use a smaller model."
        else:
            self.exit_code, unexpected = 1, True
            message = f"An unexpected {type(error).__name__}, which is a fault in batchgen: {error}"
        level = logging.ERROR if self.exit_code in (1, 2) else logging.WARNING
        log.log(
            level, "%s", message, exc_info=error if unexpected or os.environ.get("BATCHGEN_DEBUG") else None
        )
        self.result({**self.partial(), "exit_code": self.exit_code, "error": message})


def _send_again(number: int) -> None:
    timer = threading.Timer(0.005, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # whose bindings would report their objects as leaked
        gc.freeze()


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def in_terminal(command: Command) -> Command:
    """Adds --json, --quiet and --log-format, and runs the command in a `terminal`'s session."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @click.option("-q", "--quiet", is_flag=True, help="Log nothing unless something is wrong.")
    @click.option(
        "--log-format", type=click.Choice(["text", "json"]), default="text", help="For standard error."
    )
    @wraps(command)
    def wrapper(as_json: bool, quiet: bool, log_format: str, **rest: Any) -> None:
        terminal = Terminal(as_json, quiet, log_format == "json")
        with logging_to_stderr(as_json=terminal.json_logs, quiet=quiet), terminal.session():
            command(terminal=terminal, **rest)

    return wrapper
