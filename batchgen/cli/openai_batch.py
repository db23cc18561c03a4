"""`batchgen openai-batch`"""

from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.options import set_option
from batchgen.cli.run import resumable
from batchgen.summary import Summary

if TYPE_CHECKING:
    from batchgen.pipeline.progress import Options


@click.command("openai-batch", short_help="Run an OpenAI Batch file, or resume it.")
@click.argument("requests", metavar="IN", type=click.Path(readable=False))
@click.argument("results", metavar="OUT", type=click.Path(readable=False))
@click.option("--model", metavar="MODEL", help="A Hub name or a folder, in place of the requests' own model.")
@set_option
@click.option(
    "--describe-schemas", is_flag=True, help="Describe each request's schema in its system message."
)
@resumable
def command(options: "Options", summary: Summary, requests: str, results: str, **rest: Any) -> None:
    """Answer the chat completion requests in IN, a file for OpenAI's Batch API or `vllm run-batch`.

    OUT gets one line for each request, in the same order. A bad request is an error on its own line.
    The same command resumes a run that was stopped, and the exit codes are those of `batchgen run`.

    \b
    Examples:
      batchgen openai-batch requests.jsonl results.jsonl
      batchgen openai-batch requests.jsonl results.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct
      batchgen openai-batch requests.jsonl results.jsonl --set temperature=0 --max-time 90m --json
    """
    with summary.loading():
        from batchgen.integrations.openai_batch.run import BatchFiles, run_batch

    run_batch(BatchFiles(requests, results, **rest), options, summary)
