"""Writes jobs, and runs them in this process or as the installed command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from tests.support.scripted import Replier, last_user_turn

ROOT = Path(__file__).parents[2]
BATCHGEN = str(Path(sys.executable).with_name("batchgen"))


def obj(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def echo(prompt):
    """Answers the default job with the row's own text."""
    return json.dumps({"said": last_user_turn(prompt)}, ensure_ascii=False)


class Project:
    """A folder with `job.yaml`, which reads `in.parquet` and writes `out/answers.parquet`."""

    def __init__(self, folder, model):
        self.folder = folder
        self.file = folder / "job.yaml"
        self.output = folder / "out" / "answers.parquet"
        self.state = folder / "out" / ".batchgen" / "job"
        self.keys = {
            "model": str(model),
            "input": "in.parquet",
            "system": "Answer.",
            "prompt": "{{ text }}",
            "schema": obj(said={"type": "string", "maxLength": 60}),
            "output": "out/answers.parquet",
        }
        self.engine = None
        self.job()

    def job(self, **changes):
        """Changes the job file. None removes a key."""
        self.keys = {key: value for key, value in (self.keys | changes).items() if value is not None}
        self.file.write_text(yaml.safe_dump(self.keys, sort_keys=False, allow_unicode=True))
        return self

    def rows(self, texts=None, **columns):
        first = (
            {}
            if texts is None
            else {"id": pa.array(range(len(texts)), pa.int64()), "text": pa.array(texts, pa.string())}
        )
        pq.write_table(pa.table(first | columns), self.folder / "in.parquet")
        return self

    def run(self, reply=echo, **options):
        """With the scripted model, or with `reply=None` the job's own."""
        if reply is not None:
            self.engine = options["start_engine"] = reply if isinstance(reply, Replier) else Replier(reply)
        return run_job(load_job(self.file), Options(**options))

    def table(self):
        return pq.read_table(self.output)

    def column(self, name):
        return self.table()[name].to_pylist()

    def command(self, name, *arguments, **options):
        return batchgen(name, self.file, *arguments, **options)


def batchgen(*arguments, **options):
    return subprocess.run(
        [BATCHGEN, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def require_tool(*names):
    """A program's path. Without it the test skips, except in CI, which installs them all."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(ROOT / ".venv" / "tools" / "bin")])
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    stop = pytest.fail if os.environ.get("BATCHGEN_REQUIRE_TOOLS") else pytest.skip
    return stop(f"{names[0]} is not installed")
