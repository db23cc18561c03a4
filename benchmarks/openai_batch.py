"""What `batchgen openai-batch` costs around the model: reading, planning, tokenizing and writing.

    python -m benchmarks.openai_batch [--requests N] [--vary seed]

Every request is distinct, and has a schema with only one answer, so the model itself computes nothing.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models import SMOL, revision_setting

WORDS = ["the", "pub", "was", "warm", "and", "our", "soup", "came", "late", "but", "staff", "smiled"]
SCHEMA = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}


def write_requests(path: Path, count: int, vary: str | None) -> None:
    choose = random.Random(0).choices
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    with path.open("w") as file:
        for number in range(count):
            messages = [{"role": "user", "content": " ".join(choose(WORDS, k=200))}]
            body = {"messages": messages, "response_format": answer} | ({vary: 20 + number} if vary else {})
            line = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=250_000)
    parser.add_argument("--vary", choices=["seed", "max_tokens"], help="an option to change on every line")
    parser.add_argument("--model", default=SMOL)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        requests, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        write_requests(requests, arguments.requests, arguments.vary)
        command = [sys.executable, "-m", "batchgen", "openai-batch", requests, results, "--json"]
        command += [f"--set={setting}" for setting in revision_setting(arguments.model)]
        summary = json.loads(subprocess.check_output([*command, "--model", arguments.model]))
        figures = {
            "requests": summary["ok"],
            "file_mb": round(requests.stat().st_size / 1e6),
            "requests_per_second": round(summary["ok"] / summary["run_seconds"]),
            "peak_mb": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
