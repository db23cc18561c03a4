"""The command line. It parses and prints, and each command imports its work only when it runs."""

import click

from batchgen.cli.plan import plan
from batchgen.cli.run import run
from batchgen.cli.upkeep import gc, status
from batchgen.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="batchgen")
def main() -> None:
    """Run a language model over every row of a table, and get typed columns that always match a schema.

    \b
    Examples:
      batchgen plan job.yaml             check the job and count its work
      batchgen run job.yaml --limit 20   try it on a few rows
      batchgen run job.yaml              run it, or resume it
    """


for command in (run, plan, status, gc):
    main.add_command(command)

for name in ("init", "preview", "eval", "report", "sql", "openai_batch", "doctor"):  # TEMPORARY
    if __import__("importlib.util").util.find_spec(f"batchgen.cli.{name}"):
        try:
            main.add_command(getattr(__import__("importlib").import_module(f"batchgen.cli.{name}"), "command"))
        except Exception as error:
            print("cannot load", name, error, file=__import__("sys").stderr)
