"""Pictures: the same answers as transformers, and flat memory over many of them.

    python -m benchmarks.pictures answers [--pictures 6] [--size 512] [--dtype auto]
    python -m benchmarks.pictures memory [--pictures 300]

`answers` has SmolVLM describe drawn price tags, greedily and one thread each, here and in transformers in
float32. The times are the processor's, without loading. `memory` runs a Parquet file of distinct pictures
of 300 kB, and one of ten times as many, through the engine with a small random model.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from PIL import Image

import batchgen
from benchmarks.measure import run_job
from benchmarks.models import REVISIONS, SMOL_VLM, pinned
from jobs.data.write_price_tags import tag
from tests.support.pictures import Reference, saved, write_seeing_model

MOST_MEMORY = 1.2  # as a multiple of the smaller table's
ASKED, ANSWER_TOKENS = "Describe this picture.", 32
PRODUCTS = ["Apples", "Honey", "Rye bread", "Cheese", "Walnuts", "Green tea"]
COLOURS = ["red", "yellow", "green", "blue", "orange", "purple"]


def answers(count: int, size: int | None, dtype: str) -> bool:
    draw = random.Random(0)
    pictures = [tag(draw.choice(PRODUCTS), draw.randrange(100), draw.choice(COLOURS)) for _ in range(count)]
    shown = f"image(photo, size={size})" if size else "image(photo)"
    job = {
        "model": pinned(SMOL_VLM) | {"dtype": dtype},
        "system": "",
        "max_tokens": ANSWER_TOKENS,
        "max_error_rate": 1,
    }
    job["engine"] = {"threads": 1, "device": "cpu"}
    batchgen.generate(
        {"photo": pictures[:1]}, prompt="{{ image(photo, size=16) }}", **job | {"max_tokens": 1}
    )
    start = time.process_time()
    table = batchgen.generate({"photo": pictures}, prompt=f"{{{{ {shown} }}}}{ASKED}", **job)
    own_seconds = time.process_time() - start

    torch.set_num_threads(1)
    reference, options = Reference(SMOL_VLM, REVISIONS[SMOL_VLM], 64), {"size": {"longest_edge": size}}
    start = time.process_time()
    expected = [
        reference.answer(("user", picture, ASKED), max_tokens=ANSWER_TOKENS, **options if size else {})
        for picture in pictures
    ]
    their_seconds = time.process_time() - start

    pairs = [(a.strip(), b.strip()) for a, b in zip(table["result"].to_pylist(), expected, strict=True)]
    for own, theirs in pairs:
        print(f"same: {own!r}" if own == theirs else f"batchgen: {own!r}\ntransformers: {theirs!r}")
    same = sum(own == theirs for own, theirs in pairs)
    print(f"{same} of {count} the same. Seconds a picture: {own_seconds / count:.1f}", end=" ")
    print(f"against transformers' {their_seconds / count:.1f}")
    return same == count or dtype != "float32"  # rounding may decide a near tie


def memory(count: int) -> bool:
    peaks, generator = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        job = {"model": str(write_seeing_model(folder / "model")), "input": "in.parquet", "keep": []}
        job |= {"prompt": "{{ image(photo) }}What is it?", "choices": ["a", "b"]}
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        for rows in (count, 10 * count):
            with pq.ParquetWriter(folder / "in.parquet", pa.schema({"photo": pa.binary()})) as writer:
                for start in range(0, rows, 100):  # the row groups of Hugging Face's picture tables
                    pixels = generator.integers(
                        256, size=(min(100, rows - start), 316, 316, 3), dtype=np.uint8
                    )
                    writer.write_table(
                        pa.table({"photo": [saved(Image.fromarray(x), "BMP") for x in pixels]})
                    )
            measured = run_job(folder / "job.yaml", None, [], folder)
            assert measured.summary["ok"] == rows
            peaks.append(measured.peak_bytes)
            megabytes = (folder / "in.parquet").stat().st_size / 1e6
            print(f"{rows:,} pictures, {megabytes:,.0f} MB: a peak of {measured.peak_bytes / 1e6:,.0f} MB")
    return peaks[1] <= MOST_MEMORY * peaks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["answers", "memory"])
    parser.add_argument("--pictures", type=int)
    parser.add_argument("--size", type=int, help="without it, the model's own")
    parser.add_argument("--dtype", default="float32", help="batchgen's `model.dtype`")
    given = parser.parse_args()
    met = (
        answers(given.pictures or 6, given.size, given.dtype)
        if given.what == "answers"
        else memory(given.pictures or 300)
    )
    sys.exit(not met)


if __name__ == "__main__":
    main()
