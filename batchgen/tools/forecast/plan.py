"""Puts a plan together. Rows and prompts are always counted in full; only tokens are ever sampled."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from batchgen.answering.engines import PROCESS_ENGINES, EngineStarter
from batchgen.engine.pages import common_length
from batchgen.errors import BatchgenError
from batchgen.job.spec import Job
from batchgen.pipeline.answerers import check_answerer, on_this_machine
from batchgen.pipeline.by_student import StudentRun
from batchgen.pipeline.planner import Planner
from batchgen.pipeline.workspace import Workspace, inspect_workspace
from batchgen.prompts.pictures import labelled
from batchgen.questions.prompter import Prompter
from batchgen.store.worksheet import Worksheet
from batchgen.summary import Result
from batchgen.tools.forecast import timing
from batchgen.tools.forecast.advice import hidden_labels, wasted_sharing
from batchgen.tools.forecast.costs import costs
from batchgen.tools.forecast.prefixes import Group, survey
from batchgen.tools.forecast.tokens import count_tokens, example_tokens

log = logging.getLogger(__name__)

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
class Plan(Result):
    """The result of `batchgen.plan`."""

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
    server: str | None = None
    """With one, no tokenizer is at hand, and every count of tokens is an estimate."""
    cost: float | None = None
    """With `model.price`: a forecast for the pending prompts."""
    most_cost: float | None = None
    """The same if every answer uses all of `max_tokens`."""
    labelled: int = 0
    """Prompts that are not needed, since `labels` has the whole answer."""
    example_tokens: int = 0
    """About how many of `prompt_tokens` are the examples that `labels.nearest` adds."""
    empty: int = 0
    """Rows that are not skipped, although every column that a prompt uses is empty or only white space."""
    cascade: dict[str, Any] | None = None
    """With `cascade`: its least `sample_prompts` and `sample_seconds`, or the `reason` for no student."""


def make_plan(
    job: Job,
    *,
    limit: int | None = None,
    estimate: bool = False,
    start_engine: EngineStarter = PROCESS_ENGINES,
) -> Plan:
    """Loads weights only to `estimate`, and never changes the state."""
    with inspect_workspace(job, limit=limit) as work:
        _check(work)
        if job.taught_by_labels:
            return _student_plan(work)
        prompters, samples, started = work.prompters, job.samples or 1, time.monotonic()
        with Worksheet(work.state.scratch) as sheet:
            planner = Planner(sheet, work.state, on_rows=_progress())
            scheduled = work.schedule(planner)
            planner.warn_of_empty_rows()
            counts, outcomes, common = scheduled.counts, planner.outcomes, scheduled.demand.shared
            found = survey(scheduled.distinct())
            planning_seconds = time.monotonic() - started
            tokens = count_tokens(scheduled.distinct(), found, common)
            examples = example_tokens(scheduled.distinct(), found) if job.labels and job.labels.nearest else 0
            left, left_tokens = found, tokens
            if counts.pending < counts.distinct:
                left = survey(scheduled.pending())
                left_tokens = count_tokens(scheduled.pending(), left, common)

            merges = work.pieces is not work.output_source
            rows = work.pieces.input_rows * samples if work.pieces and merges else scheduled.rows
            advice = [
                *hidden_labels(prompters, scheduled.distinct(), has_system=job.system is not None),
                *wasted_sharing(work, rows // samples, found.prompts, tokens.unique),
            ]
            for note in advice:
                log.warning("%s", note)
            predicted = None
            if estimate:
                log.info("Timing a sample. This takes about %d seconds.", timing.SAMPLE_SECONDS)
                predicted = timing.estimate(
                    work, scheduled, left.prompts, left_tokens, planning_seconds, start_engine
                )
            cost, most_cost = costs(job.model.price, scheduled.pending(), left_tokens.total, predicted)
            cascade = scheduled.cascade.outlook() if scheduled.cascade else None
            if cascade:
                share = cascade["sample_prompts"] / max(left.prompts, 1)
                cascade["sample_seconds"] = predicted and round(predicted.run_seconds * share, 1)
        return Plan(
            rows=rows,
            distinct_prompts=found.prompts,
            duplicates=counts.keyed - outcomes["failed"] - outcomes["too long"] - found.prompts,
            stored_prompts=found.prompts - left.prompts,
            pending_prompts=left.prompts,
            skipped=outcomes["skipped"],
            too_long=outcomes["too long"],
            cut=outcomes["cut"],
            unrenderable=outcomes["failed"],
            problems=[f"row {row:,}: {reason}" for row, reason in planner.problems.items()],
            prompt_tokens=tokens.total,
            unique_prompt_tokens=tokens.unique,
            pending_prompt_tokens=left_tokens.unique,
            sampled_prompts=tokens.sample,
            common_prefix_tokens=common,
            prefix_groups=_in_tokens(found.groups, prompters[0]),
            advice=advice,
            max_tokens={prompter.name or "answer": prompter.question.max_tokens for prompter in prompters},
            columns={field.name: str(field.type) for field in work.tables.assembly.schema},
            output=work.tables.sink.name,
            state=str(work.state.store.folder),
            estimate=predicted,
            server=job.model.server,
            cost=cost,
            most_cost=most_cost,
            labelled=outcomes["labelled"],
            example_tokens=examples,
            cascade=cascade,
            empty=planner.empty,
        )


def _student_plan(work: Workspace) -> Plan:
    """No prompt goes to a model, so there are no tokens to count."""
    counts = StudentRun(work).count()
    blank: dict[str, Any] = {each.name: 0 for each in fields(Plan) if each.type is int}
    blank |= {"problems": [], "sampled_prompts": None, "prefix_groups": [], "advice": [], "max_tokens": {}}
    blank.update((name, counts[name]) for name in ("rows", "labelled", "skipped"))
    return Plan(
        **blank,
        columns={field.name: str(field.type) for field in work.tables.assembly.schema},
        output=work.tables.sink.name,
        state=str(work.state.store.folder),
        cascade={"teacher": "labels", "sample_prompts": 0, "sample_seconds": None, "reason": None},
    )


def _check(work: Workspace) -> None:
    check_answerer(on_this_machine(work.job))
    schema = work.check()
    try:
        work.tables.sink.check(schema, work.known())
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


def _in_tokens(groups: list[Group], prompter: Prompter) -> list[PrefixGroup]:
    tokenizer, found = prompter.question.model.tokenizer, []
    for group in groups:
        whole, before = tokenizer.encode([group.prefix, group.prefix[: group.inherited]])
        # A larger group may share the first few letters, so the shown text goes back to its line's start.
        line = group.prefix.rfind("\n", 0, group.inherited) + 1
        text = group.prefix[line if group.inherited - line < _SHOWN_CHARACTERS // 2 else group.inherited :]
        shown = " ".join(tokenizer.shield(labelled(text)[: 4 * _SHOWN_CHARACTERS]).split())[
            :_SHOWN_CHARACTERS
        ]
        found.append(PrefixGroup(group.prompts, len(whole) - common_length(whole, before), shown))
    return sorted(found, key=lambda group: (1 - group.prompts) * group.tokens)
