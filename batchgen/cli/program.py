"""`batchgen`, and its list of commands."""

from typing import Any

import click

from batchgen.cli import doctor, eval, init, openai_batch, plan, preview, report, run, sql, tune, upkeep
from batchgen.cli.starting import ExitAtSignal
from batchgen.version import __version__


class _Program(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        with ExitAtSignal():  # until a command's session takes over
            return super().main(*arguments, **options)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="batchgen")
def main() -> None:
    """Run a language model over every row of a table, and get typed columns that always match a schema.

    \b
    Examples:
      batchgen init table.csv     write a starter job
      batchgen preview job.yaml   try it on a few rows
      batchgen plan job.yaml      check it and count its work
      batchgen run job.yaml       run it, or resume it
    """


for command in (run.run, plan.plan, upkeep.status, upkeep.gc):
    main.add_command(command)
for module in (init, preview, eval, report, tune, sql, openai_batch, doctor):
    main.add_command(module.command)
