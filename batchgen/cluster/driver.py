"""Feeds a pool from the queue, and collects its answers."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from batchgen.answering.answerer import Answered, Prompt
from batchgen.cluster.allocation import Allocation
from batchgen.cluster.messages import Backend, Report, SentPrompt, Unit
from batchgen.cluster.pool import Member, WorkerPool
from batchgen.cluster.queue import WorkQueue
from batchgen.cluster.setup import WorkerSetup
from batchgen.cluster.units import Item
from batchgen.errors import BadPicture, BatchgenError
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Summary

LISTEN_SECONDS = 0.2
CALLS_AHEAD = 2  # one running, and one for the worker to turn to at once
UNIT_STEPS = 4  # a unit is about this many full steps of an engine
PARCELS_AHEAD = 4  # for each decode worker, from the order to prefill until its engine has the pages
PARCEL_BYTES = 128 << 20
LATECOMER_SECONDS = 10.0  # how long the first worker to load waits for the others
STRAGGLER_SECONDS = 30.0  # how long a worker idles before it redoes what another has begun
FRUITLESS_LOSSES = 8  # for each worker, with no answer in between


@dataclass(eq=False)
class _Order:
    unit: Unit
    prefiller: Member | None = None  # while it is at work on the unit


@dataclass
class _Lane:
    """The way to one process."""

    orders: deque[_Order] = field(default_factory=deque)  # to deliver in turn, as each builds on the last
    last_row: SentPrompt | None = None
    last_prefiller: Member | None = None
    parcels_sent: int = 0  # in calls that have not returned
    report: Report = field(default_factory=Report)  # the latest
    recall: Sequence[bytes] = ()  # to send with the next call
    taker: int | None = None  # of the rows that are being recalled
    idle_since: float | None = None

    @property
    def parcels(self) -> int:
        return len(self.orders) + self.parcels_sent + self.report.unopened


class Driver:
    def __init__(
        self,
        backend: Backend,
        allocation: Allocation,
        setup: WorkerSetup,
        summary: Summary,
        on_loaded: Callable[[], None],
    ) -> None:
        self.queue = WorkQueue(setup.demand.requests, allocation.workers)
        self._pool = WorkerPool(backend, setup, allocation, summary, self._lose)
        self._summary = summary
        self._moves_pages = setup.moves_pages
        self._on_loaded = on_loaded
        self._loaded = False
        self._first_ready: float | None = None
        self._lanes: dict[Member, _Lane] = defaultdict(_Lane)
        self._finished: list[Answered] = []
        self._fruitless_losses = 0
        self._pool.start()

    def step(self) -> list[Answered]:
        if not self._loaded:
            self._loaded = self._await_workers()
            if self._loaded:
                self._on_loaded()
            return []
        queue = self.queue
        queue.ended, queue.answered_by = queue.hungry, {}
        self._hand_out()
        self._even_out()
        self._deliver()
        self._pool.listen(LISTEN_SECONDS if queue.ended or not queue.hungry else 0)
        finished, self._finished = self._finished, []
        return finished

    def stop(self) -> None:
        self._pool.stop()

    def _await_workers(self) -> bool:
        """Whether all have loaded, or the first has waited long enough."""
        with self._summary.loading():
            self._pool.listen(LISTEN_SECONDS)
        now = time.monotonic()
        self._first_ready = self._first_ready or (now if self._pool.ready() else None)
        return self._pool.complete or now - (self._first_ready or now) >= LATECOMER_SECONDS

    def _hand_out(self) -> None:
        """A unit each in turn, so that the first worker does not take all of a small job."""
        members = self._pool.ready()
        while members:
            members = [member for member in members if self._wants(member) and self._order(member)]

    def _wants(self, member: Member) -> bool:
        """A full engine, and enough in reserve for the calls that pass before more can arrive."""
        assert member.loaded
        lane, full = self._lanes[member], member.loaded.max_sequences
        reserve = max(full // 4, (CALLS_AHEAD + 1) * len(lane.report.answers))
        if self.queue.held(member.number) >= full + reserve:
            return False
        prefillers = self._pool.ready(prefill=True)
        return not prefillers or (
            lane.parcels < PARCELS_AHEAD and any(each.calls < CALLS_AHEAD for each in prefillers)
        )

    def _order(self, member: Member) -> bool:
        assert member.loaded
        tokens = UNIT_STEPS * member.loaded.max_batch_tokens
        if self._moves_pages:
            tokens = min(tokens, PARCEL_BYTES // member.loaded.cache_bytes_per_token)
        if not (items := self.queue.take(member.number, tokens)):
            return False
        files: dict[str, bytes] = {}
        lane, order = self._lanes[member], _Order(Unit([_sent(item.prompt, files) for item in items]))
        questions = {item.prompt.question for item in items}
        self._pool.send_questions(member, questions)
        free = [each for each in self._pool.ready(prefill=True) if each.calls < CALLS_AHEAD]
        # A row that may be what crashed a worker must not take a prefill worker with it each time.
        if free and not any(item.crashes > 1 for item in items):
            prefiller = min(free, key=lambda each: (each.calls, each is not lane.last_prefiller))
            order.prefiller = lane.last_prefiller = prefiller
            self._pool.send_questions(prefiller, questions)
            then = partial(self._prefilled, prefiller, order)
            self._pool.call(prefiller, then, "prefill", order.unit.rows, lane.last_row)
        lane.orders.append(order)
        lane.last_row = order.unit.rows[-1]
        return True

    def _even_out(self) -> None:
        """At the end, moves rows from workers that have many to those that are running out."""
        queue, now = self.queue, time.monotonic()
        lanes = {member: self._lanes[member] for member in self._pool.ready()}
        for member, lane in lanes.items():
            lane.idle_since = None if queue.held(member.number) else lane.idle_since or now
            if lane.idle_since and now - lane.idle_since > STRAGGLER_SECONDS:
                queue.relieve(member.number)
                lane.idle_since = None
            owner = max(lanes, key=lambda each: lanes[each].report.waiting)
            # Well before it has run out, since a move takes some steps, in which the owner begins more rows.
            short = 2 * lane.report.waiting < lanes[owner].report.waiting and self._wants(member)
            moving = lane.orders or any(each.taker is not None for each in lanes.values())
            if self._moves_pages or moving or not short:
                continue
            if keys := queue.worth_recalling(owner.number, lanes[owner].report.waiting, member.number):
                lanes[owner].recall, lanes[owner].taker = keys, member.number

    def _deliver(self) -> None:
        for member in self._pool.ready():
            lane = self._lanes[member]
            while member.calls < CALLS_AHEAD:
                units = []
                while lane.orders and not lane.orders[0].prefiller:
                    units.append(lane.orders.popleft().unit)
                at_work = self.queue.held(member.number) > sum(len(each.unit.rows) for each in lane.orders)
                if not (units or at_work or lane.recall):
                    break
                parcels = sum(unit.parcel is not None for unit in units)
                lane.parcels_sent += parcels
                then = partial(self._collect, member, parcels, bool(lane.recall))
                self._pool.call(member, then, "work", units, lane.recall)
                lane.recall = ()

    def _prefilled(self, prefiller: Member, order: _Order, report: Report) -> None:
        self._pool.account(prefiller, report)
        order.unit, order.prefiller = replace(order.unit, parcel=report.parcel), None

    def _collect(self, member: Member, parcels: int, recalling: bool, report: Report) -> None:
        lane = self._lanes[member]
        lane.report = report
        lane.parcels_sent -= parcels
        if recalling:
            takers = {each.number for each in self._pool.ready()}
            taker = lane.taker if lane.taker in takers else member.number
            self.queue.move(report.recalled, member.number, taker)
            lane.taker = None
        for attempt, answer, retryable, odds in report.answers:
            self._fruitless_losses = 0
            if prompt := self.queue.finish(answer.key, attempt):
                self._finished.append(Answered(prompt, answer, retryable, odds))
                self.queue.answered_by[answer.key] = member.number
            elif report.usage.generated:  # two workers answered it
                report.usage.generated -= 1
        self._pool.account(member, report)

    def _lose(self, member: Member, reason: str) -> None:
        if member.role == "prefill":  # the decode workers compute those prompts themselves
            for order in (order for lane in self._lanes.values() for order in lane.orders):
                order.prefiller = None if order.prefiller is member else order.prefiller
            return
        self._lanes.pop(member, None)
        if culprit := self.queue.lose(member.number):
            self._fail(culprit, reason)
        self._fruitless_losses += 1
        if self._fruitless_losses > FRUITLESS_LOSSES * len(self._pool.members):
            raise BatchgenError(
                f"Workers were lost {self._fruitless_losses} times with no answer in between ({reason}). "
                "If they ran out of memory, lower `engine.kv_cache` or use fewer workers."
            )

    def _fail(self, item: Item, reason: str) -> None:
        key = item.prompt.key
        self.queue.finish(key, item.prompt.attempt)
        error = f"this row crashed {item.crashes} workers, the last two alone: {reason}"
        # While no row has ever worked, the machines are as likely to blame, so the next run tries again.
        answer = StoredAnswer.failure(key, error, transient=not self._summary.generated)
        self._finished.append(Answered(item.prompt, answer))


def _sent(prompt: Prompt, files: dict[str, bytes]) -> SentPrompt:
    """`files` are the pictures of its unit so far, so that each is read and sent once."""
    digests = {picture.digest for picture in prompt.question.pictures(prompt.text)}
    for digest in digests - files.keys():
        with suppress(BadPicture):  # the worker finds it missing, and fails the row
            files[digest] = prompt.question.shelf.read(digest)
    fingerprint = prompt.question.fingerprint
    return SentPrompt(
        prompt.key,
        fingerprint,
        prompt.text,
        prompt.sample,
        prompt.attempt,
        prompt.wants_odds,
        prompt.rejection,
        prompt.cells,
        {digest: files[digest] for digest in digests if digest in files} or None,
    )
