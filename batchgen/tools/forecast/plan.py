"""Puts a plan together. Rows and prompts are always counted in full; only tokens are ever sampled."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.answering.engines import EngineStarter, start_local_engine
from batchgen.engine.pages import common_length
from batchgen.errors import BatchgenError
from batchgen.job.spec import Job
from batchgen.pipeline.planner import schedule
from batchgen.pipeline.workspace import Workspace, inspect_workspace
from batchgen.questions.binding import Ask
from batchgen.store.worksheet import Worksheet
from batchgen.tools.forecast import timing
from batchgen.tools.forecast.advice import hidden_labels, wasted_sharing
from batchgen.tools.forecast.prefixes import Group, survey
from batchgen.tools.forecast.tokens import count_tokens

log = logging.getLogger(__name__)

_NAMED_PROBLEMS = 3
_SHOWN_CHARACTERS = 60
_PROGRESS_SECONDS = 10.0


@dataclass(frozen=True)
class PrefixGroup:
    prompts: int
    tokens: int
    """What those prompts share, beyond what a larger group does."""
    text: str
    """How that part starts."""


@dataclass(frozen=True)
class Plan:
    """The result of `batchgen.plan`, and the object that `--json` prints. `plan["rows"]` works too."""

    rows: int
    """Output rows: one for each input row and sample."""
    distinct_prompts: int
    duplicates: int
    """Prompts that repeat an earlier one, and so cost nothing."""
    stored_prompts: int
    """Distinct prompts that the state already answers."""
    pending_prompts: int
    skipped: int
    too_long: int
    """Prompts that will fail because they do not fit the context."""
    cut: int
    """Prompts that `on_overflow: truncate` will shorten."""
    unrenderable: int
    """Prompts that will fail because the template raises on their row."""
    problems: list[str]
    """The first few rows of those three kinds, each with its reason."""
    prompt_tokens: int
    """Summed over the distinct prompts."""
    unique_prompt_tokens: int
    """What remains when each shared prefix counts once."""
    pending_prompt_tokens: int
    """The same for the prompts that have no stored answer."""
    sampled_prompts: int | None
    """How many prompts the token counts rest on. None when they are exact."""
    common_prefix_tokens: int
    prefix_groups: list[PrefixGroup]
    advice: list[str]
    max_tokens: dict[str, int]
    columns: dict[str, str]
    output: str
    state: str
    estimate: timing.Estimate | None = None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return self.as_dict()[name]


def make_plan(
    job: Job,
    *,
    limit: int | None = None,
    estimate: bool = False,
    start_engine: EngineStarter = start_local_engine,
) -> Plan:
    """Loads weights only to `estimate`, and never changes the state."""
    with inspect_workspace(job, limit=limit) as work:
        _check(work)
        asks, samples, started = work.asks, job.samples or 1, time.monotonic()
        with _WatchedSheet(work.scratch, len(asks) * samples) as sheet:
            scheduled = schedule(job, asks, work.source, sheet, work.store, on_rows=_progress())
            counts, common = scheduled.counts, scheduled.demand.shared
            found = survey(scheduled.distinct())
            planning_seconds = time.monotonic() - started
            tokens = count_tokens(scheduled.distinct(), found, common)
            left, left_tokens = found, tokens
            if counts.pending < counts.distinct:
                left = survey(scheduled.pending())
                left_tokens = count_tokens(scheduled.pending(), left, common)

            rows = counts.slots // len(asks)
            advice = [
                *hidden_labels(asks, scheduled.distinct(), has_system=job.system is not None),
                *wasted_sharing(work, rows // samples, found.prompts, tokens.unique),
            ]
            for note in advice:
                log.warning("%s", note)
            predicted = None
            if estimate:
                log.info("Timing a sample. This takes about %d seconds.", timing.SAMPLE_SECONDS)
                predicted = timing.estimate(
                    job, scheduled, left.prompts, left_tokens, planning_seconds, start_engine
                )
        return Plan(
            rows=rows,
            distinct_prompts=found.prompts,
            duplicates=counts.keyed - sheet.failing - found.prompts,
            stored_prompts=found.prompts - left.prompts,
            pending_prompts=left.prompts,
            skipped=counts.slots - counts.keyed,
            too_long=scheduled.too_long,
            cut=sheet.cut,
            unrenderable=sheet.failing - scheduled.too_long,
            problems=[f"row {row:,}: {reason}" for row, reason in sheet.problems.items()],
            prompt_tokens=tokens.total,
            unique_prompt_tokens=tokens.unique,
            pending_prompt_tokens=left_tokens.unique,
            sampled_prompts=tokens.sample,
            common_prefix_tokens=common,
            prefix_groups=_in_tokens(found.groups, asks[0]),
            advice=advice,
            max_tokens={ask.name or "answer": ask.question.constraint.max_tokens for ask in asks},
            columns={field.name: str(field.type) for field in work.assembly.schema},
            output=work.sink.name,
            state=str(work.store.folder),
            estimate=predicted,
        )


class _WatchedSheet(Worksheet):
    """Notes the slots that will fail or be cut, as they are added."""

    def __init__(self, scratch: Path, slots_per_row: int) -> None:
        super().__init__(scratch)
        self.failing = self.cut = 0
        self.problems: dict[int, str] = {}  # by row number
        self._slots_per_row = slots_per_row
        self._seen = 0

    def add(self, batch: pa.RecordBatch) -> None:
        super().add(batch)
        failing = pc.less(batch["question"], 0)
        cut = pc.equal(batch["status"], "truncated").fill_null(False)
        self.failing, self.cut = self.failing + failing.true_count, self.cut + cut.true_count
        for slot in pc.indices_nonzero(pc.or_(failing, cut)).to_pylist():
            if len(self.problems) == _NAMED_PROBLEMS:
                break
            reason = batch["error"][slot].as_py() or batch["text"][slot].as_py()
            self.problems.setdefault((self._seen + slot) // self._slots_per_row + 1, reason)
        self._seen += batch.num_rows


def _check(work: Workspace) -> None:
    work.check()
    try:
        work.sink.check(work.assembly.schema)
    except BatchgenError as error:  # the run may well be on another machine, or be given `--output`
        log.warning("A run could not write its output: %s", error)


def _progress() -> Callable[[int], None]:
    rows, due = 0, time.monotonic() + _PROGRESS_SECONDS

    def count(more: int) -> None:
        nonlocal rows, due
        rows += more
        if time.monotonic() > due:
            due = time.monotonic() + _PROGRESS_SECONDS
            log.info("Planning: %s rows read", f"{rows:,}")

    return count


def _in_tokens(groups: list[Group], ask: Ask) -> list[PrefixGroup]:
    tokenizer, found = ask.question.model.tokenizer, []
    for group in groups:
        whole, before = tokenizer.encode([group.prefix, group.prefix[: group.inherited]])
        # A larger group may share the first few letters, so the shown text goes back to its line's start.
        line = group.prefix.rfind("\n", 0, group.inherited) + 1
        text = group.prefix[line if group.inherited - line < _SHOWN_CHARACTERS // 2 else group.inherited :]
        shown = " ".join(tokenizer.shield(text[: 4 * _SHOWN_CHARACTERS]).split())[:_SHOWN_CHARACTERS]
        found.append(PrefixGroup(group.prompts, len(whole) - common_length(whole, before), shown))
    return sorted(found, key=lambda group: (1 - group.prompts) * group.tokens)
