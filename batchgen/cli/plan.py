"""`batchgen plan`"""

from typing import TYPE_CHECKING

import click

from batchgen.cli.layout import aligned
from batchgen.cli.options import JobArguments, job_arguments, limit_option
from batchgen.cli.terminal import Terminal, in_terminal

if TYPE_CHECKING:
    from batchgen.forecast import Plan


@click.command(short_help="Check a job and count its work.")
@job_arguments
@limit_option
@in_terminal
def plan(job: JobArguments, terminal: Terminal, limit: int | None) -> None:
    """Check a job and count its work, loading no weights.

    \b
    Examples:
      batchgen plan job.yaml
      batchgen plan job.yaml --param day=2026-01-31 --json
    """
    loaded = job.load()
    from batchgen.forecast import make_plan

    result = make_plan(loaded, limit=limit)
    terminal.result(result.as_dict(), describe(result))


def describe(plan: "Plan") -> str:
    saved = 1 - plan.unique_prompt_tokens / plan.prompt_tokens if plan.prompt_tokens else 0
    figures = {
        "Rows": f"{plan.rows:,}",
        "Distinct prompts": f"{plan.distinct_prompts:,}",
        "Already answered": f"{plan.stored_prompts:,}",
        "To generate": f"{plan.pending_prompts:,}",
        "Skipped (all NULL)": f"{plan.skipped:,}",
        "Too long": f"{plan.too_long:,}",
        "Prompt tokens": f"{plan.prompt_tokens:,}",
        "After sharing": f"{plan.unique_prompt_tokens:,} ({saved:.0%} saved)",
        "max_tokens": ", ".join(f"{name} {budget:,}" for name, budget in plan.max_tokens.items()),
        "Output": plan.output,
    }
    return f"{aligned(figures)}\n{aligned(plan.columns, indent=2)}"
