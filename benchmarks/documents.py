"""Ten times the documents, or ten times their length, takes at most eleven times the time, in flat memory.

    python -m benchmarks.documents

PDFs of random words are parsed, cut, answered with a quote and merged. A scripted engine stands in for the
model, and still walks each answer through the grammar. The time is the processor's, after a run on one
document has loaded everything. Each size has a process of its own.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from benchmarks.measure import run_with_peak
from benchmarks.models import SMOL, pinned
from benchmarks.scale import WORDS, ScriptedEngine

MOST_TIME, MOST_MEMORY = 11, 1.2  # as multiples of the smallest size's


class FewAtOnce(ScriptedEngine):
    """Memory follows the rows in progress, so even the smallest size must have more than the engine takes."""

    @property
    def hungry(self) -> bool:
        return len(self._requests) < 8


def write_documents(folder: Path, count: int, pages: int) -> None:
    from fpdf import FPDF

    folder.mkdir()
    generator = random.Random(0)
    for number in range(count):
        pdf = FPDF()
        pdf.set_font("Helvetica", size=10)
        for _ in range(pages):
            pdf.add_page()
            for line in range(40):
                pdf.text(10, 20 + 6 * line, " ".join(generator.choices(WORDS, k=12)).capitalize() + ".")
        pdf.output(str(folder / f"{number}.pdf"))


def run_here(folder: Path) -> dict[str, float]:
    quote = {"type": "string", "x-quote": "text", "maxLength": 30}
    job = {
        "model": pinned(SMOL),
        "input": {"path": str(folder / "in"), "format": "documents"},
        "split": {"column": "text", "tokens": 1500, "overlap": 100},
        "prompt": "{{ text }}",
        "schema": {"type": "object", "properties": {"quote": quote}, "required": ["quote"]},
        "output": str(folder / "out.parquet"),
    }
    first = job | {"input": {"path": str(folder / "first"), "format": "documents"}}
    first["output"] = str(folder / "first-out" / "out.parquet")
    run_job(load_job(first), Options(start_engine=lambda *_: FewAtOnce()))
    start = time.process_time()
    summary = run_job(load_job(job), Options(start_engine=lambda *_: FewAtOnce()))
    assert summary.ok == summary.rows < summary.generated
    seconds = time.process_time() - start
    return {"pieces": summary.generated, "processor_seconds": round(seconds, 2)}


def measure(count: int, pages: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_documents(Path(folder, "first"), 1, 1)
        write_documents(Path(folder, "in"), count, pages)
        result, peak = run_with_peak([sys.executable, "-m", "benchmarks.documents", "--in-folder", folder])
    found = {"documents": count, "pages": pages, **json.loads(result), "peak_mb": round(peak / 1e6)}
    print(json.dumps(found), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--documents", type=int, default=6)
    parser.add_argument("--pages", type=int, default=8)
    parser.add_argument("--in-folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_folder:
        print(json.dumps(run_here(arguments.in_folder)))
        return
    count, pages = arguments.documents, arguments.pages
    base, met = measure(count, pages), True
    for name, larger in {
        "documents": measure(10 * count, pages),
        "length": measure(count, 10 * pages),
    }.items():
        times, memory = (larger[key] / base[key] for key in ("processor_seconds", "peak_mb"))
        print(f"Ten times the {name}: {times:.1f} times the time, and {memory:.2f} times the memory.")
        met &= times <= MOST_TIME and memory <= MOST_MEMORY
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
