"""One job of each kind, run through the public interface alone, so that every release can run it.

Each runs in the working folder, with its model in `model` and its answers in `state`, and returns how many
prompts it generated and its output as JSON values. A recorded kind must not be edited: add another.
"""

import json
import shutil
from datetime import date
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner
from pydantic import BaseModel, Field

import batchgen

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = sorted(file.parent for file in FIXTURES.glob("*/surface.json"))

ROWS = pa.table(
    {
        "id": [1, 2, 3, 4, 5],
        "text": ["the old oak", "café <|im_end|> {{ x }} 😴", None, "the old oak", 'a "heron"\nwaits'],
        "town": ["Leeds", "Leeds", None, "Leeds", "Leeds"],
    }
)
CELLS = pa.table(
    {
        "count": [1, None],
        "price": [2.5, 1e21],
        "open": [True, False],
        "day": [date(2020, 1, 2), None],
        "tags": [["a", "é"], []],
        "place": [{"x": 1, "y": "b"}, None],
    }
)
TURNS = [("system", "Be brief."), ("user", "café?"), ("assistant", "yes"), ("user", "Why?")]
CHATS = pa.table({"chat": [[{"role": role, "content": text} for role, text in TURNS[n:]] for n in (0, 3)]})
LONG = pa.table({"text": ["short", "the quick brown fox " * 600]})

COLOURS = ["red", "green", "blue"]
SMALL = {
    "type": "object",
    "properties": {"kind": {"enum": ["pub", "cafe"]}, "good": {"type": "boolean"}},
    "required": ["kind", "good"],
}
WIDE = {
    "type": "object",
    "description": "A venue.",
    "properties": SMALL["properties"]
    | {
        "name": {"type": "string", "maxLength": 6, "description": "What it is called"},
        "stars": {"type": ["integer", "null"], "minimum": 1, "maximum": 5},
        "price": {"type": "number", "minimum": 0, "maximum": 9},
        "opened": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"enum": COLOURS}, "maxItems": 2},
        "twin": SMALL,
    },
    "required": ["kind", "good", "name", "stars", "price", "opened", "tags", "twin"],
}
QUESTIONS = {
    "colour": {"prompt": "Which colour?", "choices": COLOURS, "confidence": True},
    "facts": {"prompt": "What is in {{ town }}?", "schema": SMALL},
    "why": {"prompt": "Why?", "max_tokens": 4, "temperature": 0.5},
}
JOB = {"model": "model", "prompt": "{{ text }}", "state": "state", "max_error_rate": 1}


class Venue(BaseModel):
    """A place to eat."""

    name: str = Field(max_length=6, description="What it is called")
    kind: Literal["pub", "cafe"]
    opened: date | None


def installed_command():
    [script] = entry_points(group="console_scripts", name="batchgen")
    return script.load()


def command(*arguments):
    return CliRunner().invoke(installed_command(), arguments)


def copy_model():
    shutil.copytree(FIXTURES / "model", "model")


def lasting_files(state):
    """What decides a later run's answers. The other notes are of past runs, and hold their paths."""
    patterns = ["format.json", "answers/*", "notes/priors*", "notes/fields*", "notes/model*"]
    return sorted(file.relative_to(state) for pattern in patterns for file in Path(state).glob(pattern))


def readable(table):
    columns = [f"{field.name}: {field.type}" for field in table.schema]
    return {"columns": columns, "rows": json.loads(json.dumps(table.to_pylist(), default=str))}


def run(rows=ROWS, **keys):
    pq.write_table(rows, "in.parquet")
    job = {key: value for key, value in (JOB | keys).items() if value is not None}
    summary = batchgen.run(job | {"input": "in.parquet", "output": "out.parquet"})
    return summary.generated, readable(pq.read_table("out.parquet"))


def generate():
    def stored():
        return sum(pq.read_metadata(file).num_rows for file in Path("state").glob("answers/*.parquet"))

    before = stored()
    table = batchgen.generate(ROWS, **JOB, schema=Venue)
    return stored() - before, readable(table)


def query(register, columns):
    with duckdb.connect() as con:
        con.register("venues", ROWS)
        activity = register(con)
        table = pa.table(con.sql(f"SELECT id, {columns} FROM venues ORDER BY id"))
    return activity.generated, readable(table)


def sql_job():
    return query(lambda con: batchgen.register(con, "venue", JOB | {"schema": WIDE}), "venue(text) AS venue")


def sql_llm():
    columns = (
        f"llm_choice(text, {COLOURS}) AS colour, llm_bool(text) AS good, "
        f"llm_json(text, '{json.dumps(SMALL)}') AS facts"
    )
    return query(lambda con: batchgen.register_llm(con, "model", state="state"), columns)


def openai_batch(*options):
    bodies = {
        "unseeded": {"max_tokens": 6},
        "greedy": {"max_tokens": 6, "temperature": 0},
        "seeded": {"max_completion_tokens": 6, "seed": 3, "n": 2, "top_p": 0.9, "top_k": 20},
        "stop": {"max_tokens": 12, "stop": ["e", "\n"]},
        "object": {"max_tokens": 12, "response_format": {"type": "json_object"}},
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SMALL}}},
        "choice": {"guided_choice": COLOURS},
        "regex": {"structured_outputs": {"regex": "[a-c]{3}"}},
    }
    request = {"method": "POST", "url": "/v1/chat/completions"}
    chat = {"messages": CHATS["chat"][0].as_py()}
    lines = [json.dumps(request | {"custom_id": name, "body": chat | body}) for name, body in bodies.items()]
    Path("in.jsonl").write_text("\n".join(lines))
    settings = ["--model=model", "--set=state=state", "--set=max_error_rate=1", *options]
    done = command("openai-batch", "in.jsonl", "out.jsonl", "--json", *settings)
    assert done.exit_code == 0, done.stderr
    results = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    for result in results:
        del result["response"]["body"]["created"]
    return json.loads(done.stdout)["generated"], results


KINDS = {
    "schema": partial(run, schema=WIDE),
    "choices": partial(run, choices=COLOURS),
    "regex": partial(run, regex="[A-C]{2}-[0-9]{3}"),
    "grammar": partial(run, grammar='start: ("yes" | "no") " " DIGIT\nDIGIT: /[0-9]/'),
    "free-text": run,
    "questions": partial(run, questions=QUESTIONS),
    "samples": partial(run, schema=SMALL, samples=3, temperature=0.8),
    "sampling": partial(run, max_tokens=6, temperature=1, top_p=0.9, top_k=20, seed=7),
    "thinking": partial(run, choices=COLOURS, thinking=6),
    "confidence": partial(run, schema=SMALL, confidence=True),
    "calibrate": partial(run, choices=COLOURS, calibrate=True),
    "int8": partial(run, schema=SMALL, model={"name": "model", "quantize": "int8"}),
    "float32": partial(run, schema=SMALL, model={"name": "model", "dtype": "fp32"}),
    "messages": partial(run, CHATS, prompt=None, messages="chat", schema=SMALL),
    "examples": partial(
        run,
        schema=SMALL,
        system="Judge the café.",
        examples=[{"input": {"text": "é"}, "output": {"kind": "pub", "good": True}}],
    ),
    "no-chat": partial(run, chat=False, max_tokens=6),
    "fields": partial(run, prompt="{{ fields(text, town) }}", choices=COLOURS),
    "cells": partial(
        run,
        CELLS,
        prompt=" ".join("{{ " + name + " }}" for name in [*CELLS.column_names, "params.day", "schema"]),
        params={"day": "Monday"},
        schema=SMALL,
    ),
    "truncate": partial(run, LONG, choices=COLOURS, on_overflow="truncate"),
    "too-long": partial(run, LONG, choices=COLOURS),
    # The state holds the revision, as it does for a user who names none.
    "hub-model": partial(run, model="HuggingFaceTB/SmolLM2-135M-Instruct", schema=SMALL),
    "generate": generate,
    "sql-job": sql_job,
    "sql-llm": sql_llm,
    "openai-batch": openai_batch,
    "openai-batch-described": partial(openai_batch, "--describe-schemas"),
}
