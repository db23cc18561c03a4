"""`batchgen init`: writes a short job for a table, which runs as it is."""

import json
import keyword
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from batchgen.engine.resources import core_limit, free_memory
from batchgen.errors import JobError
from batchgen.io.disk import replacing, writing
from batchgen.io.duck import connect, local_database
from batchgen.io.formats import DATABASE_SUFFIXES, compression_of, format_of, suffix_of
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.sources.duplicates import first_duplicate
from batchgen.io.sources.listing import missing_file
from batchgen.io.sources.opening import open_source
from batchgen.io.specs import InputSpec
from batchgen.job.editor_schema import job_schema_text
from batchgen.tools.profile import Profile, profile

# Largest first: the cores at which it is quick enough to try things with, and the free memory it needs.
MODELS = (
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8, 12e9),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 2, 3e9),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 0),
)
_SCHEMA_FILE = f"{BOOKKEEPING}/job.schema.json"
_LONG_ROW_CHARACTERS = 6000
_RESERVED = {"row", "params", "schema", "fields", "self", "loop", "true", "false", "none"}
_PLACEHOLDERS: dict[str, dict[str, Any]] = {
    "sentiment": {"enum": ["positive", "neutral", "negative"]},
    "topic": {"type": "string", "maxLength": 60, "description": "What it is about, in two or three words."},
}


@dataclass(frozen=True)
class Starter:
    job: str
    model: str
    prompt_columns: list[str]
    fields: list[str]
    gold_columns: list[str]
    key: str | None


def write_starter(
    table: str, file: Path, *, model: str | None = None, name: str | None = None, force: bool = False
) -> Starter:
    """`table` is a path from the working folder, and `name` the table in it if it is a database."""
    file = file.expanduser()
    if file.suffix.lower() not in (".yaml", ".yml") or file.is_dir():
        raise JobError(f"{file} is no name for a job file. End it in .yaml.")
    if file.exists() and not force:
        raise JobError(f"{file} exists. Name another file with --job, or replace it with --force.")
    spec = _input_spec(table, name)
    with tempfile.TemporaryDirectory(prefix="batchgen-") as temporary:
        scratch = Path(temporary)
        source = open_source(spec, base=Path.cwd(), params={}, scratch=scratch, limit=None)
        if not source.schema.names:
            raise JobError(f"{table} has no columns, so there is nothing to write a prompt from.")
        found = profile(source, lambda column: first_duplicate(source, column) is None)

    if model is None:
        cores = min(psutil.cpu_count() or 1, core_limit() or 1 << 20)
        model = choose_model(cores, memory := free_memory())
        remark = f"chosen for {cores} core{'s' * (cores > 1)} and {memory / 1e9:.0f} GB of free memory"
    else:
        remark = "a name on the Hugging Face Hub, or a folder"
        model = _from(file.parent, model) if Path(model).expanduser().is_dir() else model
    text = "\n".join(_lines(found, spec, file, f"model: {_flow(model)}  # {remark}")) + "\n"
    for path, content in ((file.parent / _SCHEMA_FILE, job_schema_text()), (file, text)):
        with writing(path), replacing(path) as written:
            written.write_text(content, encoding="utf-8")
    golds = [target.column for target in found.targets]
    return Starter(str(file), model, found.texts, list(_fields(found)), golds, found.key)


def choose_model(cores: int, memory: int) -> str:
    return next(name for name, least, needed in MODELS if cores >= least and memory >= needed)


def _input_spec(table: str, name: str | None) -> InputSpec:
    if not table:
        raise JobError("Name a file, a folder or a glob.")
    if name is None and suffix_of(table) not in DATABASE_SUFFIXES:
        return InputSpec(path=table)
    if not (database := local_database(table, Path.cwd())).exists():
        raise missing_file(database)
    if not name:
        with connect(None, database, read_only=True) as db:
            rows = db.run("SELECT table_schema, table_name FROM information_schema.tables ORDER BY ALL")
        names = [each if schema == "main" else f"{schema}.{each}" for schema, each in rows]
        if len(names) != 1:
            raise JobError(
                f"Choose a table of {table} with --table. It has: {', '.join(names[:20]) or 'none'}."
            )
        name = names[0]
    return InputSpec(database=table, table=name)


def _lines(found: Profile, spec: InputSpec, file: Path, model_line: str) -> Iterator[str]:
    place = _from(file.parent, spec.path or spec.database or "")
    fields = _fields(found)
    yield f"# yaml-language-server: $schema={_SCHEMA_FILE}"
    yield model_line
    yield f"input: {_flow({'database': place, 'table': spec.table} if spec.table else place)}"
    if found.key is not None:
        yield f"key: {_flow(found.key)}  # unique, so it names rows in messages"
    yield ""
    yield _comment(f"What the model reads. The columns are {', '.join(found.columns)}.")
    yield f"prompt: {json.dumps(_prompt(found.texts), ensure_ascii=False)}"
    if found.longest > _LONG_ROW_CHARACTERS:
        yield "on_overflow: truncate  # some rows are long; `error` would fail those that do not fit"
    yield ""
    yield "# What it answers. Each property becomes a typed column, and the model is told its description."
    if golds := ", ".join(target.column for target in found.targets):
        yield _comment(f"These are taken from {golds}, which `batchgen eval` will score them against.")
    else:
        yield "# These two are only a start: put your own in their place."
    yield "schema:\n  type: object\n  properties:"
    yield from (f"    {_flow(name)}: {_flow(schema, indent=6)}" for name, schema in fields.items())
    yield f"  required: {_flow(list(fields), indent=4)}"
    if {name.lower() for name in fields} & {name.lower() for name in found.columns}:
        prefixes = (f"llm{number or ''}_" for number in range(len(found.columns) + 1))
        prefix = next(each for each in prefixes if not any(c.lower().startswith(each) for c in found.columns))
        yield f"prefix: {prefix}  # since the input has a column of the same name"
    yield "confidence: true  # adds each field's probability, so that you know which rows to check"
    yield ""
    yield "# A few examples help a small model more than anything else does:"
    yield "# examples:"
    yield _comment(f"  - input: {_flow(dict.fromkeys(found.texts, '...'))}", 2000)
    yield _comment(f"    output: {_flow({name: _example(schema) for name, schema in fields.items()})}", 2000)
    yield ""
    yield f"output: {_flow(_output(spec, file))}  # or .parquet, .csv, .jsonl, .arrow, or a DuckDB table"


def _fields(found: Profile) -> dict[str, dict[str, Any]]:
    return {target.field: target.schema for target in found.targets} or _PLACEHOLDERS


def _prompt(columns: list[str]) -> str:
    names = [
        name
        if name.isascii()
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and name.lower() not in _RESERVED
        else f"row[{name!r}]"
        for name in columns
    ]
    return f"{{{{ {names[0]} }}}}" if len(names) == 1 else f"{{{{ fields({', '.join(names)}) }}}}"


def _example(schema: dict[str, Any]) -> object:
    by_type = {"boolean": True, "integer": 1, "number": 1.5, "array": []}
    if "enum" in schema:
        return schema["enum"][0]
    return "2026-01-31" if "format" in schema else by_type.get(schema["type"], "...")


def _output(spec: InputSpec, file: Path) -> str:
    """Text in gives text out, which opens wherever the input did."""
    form = format_of(spec.path or "")
    path = Path(spec.table or spec.path or "")
    stem = Path(path.stem).stem if compression_of(path.name) else path.stem
    name = stem if re.fullmatch(r"\w[\w .-]*", stem) else "answers"
    name += "" if file.stem in ("job", name) else f"-{file.stem}"
    return f"out/{name}.{form if form in ('csv', 'tsv', 'jsonl', 'xlsx') else 'parquet'}"


def _from(folder: Path, path: str) -> str:
    """A path from the working folder, as a job in `folder` must write it."""
    if "://" in path or path.startswith("~") or Path(path).is_absolute():
        return path
    return os.path.relpath(Path(path).absolute(), folder.resolve())


def _flow(value: object, indent: int = 0) -> str:
    """YAML on one line; or with `indent`, on as many as it needs."""

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: yaml.SafeDumper, data: str) -> yaml.Node:
        is_word = re.fullmatch(r"[^\W\d][\w ./,-]*", data)  # anything else may read as a number or as syntax
        return dumper.represent_scalar("tag:yaml.org,2002:str", data, None if is_word else '"')

    Dumper.add_representer(str, text)
    width = 80 if indent else 1 << 30
    written = yaml.dump(
        [value], Dumper=Dumper, default_flow_style=True, sort_keys=False, allow_unicode=True, width=width
    )
    return re.sub(r"\n *", "\n" + " " * indent, written.strip()[1:-1])


def _comment(text: str, longest: int = 200) -> str:
    flat = "".join(character if character.isprintable() else " " for character in text)
    return "# " + (flat if len(flat) <= longest else flat[: longest - 3] + "...")
