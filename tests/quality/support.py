import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.scripted import last_user_turn

_WORDS = "the quick brown fox jumps over lazy dog and heron waits by tide tables for moss red green".split()  # noqa: SIM905


def sentence(seed, words):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def documents(count=6, questions=4, words=40):
    """Columns in which each document has several questions, in no order."""
    rows = [
        (sentence(d, words), f"{d * questions + q} {sentence((d + 1) * 1000 + q, 3)}?")
        for d in range(count)
        for q in range(questions)
    ]
    random.Random(0).shuffle(rows)
    return {"document": [row[0] for row in rows], "question": [row[1] for row in rows]}


def says(answers):
    """A reply for each row's text."""
    return lambda prompt: json.dumps(answers[last_user_turn(prompt)], ensure_ascii=False)


def write_output(project, path=None, **columns):
    """An output as a run would leave it, for tests that choose every answer and confidence."""
    rows = len(next(iter(columns.values())))
    status = {"_status": ["ok"] * rows, "_error": pa.nulls(rows, pa.string())}
    path = path or project.output
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(status | columns), path)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
