"""The command line. It parses and prints, and each command imports its work only when it runs."""

from batchgen.cli.starting import ExitAtSignal

with ExitAtSignal():
    from batchgen.cli.program import main

__all__ = ["main"]
