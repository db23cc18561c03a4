"""An engine that hands whole steps to a launcher, and keeps the GPU busy while the host works.

What a sequence computes next depends on its grammar's reply to its last choice. So two sets of sequences
take turns: while the GPU runs one set's step, the host takes the other's choices, computes its masks and
schedules its next step. Steps run in the order in which they were launched, so a step may share any page
that an earlier one is still to write.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

from batchgen.engine.balance import Division
from batchgen.engine.batch import Batch
from batchgen.engine.core import Engine, EngineModel
from batchgen.engine.pages import PagePool
from batchgen.engine.request import Completion
from batchgen.engine.sampler import Chosen
from batchgen.engine.scheduler import Limits, Step
from batchgen.engine.sequence import Choice, Sequence
from batchgen.engine.speculation import Speculator

Pending = Callable[[], list[Chosen]]  # waits for a step
Launch = Callable[[Batch, list[Choice]], Pending]


@dataclass(frozen=True)
class _Flight:
    step: Step
    choosers: set[Sequence]
    wait: Pending


class OverlappingEngine(Engine):
    def __init__(
        self,
        model: EngineModel,
        pool: PagePool,
        limits: Limits,
        speculator: Speculator | None,
        launch_for: Callable[[Any], Launch],
        step_cost: int,
    ) -> None:
        """`launch_for` is given the cache. `step_cost` is a step's fixed cost, counted in tokens."""
        super().__init__(model, pool, limits, speculator)
        self._launch_for = launch_for
        self.launch = launch_for(self.cache)
        self.overlapped_steps = 0
        self._step_cost = step_cost
        self._flight: _Flight | None = None
        self._failure: BaseException | None = None  # of `begin_step`

    @property
    def stands_idle(self) -> bool:
        return self._flight is None

    def step(self) -> list[Completion]:
        """Launch a step, and return the requests that the one before it has finished."""
        if self._failure:
            raise self._failure
        flight = self._flight
        step = self._schedule_beside(flight.choosers) if flight and self._worth_overlapping(flight) else None
        if step and step.chunks:
            self.overlapped_steps += 1
            self._take_off(step)
        elif flight:
            self._land(None)
        else:
            self._take_off_alone()
        return self._end_step()

    def begin_step(self) -> None:
        """The next `step` raises a failure or an interrupt, so that the caller can save what it holds."""
        if self.busy:  # or no `step` might follow
            try:
                self._take_off_alone()
            except BaseException as error:
                self._failure = error

    def _take_off_alone(self) -> None:
        if (step := self._schedule_beside(set()) or self.scheduler.schedule()).chunks:
            if self.speculator:
                self.speculator.add_drafts(self.scheduler, step)
            self._take_off(step)

    def _divide_cache(self, division: Division, window: int) -> None:
        self._land(None)
        del self.launch  # which holds the old cache
        super()._divide_cache(division, window)
        self.launch = self._launch_for(self.cache)

    def _compute(self, batch: Batch, choices: list[Choice]) -> list[Chosen]:
        return self.launch(batch, choices)()

    def _worth_overlapping(self, flight: _Flight) -> bool:
        """A small step is better joined to the next than left to read all the weights by itself."""
        if flight.step.drafted:  # the speculator minds one step
            return False
        scheduler = self.scheduler
        room = max(0, scheduler.limits.max_sequences - len(scheduler.running))
        ready = chain(islice(scheduler.waiting, room), scheduler.running)  # the longest first
        totals = accumulate(len(each.tokens) - each.num_computed for each in ready)
        return any(total >= self._step_cost for total in totals)

    def _schedule_beside(self, away: set[Sequence]) -> Step | None:
        """A step for up to half of the sequences, or for as many as pay for its fixed cost."""
        most = self.scheduler.limits.max_sequences
        return self.scheduler.schedule_beside(away, max(-(-most // 2), min(most, self._step_cost)))

    def _take_off(self, step: Step) -> None:
        try:
            wait = self.launch(Batch.of(step), step.choices)
        except BaseException as error:
            self._flight = None  # its sequences start again with the rest
            self._recover(step, error)
            return
        self.scheduler.complete(step)
        self._land(_Flight(step, {chunk.sequence for chunk in step.choosing}, wait))

    def _land(self, following: _Flight | None) -> None:
        flight, self._flight = self._flight, following
        if flight:
            self._settle(flight.step, flight.wait())
