"""`batchgen doctor`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from batchgen.cli.layout import aligned, columns
from batchgen.cli.options import set_option
from batchgen.cli.terminal import Terminal, in_terminal
from batchgen.errors import JobError

if TYPE_CHECKING:
    from batchgen.tools.doctor import Diagnosis


@click.command("doctor", short_help="Show the device and kernels in use, and check them.")
@click.argument("file", metavar="[JOB]", required=False, type=click.Path(readable=False))
@set_option
@in_terminal
def command(file: str | None, settings: Sequence[str], terminal: Terminal) -> None:
    """Show the device and kernels that a job would use here, and check them against the reference.

    It loads no model. With a job, it follows that job's `engine`, `model.dtype` and `model.quantize`.
    It exits 1 if a check fails.

    \b
    Examples:
      batchgen doctor
      batchgen doctor job.yaml --set engine.kernels=avx2
    """
    from batchgen.engine.settings import EngineSettings, Precision
    from batchgen.job.file import load_job

    if settings and file is None:
        raise JobError("--set changes a job. Name the job's file too.")
    job = load_job(file, settings=settings) if file else None
    from batchgen.tools.doctor import diagnose

    found = diagnose(job.engine, job.model.precision) if job else diagnose(EngineSettings(), Precision())
    terminal.exit_code = 0 if found.ok else 1
    terminal.result(found.as_dict(), _text(found))


def _text(found: "Diagnosis") -> str:
    facts = {
        "Device": f"{found.device} ({found.hardware}), {found.free_bytes / 1e9:.1f} GB free",
        "Kernels": f"{found.kernels} in {found.precision}, on {found.threads} threads",
        "CPU kernels": ", ".join(found.cpu_kernels) or "not built",
        "Versions": ", ".join(f"{name} {number}" for name, number in found.versions.items() if number),
    }
    rows = [
        ("ok" if check.passed else "FAILED", check.name, check.failure or f"error {check.error:.1e}")
        for check in found.checks
    ]
    return "\n\n".join(filter(None, [aligned(facts), columns(rows, "<<<"), "\n".join(found.notes)]))
