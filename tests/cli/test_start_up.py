"""A signal during start-up, at moments that are told by the code that is running and not by the clock."""

import signal
import subprocess
import sys

import pytest

# It starts as the installed command does, and signals itself at the first call that `moment` picks.
PROGRAM = """
import os, sys
number, moment = int(sys.argv.pop(1)), compile(sys.argv.pop(1), "", "eval")

def watch(frame, event, argument):
    if eval(moment, globals(), {"frame": frame, "name": frame.f_code.co_qualname}):
        sys.settrace(None)
        os.kill(os.getpid(), number)

sys.settrace(watch)
from batchgen.cli import main
sys.exit(main())
"""
MOMENTS = {
    "importing click": "name == '<module>' and 'click' in sys.modules",
    "importing a command": "name == '<module>' and 'batchgen.cli.sql' in sys.modules",
    "parsing": "name == 'Command.parse_args'",
    "before the session": "name == 'logging_to_stderr'",
    "loading the job": "name == 'load_job'",
    "in a finalizer": "name.endswith('<locals>.cb') and 'pydantic' in sys.modules",
    "in a library's native start": "name == '<module>' and 'numpy.exceptions' in sys.modules",
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_it_gives_the_shells_exit_code_and_no_traceback(project, number, moment):
    command = [
        sys.executable,
        "-c",
        PROGRAM,
        str(int(number)),
        MOMENTS[moment],
        "status",
        project.rows(["a"]).file,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr, done.stdout) == (128 + number, False, "")
