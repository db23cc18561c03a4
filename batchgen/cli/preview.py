"""`batchgen preview`"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.layout import columns
from batchgen.cli.options import JobArguments, job_arguments
from batchgen.cli.terminal import Terminal, in_terminal

if TYPE_CHECKING:
    from batchgen.tools.preview import Preview, PreviewRow

_SHOWN_CHARACTERS = 3000


@click.command("preview", short_help="Show a few rows' prompts and answers.")
@job_arguments
@click.option("-n", "--rows", type=click.IntRange(min=1), default=3, show_default=True, help="How many rows.")
@click.option("--no-answers", is_flag=True, help="Show only the prompts, which needs no weights.")
@click.option("--full", is_flag=True, help="Do not leave out the middle of a long prompt.")
@in_terminal
def command(job: JobArguments, terminal: Terminal, rows: int, no_answers: bool, full: bool) -> None:
    """Show the first rows as the model sees them, with their answers. Nothing is written or stored.

    \b
    Examples:
      batchgen preview job.yaml
      batchgen preview job.yaml -n 10 --set model=HuggingFaceTB/SmolLM2-1.7B-Instruct
      batchgen preview job.yaml --no-answers
    """
    loaded = job.load()
    from batchgen.tools.preview import preview

    result = preview(loaded, rows, answers=not no_answers)
    terminal.result(asdict(result), describe(result, full=full))


def describe(preview: "Preview", *, full: bool = False) -> str:
    sections = [_describe_row(row, preview.shared, full) for row in preview.rows] or [
        "The input has no rows."
    ]
    if preview.shared:
        heading = f"Every prompt starts with these {preview.shared_tokens:,} tokens"
        sections.insert(0, f"{heading}\n{_quoted(preview.shared, full)}")
    return "\n\n".join(sections)


def _describe_row(row: "PreviewRow", shared: str, full: bool) -> str:
    name, lines = f"Row {row.row}" + (f" (key {row.key})" if row.key is not None else ""), []
    for asked in row.prompts:
        heading = name + (f", {asked.question}" if asked.question else "")
        if asked.prompt is None:
            lines.append(f"{heading}: not asked, because {asked.problem}")
        else:
            size = f": {asked.tokens:,} tokens" if asked.tokens else ""  # a student reads no tokens
            lines.append(heading + size + (f"; {asked.problem}" if asked.problem else ""))
            lines.append(_quoted(asked.prompt.removeprefix(shared), full))
    if row.answer and any(asked.prompt is not None for asked in row.prompts):
        lines.append(columns(list(_answer_lines(row.answer)), "<<<", 2))
    return "\n".join(lines)


def _answer_lines(answer: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    confidence = answer.get("_confidence") or {}
    for name, value in answer.items():
        is_usual = name.startswith("_") and value in (None, "ok")
        if isinstance(value, dict) and "_status" in value:  # one of the `questions`
            yield from _answer_lines(value, f"{name}.")
        elif name != "_confidence" and not is_usual:
            chance = "" if confidence.get(name) is None else f"({confidence[name]:.0%} sure)"
            yield prefix + name, json.dumps(value, ensure_ascii=False, default=str), chance


def _quoted(text: str, full: bool) -> str:
    if not full and (excess := len(text) - _SHOWN_CHARACTERS) > 200:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess:,} more characters, which --full shows]\n{text[-half:]}"
    return indent(text.removesuffix("\n"), "  | ", lambda line: True)
