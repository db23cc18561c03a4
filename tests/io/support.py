"""What the io tests share. All sample data in these tests is model-written."""

import hashlib
import subprocess
import sys
import textwrap
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow as pa

from batchgen.io.sinks.opening import open_sink
from batchgen.io.sources.opening import open_source
from batchgen.io.specs import InputSpec, OutputSpec
from batchgen.store.answers import StoredAnswer
from batchgen.store.worksheet import Slot

ROOT = Path(__file__).parents[2]


def source(folder, spec, *, params=None, limit=None, exclude=()):
    options = {"params": params or {}, "scratch": folder / ".scratch", "limit": limit, "exclude": exclude}
    return open_source(InputSpec.model_validate(spec), base=folder, **options)


def whole(opened):
    return pa.Table.from_batches(opened.batches(opened.schema.names), opened.schema)


def read(folder, spec, **options):
    return whole(source(folder, spec, **options))


def sink(folder, spec, *, key=None):
    return open_sink(OutputSpec.model_validate(spec), base=folder, key=key, scratch=folder / ".scratch")


def publish(folder, spec, table, metadata=None, *, key=None):
    target = sink(folder, spec, key=key)
    with target.lock():
        target.check(table.schema)
        target.publish(table.schema, table.to_batches(), metadata or {})
    return target


def key(text):
    return hashlib.sha256(text.encode()).digest()[:16]


def answer(prompt, text=None, *, status="ok", error=None, filled=(), thinking=None, transient=False):
    text = prompt.upper() if text is None and status != "error" else text
    return StoredAnswer(key(prompt), status, text, error, filled, thinking, transient)


def add_slots(sheet, prompts):
    """None stands for a skipped row."""
    for text in prompts:
        sheet.add(
            Slot(None, 0, 0, None, "skipped", "NULL input") if text is None else Slot(key(text), 0, 0, text)
        )


def rows(batches):
    return [row for batch in batches for row in batch.to_pylist()]


def start(code, *args):
    """Another Python process, which has this module's names and its arguments as `args`."""
    program = "from tests.io.support import *\nargs = sys.argv[1:]\n" + textwrap.dedent(code)
    command = [sys.executable, "-u", "-c", program, *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def awkward_table():
    """Values that a careless reader or writer changes."""
    paris = ZoneInfo("Europe/Paris")
    return pa.table(
        {
            "id": ["007", "0080"],
            "price": pa.array([Decimal("12345678901234567890.10"), None], pa.decimal128(30, 2)),
            "huge": pa.array([Decimal("1" * 50 + ".25"), None], pa.decimal256(60, 2)),
            "seen": pa.array(
                [datetime(2024, 7, 1, 12, tzinfo=paris), None], pa.timestamp("us", "Europe/Paris")
            ),
            "wait": pa.array([timedelta(seconds=90, microseconds=5), None], pa.duration("us")),
            "day": [date(2024, 2, 29), None],
            "at": [time(9, 30), None],
            "big": pa.array([2**64 - 1, 0], pa.uint64()),
            "raw": [b"\x00\xff", None],
            "place": [{"city": "Leeds", "tags": ["a", None]}, None],
            "counts": pa.array([[("x", 1)], None], pa.map_(pa.string(), pa.int8())),
            "kind": pa.array(["pub", None]).dictionary_encode(),
        }
    )
