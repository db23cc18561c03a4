"""`batchgen openai-batch`"""

import logging
from collections.abc import Sequence

import click

from batchgen.cli.progress import watching
from batchgen.cli.run import describe
from batchgen.cli.terminal import Terminal, in_terminal
from batchgen.summary import Summary
from batchgen.text.durations import parse_duration

log = logging.getLogger(__name__)


@click.command("openai-batch", short_help="Run an OpenAI Batch file, or resume it.")
@click.argument("requests", metavar="IN", type=click.Path(readable=False))
@click.argument("results", metavar="OUT", type=click.Path(readable=False))
@click.option("--model", metavar="MODEL", help="A Hub name or a folder, in place of the requests' own model.")
@click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set a job key, such as engine.threads=4."
)
@click.option(
    "--describe-schemas", is_flag=True, help="Describe each request's schema in its system message."
)
@click.option(
    "--max-time", metavar="TIME", help="Stop cleanly after this long, such as 90m, with exit code 75."
)
@click.option("--fresh", is_flag=True, help="Ignore the stored answers.")
@click.option("--retry-errors", is_flag=True, help="Try the requests that failed before once more.")
@in_terminal
def command(
    terminal: Terminal,
    requests: str,
    results: str,
    model: str | None,
    settings: Sequence[str],
    describe_schemas: bool,
    max_time: str | None,
    fresh: bool,
    retry_errors: bool,
) -> None:
    """Answer the chat completion requests in IN, a file for OpenAI's Batch API or `vllm run-batch`.

    OUT gets one line for each request, in the same order. A bad request is an error on its own line.
    The same command resumes a run that was stopped, and the exit codes are those of `batchgen run`.

    \b
    Examples:
      batchgen openai-batch requests.jsonl results.jsonl
      batchgen openai-batch requests.jsonl results.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct
      batchgen openai-batch requests.jsonl results.jsonl --set temperature=0 --max-time 90m --json
    """
    summary = Summary()
    terminal.partial = summary.as_dict
    seconds = None if max_time is None else parse_duration(max_time)
    with summary.loading():
        from batchgen.integrations.openai_batch.run import BatchFiles, run_batch
        from batchgen.pipeline.progress import Options

    with watching(terminal) as watch:
        options = Options(max_time=seconds, fresh=fresh, retry_errors=retry_errors, watch=watch)
        run_batch(BatchFiles(requests, results, model, settings, describe_schemas), options, summary)
    log.info("%s", describe(summary), extra={"figures": summary.as_dict()})
    terminal.result(summary.as_dict())
    terminal.exit_code = summary.exit_code
