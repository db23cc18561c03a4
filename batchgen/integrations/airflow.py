"""An Airflow 3 operator that runs a job.

It starts the `batchgen` command and imports none of batchgen's dependencies, so that parsing a DAG stays
quick and the two may live in different environments.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias, BaseOperator

from batchgen.errors import BatchgenError

try:
    from airflow.sdk.exceptions import AirflowFailException
except ImportError:  # its home in the first releases of Airflow 3
    from airflow.exceptions import AirflowFailException

FINAL_EXIT_CODES = (2, 3)  # a wrong job, and too many failed rows
SAVING_SECONDS = 30
_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR, "critical": logging.CRITICAL}
_URI_MARKS = "/:=+,@&$!*'();"
_EVENT_FIGURES = ("output", "rows", "generated", "ok", "truncated", "skipped", "errors")


class BatchgenOperator(BaseOperator):  # type: ignore[misc, unused-ignore]
    """Runs or resumes a job, and returns its summary. docs/scheduling.md describes each argument.

    `job_params` and `output_path` are so named because Airflow keeps `params` and `output` for itself.
    """

    # No `template_ext`: Airflow would read the job file and render its prompt.
    template_fields: Sequence[str] = ("job", "job_params", "settings", "output_path", "executable", "env")
    template_fields_renderers = {"job_params": "json", "settings": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        job: str | Path,
        job_params: Mapping[str, object] | None = None,
        settings: Mapping[str, object] | None = None,
        output_path: str | Path | None = None,
        limit: int | None = None,
        max_time: str | timedelta | None = None,
        retry_errors: bool = False,
        executable: str | Path = "batchgen",
        env: Mapping[str, str] | None = None,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        # `task.output["rows"]` looks for an XCom with that key, which only `multiple_outputs` pushes.
        super().__init__(multiple_outputs=multiple_outputs, **kwargs)
        self.job = _templatable(job)
        self.job_params = job_params
        self.settings = settings
        self.output_path = _templatable(output_path)
        self.limit = limit
        self.max_time = max_time
        self.retry_errors = retry_errors
        self.executable = _templatable(executable)
        self.env = env
        # Only a run knows where its output is, and an alias is Airflow's name for an asset to come.
        self.outlets: list[Any] = self.outlets or [AssetAlias(f"{self.dag_id}.{self.task_id}")]
        self._process: subprocess.Popen[str] | None = None
        self._killed = False

    def execute(self, context: Any) -> dict[str, Any]:
        exit_code, summary = self._run(self._command())
        if exit_code == 0:
            self._announce(context["outlet_events"], summary)
            return summary
        if self.do_xcom_push and "rows" in summary:
            context["ti"].xcom_push(key="return_value", value=summary)
        ending = f"exited with code {exit_code}" if exit_code > 0 else f"was killed by signal {-exit_code}"
        failure = AirflowFailException if exit_code in FINAL_EXIT_CODES else BatchgenError
        raise failure(f"batchgen {ending}. {summary['error']}".strip())

    def on_kill(self) -> None:
        """Asks batchgen to save and stop. This runs in a signal handler, so `execute` does the waiting."""
        self._killed = True
        if self._process is not None:
            self._process.terminate()

    def _command(self) -> list[str]:
        beside_airflow = str(Path(sys.executable).parent)
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), beside_airflow])
        if (executable := shutil.which(Path(self.executable).expanduser(), path=path)) is None:
            raise AirflowFailException(
                f"There is no command `{self.executable}` on this worker. "
                "Set `executable` to the full path of batchgen, such as /opt/batchgen/bin/batchgen."
            )
        command = [str(Path(executable).absolute()), "run", "--json", "--log-format=json"]
        for option, values in (("param", self.job_params), ("set", self.settings)):
            command += [f"--{option}={name}={_as_text(value)}" for name, value in (values or {}).items()]
        max_time = self.max_time
        single = {
            "output": self.output_path,
            "limit": self.limit,
            "max-time": f"{max_time.total_seconds():f}s" if isinstance(max_time, timedelta) else max_time,
        }
        command += [f"--{option}={value}" for option, value in single.items() if value is not None]
        return [*command, *["--retry-errors"] * self.retry_errors, "--", str(self.job)]

    def _run(self, command: Sequence[str]) -> tuple[int, dict[str, Any]]:
        """The exit code and the summary, which after a failure has an `error`."""
        folder = Path(self.dag.fileloc).parent if self.has_dag() else Path()
        self.log.info("Running the job %s.", folder / self.job)
        complaints: deque[str] = deque(maxlen=5)
        with tempfile.TemporaryFile() as printed:
            # It stays in the task's process group, so that whatever kills the task leaves no model running.
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=subprocess.PIPE,
                cwd=folder if folder.is_dir() else None,
                env=os.environ | {name: str(value) for name, value in (self.env or {}).items()},
                encoding="utf-8",
                errors="replace",
            )
            try:
                if self._killed:
                    process.terminate()
                for line in process.stderr or ():
                    if complaint := self._relay(line):
                        complaints.append(complaint)
                process.wait()
            except BaseException:  # `execution_timeout` arrives as one
                self._stop(process)
                raise
            finally:
                self._process, self._killed = None, False
            printed.seek(0)
            summary = _json_object(printed.read().strip().rpartition(b"\n")[2])
        if process.returncode:
            summary.setdefault("error", "\n".join(complaints))
        elif "output" not in summary:
            raise AirflowFailException(
                f"{command[0]} printed no summary. Check that `executable` is batchgen."
            )
        return process.returncode, summary

    def _stop(self, process: "subprocess.Popen[str]") -> None:
        process.terminate()
        try:
            for line in process.communicate(timeout=SAVING_SECONDS)[1].splitlines():
                self._relay(line)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _relay(self, line: str) -> str | None:
        """Logs a line at its own level, and returns its words if they may explain a failure."""
        record = _json_object(line)
        message = str(record.get("message", line.rstrip()))
        level = _LEVELS.get(record.get("level", "warning"), logging.INFO)
        if message:
            self.log.log(level, "%s", message)
        return message if level >= logging.ERROR or not record else None

    def _announce(self, events: Any, summary: Mapping[str, Any]) -> None:
        figures = {name: summary[name] for name in _EVENT_FIGURES}
        place = Path(summary["output"])
        # On MySQL, Airflow takes only ASCII here.
        uri = place.as_uri() if place.is_absolute() else quote(summary["output"], safe=_URI_MARKS)
        for outlet in self.outlets:
            if isinstance(outlet, AssetAlias):
                events[outlet].add(Asset(uri), extra=figures)
            elif isinstance(outlet, Asset):
                events[outlet].extra.update(figures)


def _templatable(value: Any) -> Any:
    """Airflow renders text, and passes over a Path."""
    return str(value) if isinstance(value, Path) else value


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, bool | list | dict | None) else str(value)


def _json_object(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
