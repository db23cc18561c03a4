"""The JSON Schema of the job file, for editors.

python -m batchgen.job.editor_schema > docs/job.schema.json
"""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from batchgen.job.spec import Job

Schema = dict[str, Any]

_QUESTION = {
    "prompt": "A Jinja template. Its variables are the columns, row['any name'], params.X and schema. "
    "{{ fields(a, b) }} gives labelled columns in the order that shares most, and {{ image(photo) }} "
    "shows a picture.",
    "schema": "The answer's JSON Schema: inline, a .json or .yaml file, or module:Name for a Python type.",
    "choices": "In place of `schema`: the labels to choose from, or the `column` that lists each row's own.",
    "regex": "In place of `schema`: a regular expression that the answer matches.",
    "grammar": "In place of `schema`: a Lark or GBNF grammar, inline or a .lark or .gbnf file.",
    "max_tokens": "The answer's budget. At the budget, the engine closes the answer so that it stays valid.",
    "thinking": "A token budget for reasoning before the answer.",
    "temperature": "0 always takes the likeliest token. More gives more variety.",
    "top_p": "Sample only from the likeliest tokens that together have this probability.",
    "top_k": "Sample only from this many of the likeliest tokens.",
    "seed": "Randomness depends only on this, the prompt and the sample's number.",
    "confidence": "Add `_confidence`, with a probability for each field.",
    "calibrate": "Estimate the model's bias towards each label on a sample of the table, and divide it out.",
    "check": "A function (answer, row), as module:name, that accepts an answer or gives a reason to redo it.",
}
_PLACE = {
    "database": "A DuckDB file.",
    "table": "A table in `database`, as NAME or SCHEMA.NAME.",
    "endpoint": "The address of an S3-compatible store.",
    "region": "The S3 region.",
    "format": "The format, when the name does not tell it.",
}
_DESCRIPTIONS = {
    "Job": {
        **_QUESTION,
        "model": "A model on the Hugging Face Hub, or a folder.",
        "input": "A file, folder or glob, or a DuckDB table or query. Paths start from the job file.",
        "output": "A .parquet, .arrow, .jsonl, .csv or .tsv file, a folder ending in /, or a DuckDB table.",
        "key": "A unique column. It names rows in messages, and matches them in `merge` and `eval`.",
        "system": 'The system message. "" sends none. The default one describes the schema.',
        "examples": "Rows with their answers, which become user and assistant turns.",
        "messages": "In place of `prompt`: a column that holds chat messages.",
        "chat": "false sends the prompt as it is, with no chat template.",
        "questions": "Questions by name, each put after the shared `prompt`. Each gives a struct column.",
        "samples": "This many answers for each row, as output rows numbered in `_sample`.",
        "on_overflow": "What becomes of a row that is too long for the context.",
        "skip_empty": "Skip a row in which every column that the prompt uses is empty or only white space.",
        "split": "Ask each piece of a long cell, and merge the answers.",
        "max_error_rate": "The share of new rows that may fail or be closed before the exit code is 3.",
        "keep": "The input columns to copy, as a list or a map of old name to new. All by default.",
        "prefix": "Starts the name of each field's column.",
        "params": "Defaults for --param. Write {{ params.X }} in prompts and paths, and $X in queries.",
        "state": "The folder for finished answers. By default .batchgen/JOB_NAME beside the output.",
        "engine": "How the model is run. Everything is chosen automatically by default.",
        "cluster": "Run on Ray, and not in this process.",
        "labels": "A table of right answers, in any form that `input` takes. They take the model's place.",
        "embedder": "The sentence embedder that finds similar rows: a folder, or name[@revision] on the Hub.",
        "cascade": "Train a fast student as the job runs, to answer rows in the model's place.",
    },
    "CascadeSpec": {
        "teacher": "Who teaches the student. With `labels` it answers every row, and no model is loaded.",
        "agreement": "The least share of output rows that must equal the model's answer in every field.",
        "risk": "The chance that the agreement falls short.",
    },
    "LabelsSpec": {
        "input": "The table, with the label of each field X in a column gold_X.",
        "nearest": "Show each row this many of its most similar labelled rows, as examples.",
        "prefix": "Starts the name of each field's label column.",
        "skip_null": "Whether a blank cell means no label, even for a field that may be null.",
    },
    "SplitSpec": {
        "column": "The column of text to cut, at paragraphs and then at sentences.",
        "tokens": "The most tokens in a piece. By default, what fits the context.",
        "overlap": "The most tokens that a piece repeats from the one before.",
        "merge": "false gives a row for each piece, numbered in `_piece`.",
    },
    "QuestionSpec": _QUESTION,
    "Example": {"input": "A value for each column that the prompt uses.", "output": "The right answer."},
    "ModelSpec": {
        "name": "A model on the Hugging Face Hub, a folder, or the `server`'s name for one.",
        "revision": "A branch, tag or commit. By default the job stays on the one of its first run.",
        "dtype": "The precision to compute in.",
        "quantize": "Multiply in 8 bits, which is faster and a little less exact.",
        "adapter": "A LoRA adapter: a folder, or name[@revision] on the Hub.",
        "trust_remote_code": "Run the Python code that comes with the model.",
        "file": "A GGUF file, within the repository or folder that `name` gives.",
        "long_context": "Use the model's long-range rotary factors.",
        "server": "An OpenAI-compatible endpoint that runs the model, such as http://127.0.0.1:8080/v1.",
        "api_key_env": "The variable that holds the server's key. Without it, none is sent.",
        "concurrency": "The most requests in flight. Fewer are sent while the server is overloaded.",
        "requests_per_minute": "A rate of requests to stay within.",
        "tokens_per_minute": "A rate of prompt and answer tokens to stay within.",
        "timeout": "The seconds to wait for one answer from the server.",
        "context_length": "The server's context in tokens, by which `on_overflow` judges a row.",
        "price": "What a million tokens cost on the server.",
        "max_cost": "Stop cleanly once a run has cost this much.",
        "extra_body": "More fields for each request, such as reasoning_effort.",
    },
    "Price": {"input": "For a million prompt tokens.", "output": "For a million answer tokens."},
    "InputSpec": {
        **_PLACE,
        "path": "A file, folder or glob, local or on s3://.",
        "query": "A DuckDB query. $X is bound to the parameter X.",
        "hive": "Make columns of folders named NAME=VALUE.",
        "filename": "Add a column of this name with each row's file.",
        "encoding": "The text encoding, such as cp1252. Detected by default.",
        "delimiter": "CSV: the character between cells. Detected by default.",
        "quote": 'CSV: the quote character, or "" for none.',
        "escape": "CSV: the character that escapes a quote.",
        "header": "CSV and Excel: whether the first row holds the names.",
        "names": "CSV and Excel: the columns' names.",
        "skip": "CSV and Excel: the number of lines above the table.",
        "null_values": "CSV and Excel: texts that mean NULL, besides an empty cell.",
        "pad_rows": "CSV: fill short rows with NULL.",
        "types": "A type for some columns, such as {price: number, day: date}.",
        "sheet": "A workbook's sheet: its name, or its number from 1.",
        "version": "A Delta Lake table's version, or an Iceberg snapshot's id. By default the latest.",
        "orient": "JSON: whether the outer keys of an object of objects are the columns or the index.",
        "records": "JSON: the key under which the rows are.",
    },
    "OutputSpec": {
        **_PLACE,
        "path": "A file, or a folder ending in / for Parquet parts.",
        "mode": "Replace the table, or merge into it on `key`.",
        "escape_formulas": "CSV: put ' before text that a spreadsheet would run.",
        "bom": "CSV: start with a byte order mark, which Excel needs for UTF-8.",
        "rows_per_part": "The most rows in each Parquet part of a folder.",
    },
    "EngineSettings": {
        "device": "Where the model runs: auto, cpu, cuda, mps, or one GPU such as cuda:1.",
        "cuda_graphs": "Replay small steps as CUDA graphs.",
        "kernels": "Which kernels to use.",
        "threads": "The number of CPU threads.",
        "kv_cache": "The memory for the KV cache, such as 4GB.",
        "max_batch_tokens": "The most tokens in one step.",
        "max_sequences": "The most rows in progress at once.",
        "share_prefixes": "Compute a prefix once for all the prompts that have it.",
        "tensor_parallel": "Split the model over this many devices.",
        "speculate": "Check guessed tokens in bulk: auto, always, off, or the name of a draft model.",
    },
    "ClusterSpec": {
        "address": "The Ray cluster to join.",
        "workers": "The number of engines.",
        "prefill_workers": "The number of engines that only compute prompts.",
    },
}

_TEXT = {"type": "string", "minLength": 1}
# What the validators accept before they give a value its declared type.
_SHORT_FORMS: dict[tuple[str, str], list[Schema]] = {
    ("Job", "model"): [_TEXT],
    ("Job", "input"): [_TEXT],
    ("Job", "split"): [_TEXT],
    ("Job", "output"): [_TEXT],
    ("Job", "labels"): [_TEXT, {"$ref": "#/$defs/InputSpec"}],
    ("LabelsSpec", "input"): [_TEXT],
    ("Job", "keep"): [_TEXT, {"type": "array", "items": {"type": ["string", "number"]}}],
    ("ModelSpec", "dtype"): [{"enum": ["bf16", "fp16", "fp32"]}],
    ("ModelSpec", "revision"): [{"type": "number"}],
    ("EngineSettings", "speculate"): [
        {"type": "boolean"},
        {
            "type": "object",
            "properties": {"model": _TEXT},
            "required": ["model"],
            "additionalProperties": False,
        },
    ],
}


def job_schema() -> Schema:
    root = Job.model_json_schema()
    for name, section in {"Job": root, **root["$defs"]}.items():
        section.pop("title", None)
        section.pop("description", None)  # a docstring, which is for those who read the source
        for key, value in section.get("properties", {}).items():
            section["properties"][key] = _property(name, key, value)
    teacher = {"properties": {"teacher": {"const": "labels"}}, "required": ["teacher"], "type": "object"}
    root["if"] = {"properties": {"cascade": teacher}, "required": ["cascade"]}
    root["else"] = {"required": root.pop("required")}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "batchgen job",
        "description": "Runs a language model over every row of a table.",
        **root,
    }


def job_schema_text() -> str:
    return json.dumps(job_schema(), indent=2) + "\n"


def _property(section: str, key: str, generated: Schema) -> Schema:
    notes = {"description": generated.pop("description", None) or _DESCRIPTIONS.get(section, {}).get(key)}
    notes["default"] = generated.pop("default", None) if "$ref" not in generated else None
    generated = {name: value for name, value in generated.items() if name not in ("default", "title")}
    if key == "schema":
        generated = {"type": ["object", "string", "boolean", "null"]}
    if key == "check":
        generated = {"type": ["string", "null"]}
    if short := _SHORT_FORMS.get((section, key)):
        generated = {"anyOf": [*short, *generated.get("anyOf", [generated])]}
    return {name: note for name, note in notes.items() if note is not None} | generated


if __name__ == "__main__":
    print(job_schema_text(), end="")
