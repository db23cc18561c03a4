"""Where a run's time goes: the native kernels, the rest of the engine's steps, and all outside them.

python -m benchmarks.steps classify.yaml:1024 extract.yaml:512 docqa.yaml
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from batchgen.engine.core import Engine
from batchgen.engine.kernels.library import Library
from batchgen.engine.models.decoder import Decoder
from benchmarks.ablation import run
from benchmarks.workloads import job_parser

seconds: Counter[str] = Counter()
within: list[str] = []


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Books a call's own time, without that of the timed calls in it, under the path that led to it."""

    def wrapper(*arguments: Any) -> Any:
        within.append(name)
        start = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            spent = time.perf_counter() - start
            seconds["/".join(within)] += spent
            within.pop()
            seconds["/".join(within)] -= spent

    return wrapper


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--by-kernel", action="store_true", help="call each from Python, which adds time")
    arguments, find = parser.parse_args(), Library.function
    with (
        patch.object(Decoder, "_chain", (lambda *_: None) if arguments.by_kernel else Decoder._chain),
        patch.object(Library, "function", lambda self, name, *rest: timed(name, find(self, name, *rest))),
        patch.object(Engine, "step", timed("step", Engine.step)),
        patch.object(Decoder, "forward", timed("forward", Decoder.forward)),
        patch.object(Decoder, "head", timed("head", Decoder.head)),
    ):
        for file, rows in arguments.jobs:
            seconds.clear()
            summary = run(file, rows, arguments.set)
            shares = {name: x / summary.run_seconds for name, x in seconds.items() if name.startswith("step")}
            shares["outside steps"] = 1 - sum(shares.values())
            figures = {name: round(100 * share, 1) for name, share in sorted(shares.items())}
            speed = round(summary.rows / summary.run_seconds, 2)
            print(json.dumps({"job": file.stem, "rows_per_second": speed, "percent": figures}), flush=True)


if __name__ == "__main__":
    main()
