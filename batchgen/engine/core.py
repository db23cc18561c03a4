"""The engine: token ids and a guide in, token ids out."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.pages import PAGE_SIZE, PagePool
from batchgen.engine.request import Completion, Request, Totals
from batchgen.engine.sampler import Chosen, choose_tokens
from batchgen.engine.scheduler import Chunk, Limits, Scheduler, Step
from batchgen.engine.sequence import Choice, Sequence
from batchgen.engine.snapshots import MOST_SNAPSHOTS, SnapshotScheduler
from batchgen.engine.speculation import Speculator

log = logging.getLogger(__name__)


class EngineModel(Protocol):
    kernels_name: str
    precision: str  # what it does compute in, such as "int16" where a job asked for "auto"
    state_bytes: int  # of one sequence, or 0 if it has no recurrent layers

    def new_cache(self, num_pages: int, num_states: int = 0) -> Any: ...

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
        scheduler = self.scheduler
        return len(scheduler.waiting) + len(scheduler.running) + len(self._ready) < scheduler.capacity

    def submit(self, request: Request) -> None:
        if not request.prompt:
            raise ValueError("a prompt needs at least one token")
        sequence = Sequence(request)
        if sequence.finished:
            self._ready.append(sequence.completion())
        elif error := self._too_long(sequence):
            self._ready.append(sequence.completion(error))
        else:
            self.scheduler.waiting.append(sequence)

    def step(self) -> list[Completion]:
        """Run the model once, and return the requests that have finished since the last call."""
        step = self.scheduler.schedule()
        if step.chunks:
            if self.speculator:
                self.speculator.add_drafts(self.scheduler, step)
            self._run(step)
        finished, self._ready = self._ready, []
        return finished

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
            problem = self._advance(chunk, list(islice(remaining, 1 + len(chunk.draft.choices))))
            if not chunk.sequence.finished and (problem := problem or self._too_long(chunk.sequence)):
                chunk.sequence.finished, errors[chunk.sequence] = True, problem
        self._ready += [done.completion(errors.get(done)) for done in self.scheduler.retire_finished()]

    def _compute(self, batch: Batch, choices: list[Choice]) -> list[Chosen]:
        return choose_tokens(self.model.head, self.model.forward(batch, self.cache), choices)

    def _advance(self, chunk: Chunk, chosen: list[Chosen]) -> str | None:
        """Take the model's choices for as long as the draft that led to them was right. Returns an error."""
        sequence, draft = chunk.sequence, chunk.draft
        for token, decision in chosen:
            if token is None:
                return f"the model overflowed in {self.precision}. Try another `model.dtype`"
            drafted = len(sequence.tokens) - chunk.stop
            sequence.num_computed = len(sequence.tokens)
            sequence.choose(token, decision)
            if draft.tokens[drafted : drafted + 1] != (token,):
                break
        self.totals.drafted_tokens += len(draft.tokens)
        self.totals.accepted_tokens += sequence.num_computed - chunk.stop
        if self.speculator:
            self.speculator.learn(sequence)
        return None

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

    def _too_long(self, sequence: Sequence) -> str | None:
        capacity = self.scheduler.pool.num_pages * PAGE_SIZE
        if len(sequence.tokens) <= capacity:
            return None
        return f"it needs {len(sequence.tokens):,} tokens, and the whole KV cache holds {capacity:,}"


def _out_of_memory(error: BaseException) -> bool:
    """Only CUDA's caching allocator has a type for it in torch. Elsewhere the text is all that tells."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")  # of the CPU, CUDA or MPS, and cuBLAS
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
