"""Predicts how long a job will take, by running a sample of its prompts for a few seconds."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from batchgen.answering.answerer import Answerer, Prompt, answer_all
from batchgen.answering.engines import EngineStarter
from batchgen.engine.settings import EngineSettings
from batchgen.pipeline.answerers import on_this_machine, open_answerer
from batchgen.pipeline.planner import Schedule
from batchgen.pipeline.workspace import Workspace
from batchgen.summary import Summary, Usage
from batchgen.tools.forecast.prefixes import with_overlap
from batchgen.tools.forecast.tokens import Tokens

SAMPLE_SECONDS = 15.0
_MOST_PROMPTS = 8192
_MOST_CHARACTERS = 16 << 20
_SHORTEST_RUN, _LONGEST_RUN = 2, 16
# A round is sized by the speed of the one before, which says little about a round far larger than itself.
_GROWTH = 8


@dataclass(frozen=True)
class Estimate:
    run_seconds: float
    """What a run's `run_seconds` would be, on this machine."""
    load_seconds: float
    sample_prompts: int
    sample_seconds: float
    kernels: str | None
    output_tokens: float = 0.0
    """The mean length of the sample's answers."""


@dataclass
class _Timing:
    """What some rounds of prompts took. Each step is its tokens and its seconds."""

    prompts: int = 0
    steps: list[tuple[int, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.steps)

    def run(self, answerer: Answerer, usage: Usage, prompts: Sequence[Prompt]) -> None:
        self.prompts += len(prompts)
        mark, computed = time.monotonic(), usage.computed_tokens
        for _ in answer_all(answerer, prompts):
            self.steps.append((usage.computed_tokens - computed, time.monotonic() - mark))
            mark, computed = time.monotonic(), usage.computed_tokens


def estimate(
    work: Workspace,
    schedule: Schedule,
    pending: int,
    tokens: Tokens,
    planning_seconds: float,
    start_engine: EngineStarter,
) -> Estimate:
    """`tokens` are those of the `pending` prompts. The sample's answers are thrown away."""
    if not pending:
        return Estimate(round(planning_seconds, 1), 0.0, 0, 0.0, None)
    job, usage, runs = on_this_machine(work.job), Summary(), _random_runs(schedule.pending(), pending)
    # The first round pays for the shared prefix and for cold caches, which a long run pays only once.
    warm_up, timing, size = _Timing(), _Timing(), _SHORTEST_RUN
    with open_answerer(job, work.state.model, schedule.demand, usage, start_engine) as answerer:
        warm_up.run(answerer, usage, runs.pop())
        warm_up.steps[0] = warm_up.steps[0][0], warm_up.steps[0][1] - usage.load_seconds
        before = replace(usage) if runs else Usage()
        while runs and timing.seconds < SAMPLE_SECONDS * 0.7:
            if timing.prompts:
                affordable = (SAMPLE_SECONDS - timing.seconds) * timing.prompts / timing.seconds
                size = int(min(affordable, _GROWTH * timing.prompts))
            timing.run(answerer, usage, _take(runs, size))

    timing = timing if timing.prompts else warm_up
    prompt_tokens = tokens.unique if job.engine.share_prefixes else tokens.total
    used = usage.since(before)
    if job.model.server:  # it has no steps to count
        seconds = planning_seconds + timing.seconds * pending / timing.prompts
    else:
        seconds = planning_seconds + _extrapolate(timing, used, pending, prompt_tokens, job.engine)
    return Estimate(
        round(seconds, 1),
        round(usage.load_seconds, 1),
        timing.prompts,
        round(timing.seconds, 1),
        usage.kernels,
        round(used.output_tokens / timing.prompts, 1),
    )


def _extrapolate(
    timing: _Timing, usage: Usage, prompts: int, prompt_tokens: int, limits: EngineSettings
) -> float:
    """Time is a cost for each step and one for each token.

    Each round of a sample ends in nearly empty steps, of which a long run has few. Those steps also show
    what a step costs by itself: reading the weights.
    """
    sampled = sum(count for count, _ in timing.steps)
    if not sampled:  # every answer is forced
        return timing.seconds * prompts / timing.prompts
    smallest = sorted(step for step in timing.steps if step[0])[:3]
    rough = timing.seconds / sampled
    per_step = max(0.0, min(seconds - count * rough for count, seconds in smallest))
    per_token = max(timing.seconds - per_step * len(timing.steps), timing.seconds / 4) / sampled

    beyond_prompt = max(0, sampled - usage.prompt_tokens + usage.shared_tokens) / timing.prompts
    choices = (usage.output_tokens - usage.forced_tokens - usage.accepted_tokens) / timing.prompts
    tokens = prompt_tokens + beyond_prompt * prompts
    steps = max(tokens / limits.max_batch_tokens, choices * prompts / limits.max_sequences) + choices
    return tokens * per_token + steps * per_step


def _random_runs(prompts: Iterable[Prompt], count: int) -> list[list[Prompt]]:
    """Stretches of the sorted order, shuffled, so that the sample shares prefixes as the whole does."""
    generator, characters = random.Random(0), 0
    chosen: list[list[Prompt]] = []
    rate = min(1.0, _MOST_PROMPTS / count)
    for run in _runs(prompts):
        if generator.random() < rate or not chosen:
            chosen.append(run)
            characters += _characters(run)
        if characters > _MOST_CHARACTERS and len(chosen) > 1:
            chosen, rate = generator.sample(chosen, len(chosen) // 2), rate / 2
            characters = sum(map(_characters, chosen))
    generator.shuffle(chosen)
    return chosen


def _runs(prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
    """A run ends where little is shared, so that a document keeps its questions."""
    run: list[Prompt] = []
    for prompt, overlap in with_overlap(prompts):
        if len(run) >= (_SHORTEST_RUN if overlap * 2 < len(prompt.text) else _LONGEST_RUN):
            yield run
            run = []
        run.append(prompt)
    yield from [run] if run else []


def _take(runs: list[list[Prompt]], size: int) -> list[Prompt]:
    prompts = runs.pop()
    while runs and len(prompts) < size:
        prompts += runs.pop()
    return sorted(prompts, key=lambda prompt: prompt.text)


def _characters(prompts: Sequence[Prompt]) -> int:
    return sum(len(prompt.text) for prompt in prompts)
