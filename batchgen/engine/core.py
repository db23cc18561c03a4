"""The engine: token ids and a guide in, token ids out."""

import gc
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from batchgen.engine.balance import Balance, Division
from batchgen.engine.batch import Batch
from batchgen.engine.memo import Memo
from batchgen.engine.pages import PAGE_SIZE, PagePool
from batchgen.engine.request import Completion, Request, Totals
from batchgen.engine.sampler import Chosen, choose_tokens
from batchgen.engine.scheduler import Chunk, Limits, Scheduler, Step
from batchgen.engine.sequence import Choice, Sequence
from batchgen.engine.snapshots import MOST_SNAPSHOTS, SnapshotScheduler
from batchgen.engine.speculation import Speculator
from batchgen.engine.windows import TwinPool, WindowScheduler

log = logging.getLogger(__name__)


class EngineModel(Protocol):
    kernels_name: str
    precision: str  # what it does compute in, such as "int16" where a job asked for "auto"
    state_bytes: int  # of one sequence, or 0 if it has no recurrent layers

    def new_cache(self, num_pages: int, num_states: int = 0, window_pages: int = 0) -> Any:
        """Layers with a window have `window_pages`, unless that is 0."""

    def forward(self, batch: Batch, cache: Any) -> Tensor:
        """Stores the batch's keys and values in `cache`, and returns the choosers' states, [N, H]."""

    def head(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        """Float32 logits on the CPU, for the listed tokens or for all."""


class Engine:
    """After an exception it is of no further use."""

    def __init__(
        self, model: EngineModel, pool: PagePool, limits: Limits, speculator: Speculator | None = None
    ) -> None:
        self.model = model
        self.kernels, self.precision = model.kernels_name, model.precision
        self.totals = Totals()
        if model.state_bytes:
            limits = replace(limits, num_states=limits.num_states or limits.max_sequences + MOST_SNAPSHOTS)
            self.speculator = None  # a state cannot be rolled back to before a wrong guess
            self.scheduler: Scheduler = SnapshotScheduler(pool, limits)
        else:
            self.speculator = speculator
            self.scheduler = Scheduler(pool, limits)
        self.cache = model.new_cache(pool.num_pages, limits.num_states)
        self._ready: list[Completion] = []
        self.balance: Balance | None = None  # with one, `cache` and `scheduler` may be replaced
        self._memo = Memo()
        self._capacity = pool.num_pages * PAGE_SIZE  # the longest that a sequence may be

    @property
    def busy(self) -> bool:
        return bool(self._ready or self.scheduler.waiting or self.scheduler.running)

    @property
    def num_waiting(self) -> int:
        """How many requests are queued for a place in the batch."""
        return len(self.scheduler.waiting)

    @property
    def hungry(self) -> bool:
        """Whether the next step could use more requests than are waiting."""
        return self.scheduler.hungry and len(self._ready) < self.scheduler.capacity

    @property
    def stands_idle(self) -> bool:
        """Whether it has a device that works by itself, and no step on it."""
        return False

    def submit(self, request: Request) -> None:
        if not request.prompt:
            raise ValueError("a prompt needs at least one token")
        sequence = Sequence(request, self._memo)
        if sequence.finished:
            self._ready.append(sequence.completion())
        elif len(sequence.tokens) > self._capacity:
            self._ready.append(sequence.completion(self._too_long(sequence)))
        else:
            self.scheduler.waiting.append(sequence)

    def step(self) -> list[Completion]:
        """Run the model once, and return the requests that have finished since the last call."""
        step = self.scheduler.schedule()
        if step.chunks:
            if self.speculator:
                self.speculator.add_drafts(self.scheduler, step)
            self._run(step)
        return self._end_step()

    def begin_step(self) -> None:
        """If it `stands_idle`, has the device work on the next step while the caller is busy."""

    def keep_cache(self) -> None:
        """For a caller that depends on `cache`, which from now on stays the same object."""
        self.balance, self.scheduler.is_admitting = None, True

    def withdraw(self, requests: Collection[Request]) -> list[Request]:
        """Drop and return those of the requests that are waiting, and have no token chosen yet."""
        unbegun = [each for each in self.scheduler.waiting if not each.begun and each.request in requests]
        for sequence in unbegun:
            self.scheduler.withdraw(sequence)
        return [sequence.request for sequence in unbegun]

    def generate(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Answer all the requests, in the order that they finish."""
        remaining = iter(requests)
        while True:
            while self.hungry and (request := next(remaining, None)):
                self.submit(request)
            if not self.busy:
                return
            yield from self.step()

    def _end_step(self) -> list[Completion]:
        if self.balance and (division := self.balance.review(self.scheduler, len(self._ready))):
            self._divide_cache(division, self.balance.window)
        finished, self._ready = self._ready, []
        return finished

    def _divide_cache(self, division: Division, window: int) -> None:
        old, (num_pages, num_twins) = self.scheduler, division
        self.scheduler = WindowScheduler(
            TwinPool(num_pages, old.pool.max_idle, num_twins), old.limits, window
        )
        self.scheduler.take_over(old)
        self.cache = None
        gc.collect()  # there is no room for both caches
        torch.cuda.empty_cache()  # else the smaller new tensors would each pin one of the old cache's blocks
        self.cache = self.model.new_cache(num_pages, 0, num_twins)

    def _run(self, step: Step) -> None:
        try:
            with torch.inference_mode():
                chosen = self._compute(Batch.of(step), step.choices)
        except BaseException as error:
            self._recover(step, error)
            return
        self.scheduler.complete(step)
        self._settle(step, chosen)

    def _recover(self, failed: Step, error: BaseException) -> None:
        """Raise the error unless a smaller batch may cure it."""
        if not _out_of_memory(error):
            raise error
        self.scheduler.abandon(failed)
        self._shrink(failed)

    def _settle(self, step: Step, chosen: list[Chosen]) -> None:
        self.totals.steps += 1
        self.totals.computed_tokens += step.num_tokens

        errors, remaining = {}, iter(chosen)
        for chunk in step.choosing:
            sequence, (token, decision) = chunk.sequence, next(remaining)
            if chunk.draft.tokens:
                token, decision = self._follow_draft(
                    chunk, [(token, decision), *islice(remaining, len(chunk.draft.choices))]
                )
            if token is None:
                errors[sequence] = f"the model overflowed in {self.precision}. Try another `model.dtype`"
                continue
            sequence.choose(token, decision)
            if len(sequence.tokens) > self._capacity and not sequence.finished:
                errors[sequence] = self._too_long(sequence)
        for sequence in errors:
            sequence.finished = True
        finished = self.scheduler.retire_finished()
        if self.speculator:
            self.speculator.learn(step, finished)
        self._ready += [done.completion(errors.get(done)) for done in finished]

    def _compute(self, batch: Batch, choices: list[Choice]) -> list[Chosen]:
        return choose_tokens(self.model.head, self.model.forward(batch, self.cache), choices)

    def _follow_draft(self, chunk: Chunk, chosen: list[Chosen]) -> Chosen:
        """Take the model's choices for as long as they are the draft's, and return the one after those."""
        sequence, draft, taken = chunk.sequence, chunk.draft, 0
        while taken < len(draft.choices):
            token, decision = chosen[taken]
            if token is None or token != draft.tokens[len(sequence.tokens) - chunk.stop]:
                break
            sequence.choose(token, decision)
            taken += 1
        sequence.num_computed = len(sequence.tokens)
        self.totals.drafted_tokens += len(draft.tokens)
        self.totals.accepted_tokens += sequence.num_computed - chunk.stop
        return chosen[taken]

    def _shrink(self, failed: Step) -> None:
        """Halve the batch. A sequence that runs out of memory one token at a time fails alone."""
        scheduler = self.scheduler
        if failed.num_tokens == 1:
            scheduler.withdraw(sequence := scheduler.waiting[0])
            self._ready.append(sequence.completion("the model ran out of memory"))
            return
        size = failed.num_tokens // 2
        sequences = min(scheduler.limits.max_sequences, size)
        scheduler.limits = replace(scheduler.limits, max_batch_tokens=size, max_sequences=sequences)
        log.warning("A step ran out of memory. Going on with at most %d tokens a step.", size)

    def _too_long(self, sequence: Sequence) -> str:
        return f"it needs {len(sequence.tokens):,} tokens, and the whole KV cache holds {self._capacity:,}"


def _out_of_memory(error: BaseException) -> bool:
    """Only CUDA's caching allocator has a type for it in torch. Elsewhere the text is all that tells."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")  # of the CPU, CUDA or MPS, and cuBLAS
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
