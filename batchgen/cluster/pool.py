"""Keeps a run's workers alive: starts them, brings them the model, and replaces those that die."""

import logging
import time
from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from batchgen.cluster.allocation import Allocation
from batchgen.cluster.messages import Backend, Loaded, Report, WorkerLost
from batchgen.cluster.setup import PortableQuestion, WorkerSetup
from batchgen.errors import BatchgenError, Unfinished
from batchgen.questions.question import Question
from batchgen.summary import Summary, Usage

log = logging.getLogger(__name__)

Role = Literal["generate", "prefill", "decode"]
_Start = Generator[tuple[Any, ...] | None, Any, None]  # yields a call, or None to be asked again later

LOAD_ATTEMPTS = 3
MENTION_WAIT_SECONDS = 30.0
LONGEST_WAIT_SECONDS = 900.0  # for room on the cluster, with no worker at all; an autoscaler needs minutes


@dataclass(eq=False)
class Member:
    """A worker's place in the pool, which outlasts the processes that fill it."""

    number: int
    role: Role
    figures: dict[str, Any]
    process: Any = None
    host: str | None = None  # None until the cluster has found room for it
    loaded: Loaded | None = None
    calls: int = 0
    failed_loads: int = 0
    spawned_at: float = 0.0
    questions: set[bytes] = field(default_factory=set)  # the fingerprints of those that it has been sent
    start: _Start | None = field(default=None, repr=False)


class WorkerPool:
    def __init__(
        self,
        backend: Backend,
        setup: WorkerSetup,
        allocation: Allocation,
        summary: Summary,
        on_loss: Callable[[Member, str], None],
    ) -> None:
        self._backend = backend
        self._setup = setup
        self._allocation = allocation
        self._summary = summary
        self._on_loss = on_loss
        self._calls: dict[Hashable, tuple[Member, Callable[[Any], None]]] = {}
        self._copying: dict[str, Member] = {}  # by host, so that each gets one copy of a folder
        self._said: set[str] = set()
        self._placed_at = time.monotonic()
        roles: list[Role] = ["decode" if allocation.prefill_workers else "generate"] * allocation.workers
        roles += ["prefill"] * allocation.prefill_workers
        self.members = [Member(number, role, _figures(number, role)) for number, role in enumerate(roles)]
        summary.workers = [member.figures for member in self.members]

    @property
    def complete(self) -> bool:
        return all(member.loaded or member.process is None for member in self.members)

    def ready(self, *, prefill: bool = False) -> list[Member]:
        return [each for each in self.members if each.loaded and (each.role == "prefill") == prefill]

    def start(self) -> None:
        for member in self.members:
            self._spawn(member)

    def stop(self) -> None:
        for member in self.members:
            if member.process is not None:
                self._backend.kill(member.process)

    def call(self, member: Member, then: Callable[[Any], None], method: str, *arguments: object) -> None:
        member.calls += 1
        self._calls[self._backend.call(member.process, method, *arguments)] = member, then

    def send_questions(self, member: Member, questions: Iterable[Question]) -> None:
        """Sends those that it lacks. Calls run in order, so it has them for the next."""
        if new := {each.fingerprint: each for each in questions if each.fingerprint not in member.questions}:
            member.questions.update(new)
            self.call(
                member, lambda _: None, "add_questions", [PortableQuestion.of(each) for each in new.values()]
            )

    def listen(self, timeout: float) -> None:
        """Hands each result that has come to its `then`, in the order of the calls."""
        for member in self.members:
            if member.start and not member.calls:
                self._advance(member, None)
        finished = set(self._backend.finished(list(self._calls), timeout))
        for call in [call for call in self._calls if call in finished]:
            if call not in self._calls:  # its worker has just been given up
                continue
            member, then = self._calls.pop(call)
            member.calls -= 1
            try:
                result = self._backend.result(call)
            except WorkerLost as error:
                self._replace(member, str(error))
            else:
                then(result)
        self._watch_placement()

    def account(self, member: Member, report: Report) -> None:
        figures, summary = member.figures, self._summary
        for name in (each.name for each in fields(Usage)):
            setattr(summary, name, getattr(summary, name) + getattr(report.usage, name))
            if name in figures:
                figures[name] += getattr(report.usage, name)
        if member.role != "generate":
            figures["pages"] += report.pages
        figures["busy_seconds"] = round(figures["busy_seconds"] + report.seconds, 4)
        for warning in report.warnings:
            self.warn_once(warning)

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def _spawn(self, member: Member) -> None:
        member.process, member.spawned_at = self._backend.spawn(), time.monotonic()
        member.start = self._starting(member)

    def _advance(self, member: Member, result: object) -> None:
        assert member.start
        try:
            call = member.start.send(result)
        except StopIteration:
            member.start = None
        else:
            if call:
                self.call(member, lambda result: self._advance(member, result), *call)

    def _starting(self, member: Member) -> _Start:
        host, pid = yield ("place",)
        member.host = host
        member.figures |= {"host": host, "pid": pid}
        for name, folder in self._setup.folders.items():
            while self._copying.setdefault(host, member) is not member:
                yield None
            if (yield "lacks", folder):
                log.info("Copying %s to %s.", name, host)
                for chunk in folder.chunks():
                    yield "receive", *chunk
                yield ("keep",)
            del self._copying[host]
        changes: dict[str, object] = {"threads": self._allocation.threads}
        if member.role == "prefill":
            changes["speculate"] = "off"
        setup = replace(self._setup, settings=self._setup.settings.model_copy(update=changes))
        loaded, report = yield "load", setup, self._allocation.memory_share
        member.loaded, member.failed_loads = loaded, 0
        member.figures |= {"kernels": loaded.kernels, "load_seconds": round(report.seconds, 4)}
        self.account(member, replace(report, seconds=0.0))
        self._compare(loaded)

    def _compare(self, loaded: Loaded) -> None:
        summary = self._summary
        if summary.precision is None:
            summary.kernels, summary.precision = loaded.kernels, loaded.precision
        elif (summary.kernels, summary.precision) != (loaded.kernels, loaded.precision):
            self.warn_once(
                f"Some workers run {summary.kernels} in {summary.precision} and others {loaded.kernels} in "
                f"{loaded.precision}, so a close choice may depend on which one a row goes to. "
                "Set `model.dtype` and `engine.kernels` to make them alike."
            )

    def _replace(self, member: Member, reason: str) -> None:
        self._backend.kill(member.process)
        self._calls = {call: entry for call, entry in self._calls.items() if entry[0] is not member}
        self._copying = {host: other for host, other in self._copying.items() if other is not member}
        was_loaded, member.failed_loads = member.loaded, member.failed_loads + (not member.loaded)
        member.process = member.host = member.loaded = member.start = None
        member.calls, member.questions = 0, set()
        if was_loaded:
            log.warning("Worker %d was lost (%s). Starting another.", member.number, reason)
            self._on_loss(member, reason)
        if member.failed_loads < LOAD_ATTEMPTS:
            member.figures["restarts"] += 1
            self._spawn(member)
            return
        problem = f"failed to load the model {LOAD_ATTEMPTS} times ({reason})"
        if all(other.process is None for other in self.members if other.role != "prefill"):
            raise BatchgenError(f"Every worker {problem}. If they ran out of memory, use fewer workers.")
        log.warning("Worker %d %s. Going on without it.", member.number, problem)

    def _watch_placement(self) -> None:
        now = time.monotonic()
        if any(member.host for member in self.members if member.role != "prefill"):
            self._placed_at = now
        unplaced = [each for each in self.members if each.process is not None and not each.host]
        if any(now - member.spawned_at > MENTION_WAIT_SECONDS for member in unplaced):
            self.warn_once(
                f"Waiting for the cluster to make room for {len(unplaced)} of {len(self.members)} workers, "
                f"each of which needs {self._allocation.needs}."
            )
        if now - self._placed_at > LONGEST_WAIT_SECONDS:
            raise Unfinished(
                f"For {LONGEST_WAIT_SECONDS / 60:.0f} minutes the cluster had no room for a worker with "
                f"{self._allocation.needs}. Finished answers are saved: run again to go on."
            )


def _figures(number: int, role: Role) -> dict[str, Any]:
    named = {"worker": number, "role": role, "host": None, "pid": None, "kernels": None}
    counted = ["generated", "computed_tokens", "output_tokens", "restarts", "load_seconds", "busy_seconds"]
    return named | dict.fromkeys([*counted, *(["pages"] if role != "generate" else [])], 0)
