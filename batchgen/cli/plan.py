"""`batchgen plan`"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.layout import aligned, columns
from batchgen.cli.options import JobArguments, job_arguments, limit_option
from batchgen.cli.terminal import Terminal, in_terminal
from batchgen.text.amounts import show_amount
from batchgen.text.durations import show_duration

if TYPE_CHECKING:
    from batchgen.tools.forecast import Plan


@click.command(short_help="Check a job and count its work.")
@job_arguments
@limit_option
@click.option("--estimate", is_flag=True, help="Load the model, time a sample and predict the run time.")
@in_terminal
def plan(job: JobArguments, terminal: Terminal, limit: int | None, estimate: bool) -> None:
    """Check a job and count its work. It loads weights only for --estimate, and stores nothing.

    \b
    Examples:
      batchgen plan job.yaml
      batchgen plan job.yaml --estimate
      batchgen plan job.yaml --param day=2026-01-31 --json
    """
    loaded = job.load()
    from batchgen.tools.forecast import make_plan

    result = make_plan(loaded, limit=limit, estimate=estimate)
    terminal.result(result.as_dict(), describe(result))


def describe(plan: "Plan") -> str:
    sections = [aligned(_figures(plan))]
    if plan.problems:
        sections.append("\n  ".join(["The first rows that will fail or be cut", *plan.problems]))
    groups = [(plan.distinct_prompts, plan.common_prefix_tokens, "(the system message and examples)")]
    groups += [(group.prompts, group.tokens, f"{group.text}...") for group in plan.prefix_groups]
    if shared := [(f"{count:,}", f"{size:,}", text) for count, size, text in groups if size and count > 1]:
        sections.append("Largest shared prefixes\n" + columns([("Prompts", "Tokens", ""), *shared], ">><", 2))
    sections.append(f"Columns of {plan.output}\n{aligned(plan.columns, indent=2)}")
    return "\n\n".join(sections)


def _figures(plan: "Plan") -> dict[str, str]:
    saved = 1 - plan.unique_prompt_tokens / plan.prompt_tokens if plan.prompt_tokens else 0
    about = "about " if plan.sampled_prompts or plan.server else ""
    figures = {
        "Rows": f"{plan.rows:,}",
        "Skipped": f"{plan.skipped:,}",
        "Labelled": plan.labelled and f"{plan.labelled:,}",
        "Empty, but asked": plan.empty and f"{plan.empty:,}",
        "Too long": f"{plan.too_long:,}",
        "Cut to fit": plan.cut and f"{plan.cut:,}",
        "Template fails": plan.unrenderable and f"{plan.unrenderable:,}",
        "Duplicates": f"{plan.duplicates:,}",
        "Distinct prompts": f"{plan.distinct_prompts:,}",
        "Already answered": f"{plan.stored_prompts:,}",
        "To generate": f"{plan.pending_prompts:,}",
        "Prompt tokens": f"{about}{plan.prompt_tokens:,}"
        + (f" (from a random sample of {plan.sampled_prompts:,} prompts)" if plan.sampled_prompts else ""),
        "Nearest examples": plan.example_tokens and f"about {plan.example_tokens:,} of those",
        "After sharing": f"{about}{plan.unique_prompt_tokens:,} ({saved:.0%} saved)",
        "Still to compute": plan.stored_prompts and f"{about}{plan.pending_prompt_tokens:,}",
        "max_tokens": ", ".join(f"{name} {budget:,}" for name, budget in plan.max_tokens.items()),
    }
    if plan.cost is not None and plan.most_cost is not None:
        figures["Cost"] = (
            f"about {show_amount(plan.cost)}, or {show_amount(plan.most_cost)} if every answer uses all of "
            "max_tokens"
        )
    if cascade := plan.cascade:
        figures["Cascade"] = _cascade(cascade)
        if cascade["teacher"] == "labels":
            figures = {name: figures[name] for name in ("Rows", "Labelled", "Cascade")}
    if (estimate := plan.estimate) and estimate.sample_prompts:
        figures["Run time" + " with no student" * bool(plan.cascade)] = (
            f"about {show_duration(estimate.run_seconds)} on {plan.server or 'this machine'}, "
            f"after {show_duration(estimate.load_seconds)} of loading "
            f"({estimate.sample_prompts:,} prompts took {show_duration(estimate.sample_seconds)})"
        )
    elif estimate:
        figures["Run time"] = "no prompt needs the model"
    return {name: text for name, text in figures.items() if isinstance(text, str)}


def _cascade(cascade: Mapping[str, Any]) -> str:
    if cascade["teacher"] == "labels":
        return "a student of the labels answers the other rows, and no model is loaded"
    if cascade["reason"]:
        return f"no student will be taught, since {cascade['reason']}"
    took = f", about {show_duration(cascade['sample_seconds'])}" if cascade["sample_seconds"] else ""
    return f"the samples take at least {cascade['sample_prompts']:,} prompts{took}"
