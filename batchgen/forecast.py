"""`batchgen plan`: checks a job and counts its work, loading no weights."""

import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from batchgen.asking import Ask
from batchgen.engine.pages import common_length
from batchgen.errors import BatchgenError
from batchgen.generation import Prompt, tokenize
from batchgen.job import Job
from batchgen.workspace import open_workspace

log = logging.getLogger(__name__)

_RECENT_PROMPTS = 2048


@dataclass(frozen=True)
class Plan:
    """The result of `batchgen.plan`, and the object that `--json` prints. `plan["rows"]` works too."""

    rows: int
    """Output rows: one for each input row and sample."""
    distinct_prompts: int
    stored_prompts: int
    """Distinct prompts that the state already answers."""
    pending_prompts: int
    skipped: int
    too_long: int
    prompt_tokens: int
    """Summed over the distinct prompts."""
    unique_prompt_tokens: int
    """What remains when each shared prefix counts once."""
    max_tokens: dict[str, int]
    columns: dict[str, str]
    output: str
    state: str

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return self.as_dict()[name]


def make_plan(job: Job, *, limit: int | None = None) -> Plan:
    with open_workspace(job, limit=limit) as work:
        work.check()
        try:
            work.sink.check(work.assembly.schema)
        except BatchgenError as error:  # the run may well be on another machine, or be given `--output`
            log.warning("A run could not write its output: %s", error)
        with work.schedule() as schedule:
            counts = schedule.counts
            prompts, total, unique = _count_tokens(schedule.distinct())
            _mention_hidden_labels(job, work.asks, schedule.distinct())
        return Plan(
            rows=counts.slots // len(work.asks),
            distinct_prompts=prompts,
            stored_prompts=counts.distinct - counts.pending,
            pending_prompts=counts.pending,
            skipped=counts.slots - counts.keyed,
            too_long=schedule.too_long,
            prompt_tokens=total,
            unique_prompt_tokens=unique,
            max_tokens={ask.name or "answer": ask.question.constraint.max_tokens for ask in work.asks},
            columns={field.name: str(field.type) for field in work.assembly.schema},
            output=work.sink.name,
            state=str(work.store.folder),
        )


def _count_tokens(prompts: Iterable[Prompt]) -> tuple[int, int, int]:
    """Prompts, tokens, and the tokens in their trie."""
    count = total = unique = 0
    recent: list[list[int]] = []
    arrivals: deque[list[int]] = deque()
    for _, tokens in tokenize(prompt for prompt in prompts if not prompt.failed):
        # Text order is not quite token order, so the best match is sought among the last few thousand.
        place = bisect_left(recent, tokens)
        shared = max(
            (common_length(tokens, other) for other in recent[max(place - 1, 0) : place + 1]), default=0
        )
        count, total, unique = count + 1, total + len(tokens), unique + len(tokens) - shared
        recent.insert(place, tokens)
        arrivals.append(tokens)
        if len(arrivals) > _RECENT_PROMPTS:
            del recent[bisect_left(recent, arrivals.popleft())]
    return count, total, unique


def _mention_hidden_labels(job: Job, asks: Sequence[Ask], prompts: Iterable[Prompt]) -> None:
    """A model that has not seen the labels starts a word of its own, and is forced into a label like it."""
    unchecked = {ask.question: ask for ask in asks if ask.question.format.labels}
    for prompt in prompts:
        if not unchecked:
            return
        if prompt.failed or (ask := unchecked.pop(prompt.question, None)) is None:
            continue
        shown = " ".join([prompt.text, *(message["content"] for message in ask.question.preamble.messages())])
        if hidden := [
            label for label in ask.question.format.labels if label.casefold() not in shown.casefold()
        ]:
            log.warning(
                "%sThe prompt never shows the label%s %s%s, so the model cannot know what to choose from. "
                "List the labels in the prompt%s.",
                f"{ask.name}: " if ask.name else "",
                "s" * (len(hidden) > 1),
                ", ".join(f"`{label}`" for label in hidden[:5]),
                f" and {len(hidden) - 5} more" if len(hidden) > 5 else "",
                ", or remove `system` to get the default one, which does" if job.system is not None else "",
            )
