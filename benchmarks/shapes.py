"""Writes three jobs into a folder, for benchmarks.compare and benchmarks.ablation.

    python -m benchmarks.shapes FOLDER

plain.yaml has no schema and no shared prefix, with 128 tokens in and up to 128 out. long.yaml has prompts
of 4,000 tokens. copy.yaml has four rows whose answers repeat their input.
"""

import csv
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks.models import SMOL, pinned

# Each is one token after a space.
WORDS = """river stone garden window market letter bridge winter engine forest kitchen doctor silver island
morning teacher valley pocket candle harbor mirror ladder orange planet ticket village basket""".split()  # noqa: SIM905


def write(folder: Path, name: str, texts: list[str], **keys: object) -> None:
    pq.write_table(pa.table({"text": texts}), folder / f"{name}.parquet")
    job = {
        "model": pinned(SMOL),
        "input": f"{name}.parquet",
        "prompt": "{{ text }}",
        "output": f"out/{name}.parquet",
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(job | keys | {"max_error_rate": 1}))


def main() -> None:
    folder, rng = Path(sys.argv[1]), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)

    def words(count: int) -> str:
        return "".join(f" {word}" for word in rng.choices(WORDS, k=count))

    write(folder, "plain", [words(128) for _ in range(256)], chat=False, system="", max_tokens=128)
    write(folder, "long", [words(4000) for _ in range(12)], chat=False, system="", max_tokens=16)
    with (Path(__file__).parents[1] / "jobs/data/tickets.csv").open(encoding="utf-8") as file:
        tickets = [row["text"] for row in csv.DictReader(file)]
    passages = [" ".join(tickets[start : start + 10]) for start in range(0, 40, 10)]
    prompt = "Letter:\n{{ text }}\n\nThe same letter, word for word:\n{{ text.split()[:4] | join(' ') }}"
    write(folder, "copy", passages, prompt=prompt, chat=False, system="", max_tokens=120)


if __name__ == "__main__":
    main()
