"""`batchgen init`: writes a short job for a table, which runs as it is."""

import json
import keyword
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import psutil
import yaml

from batchgen.engine.resources import core_limit, free_memory
from batchgen.errors import JobError
from batchgen.io.disk import replacing, writing
from batchgen.io.duck import connect, local_database
from batchgen.io.formats import DATABASE_SUFFIXES, compression_of, document_kind, format_of, suffix_of
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.sources.duplicates import first_duplicate
from batchgen.io.sources.listing import list_files, missing_file
from batchgen.io.sources.opening import open_source
from batchgen.io.sources.source import Source
from batchgen.io.specs import InputSpec
from batchgen.job.editor_schema import job_schema_text
from batchgen.job.file import load_job
from batchgen.job.spec import Job, Origin
from batchgen.tools.profile import Profile, profile

# Largest first: the cores at which it is quick enough to try things with, and the free memory it needs.
MODELS = (
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8, 12e9),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 2, 3e9),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 0),
)
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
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
    nullable_fields: list[str]


def write_starter(
    spec: InputSpec,
    file: Path,
    *,
    params: Mapping[str, str] | None = None,
    model: str | None = None,
    force: bool = False,
) -> Starter:
    """The paths in `spec` start from the working folder."""
    file = file.expanduser()
    if file.suffix.lower() not in (".yaml", ".yml") or file.is_dir():
        raise JobError(f"{file} is no name for a job file. End it in .yaml.")
    if file.exists() and not force:
        raise JobError(f"{file} exists. Name another file with --job, or replace it with --force.")
    with tempfile.TemporaryDirectory(prefix="batchgen-") as temporary:
        scratch = Path(temporary)
        spec = _as_documents(spec) or spec
        source = _open(spec, file.parent, params or {}, scratch)
        if not source.schema.names:
            raise JobError(
                f"{spec.path or 'The input'} has no columns, so there is nothing to write a prompt from."
            )
        if spec.format == "documents":
            found = Profile(["path", "text", "pages"], ["text"], 0, "path", [], 0)
        else:
            found = profile(source, lambda column: first_duplicate(source, column) is None)

    if model is None and found.pictures:
        model, remark = SEEING_MODEL, "it sees pictures"
    elif model is None:
        cores = min(psutil.cpu_count() or 1, core_limit() or 1 << 20)
        model = choose_model(cores, memory := free_memory())
        remark = f"chosen for {cores} core{'s' * (cores > 1)} and {memory / 1e9:.0f} GB of free memory"
    else:
        remark = "a name on the Hugging Face Hub, or a folder"
        model = _from(file.parent, model) if Path(model).expanduser().is_dir() else model
    text = "\n".join(_lines(found, spec, params, file, f"model: {_flow(model)}  # {remark}")) + "\n"
    for path, content in ((file.parent / _SCHEMA_FILE, job_schema_text()), (file, text)):
        with writing(path), replacing(path) as written:
            written.write_text(content, encoding="utf-8")
    golds = [target.column for target in found.targets]
    nullable = [target.field for target in found.targets if target.nulls]
    return Starter(str(file), model, found.texts, list(_fields(found)), golds, found.key, nullable)


def choose_model(cores: int, memory: int) -> str:
    return next(name for name, least, needed in MODELS if cores >= least and memory >= needed)


def input_spec(place: str | None, options: Mapping[str, Any], settings: Sequence[str] = ()) -> InputSpec:
    """`place` holds files or is a DuckDB file. `options` are keys of `input`, and `settings` as `--set`'s."""
    if others := [each for each in settings if not each.startswith("input.")]:
        raise JobError(f"--set takes a key of the input here, such as input.hive=false, not `{others[0]}`.")
    if not place and "query" not in options:
        raise JobError("Name a file, a folder or a glob, or give --query.")
    if {"table", "query"} <= options.keys():
        raise JobError("--table and --query exclude each other. Keep one.")
    values = dict(options)
    if place and "query" in options and suffix_of(place) not in DATABASE_SUFFIXES and format_of(place):
        raise JobError(
            f"With --query, INPUT is a DuckDB file. Name other files in the query: FROM '{place}'."
        )
    if place and (suffix_of(place) in DATABASE_SUFFIXES or options.keys() & {"table", "query"}):
        values = {"database": place} | values
        if not options.keys() & {"table", "query"}:
            values["table"] = _only_table(place)
    elif place:
        values = {"path": place} | values
    job = Job.parse(
        {"model": "any", "prompt": "", "input": values}, Origin(overridden=frozenset({("input",)}))
    )
    return cast(InputSpec, load_job(job, settings=settings).input)


def _as_documents(spec: InputSpec) -> InputSpec | None:
    """When the path names documents and no table. A single .txt file may as well be a table."""
    if spec.path is None or spec.changed(("format", "delimiter", "header", "names")):
        return None
    documents = spec.model_copy(update={"format": "documents"})
    with suppress(JobError):
        found = list_files(spec.path, documents, Path.cwd(), ())
        is_one_text = found.kind == "file" and document_kind(spec.path) == "text"
        if not is_one_text and not any(
            file.format or compression_of(file.path) for file in found.passed_over
        ):
            return documents
    return None


def _open(spec: InputSpec, folder: Path, params: Mapping[str, str], scratch: Path) -> Source:
    """The paths inside a query cannot be rewritten for a job in `folder`, so it must work from there."""
    if spec.query is None or folder.resolve() == Path.cwd():
        return open_source(spec, base=Path.cwd(), params=params, scratch=scratch, limit=None)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    moved = spec.model_copy(update={"database": spec.database and _from(folder, spec.database)})
    try:
        return open_source(moved, base=folder.resolve(), params=params, scratch=scratch, limit=None)
    except JobError as error:
        raise JobError(f"{error}\nPaths in a query start from the job's folder, {folder}.") from error


def _only_table(table: str) -> str:
    if not (database := local_database(table, Path.cwd())).exists():
        raise missing_file(database)
    with connect(None, database, read_only=True) as db:
        rows = db.run("SELECT table_schema, table_name FROM information_schema.tables ORDER BY ALL")
    names = [each if schema == "main" else f"{schema}.{each}" for schema, each in rows]
    if len(names) != 1:
        raise JobError(f"Choose a table of {table} with --table. It has: {', '.join(names[:20]) or 'none'}.")
    return names[0]


def _lines(
    found: Profile, spec: InputSpec, params: Mapping[str, str] | None, file: Path, model_line: str
) -> Iterator[str]:
    fields, source = _fields(found), spec.model_dump(mode="json", exclude_defaults=True)
    source |= {key: _from(file.parent, source[key]) for key in ("path", "database") if key in source}
    written = source["path"] if source.keys() == {"path"} else source
    yield f"# yaml-language-server: $schema={_SCHEMA_FILE}"
    yield model_line
    yield f"input: {_flow(written)}"
    if params:
        yield f"params: {_flow(dict(params))}  # defaults for --param"
    if found.key is not None:
        yield f"key: {_flow(found.key)}  # unique, so it names rows in messages"
    yield ""
    yield _comment(f"What the model reads. The columns are {', '.join(found.columns)}.")
    yield f"prompt: {json.dumps(_whole_prompt(found), ensure_ascii=False)}"
    if found.pictures:
        yield "# Without `size`, the model sees finer detail and takes up to 17 times as long."
    if spec.format == "documents":
        yield "split: {column: text}  # a long document is asked in pieces, and the answers are merged"
    if found.longest > _LONG_ROW_CHARACTERS:
        yield "on_overflow: truncate  # some rows are long; `error` would fail those that do not fit"
    yield ""
    yield "# What it answers. Each property becomes a typed column, and the model is told its description."
    if golds := ", ".join(target.column for target in found.targets):
        yield _comment(f"These are taken from {golds}, which `batchgen eval` will score them against.")
        if any(target.nulls for target in found.targets):
            yield "# An empty gold cell is taken for null. If such rows are just not labelled, remove null."
    else:
        yield "# These two are only a start: put your own in their place."
    yield "schema:\n  type: object\n  properties:"
    nulls = {target.field: target.nulls for target in found.targets if target.nulls}
    for name, schema in fields.items():
        remark = f"  # null in {nulls[name]:,} of {found.labelled_rows:,} rows" if name in nulls else ""
        yield from _property(name, schema, 4, remark)
    yield f"  required: {_flow(list(fields), indent=4)}"
    if {name.lower() for name in fields} & {name.lower() for name in found.columns}:
        prefixes = (f"llm{number or ''}_" for number in range(len(found.columns) + 1))
        prefix = next(each for each in prefixes if not any(c.lower().startswith(each) for c in found.columns))
        yield f"prefix: {prefix}  # since the input has a column of the same name"
    yield "confidence: true  # adds each field's probability, so that you know which rows to check"
    yield ""
    if found.targets and not found.pictures:
        labels = {"input": written, "nearest": 8} | ({} if _has_prefix(found) else {"prefix": ""})
        yield "# Rows with gold can teach the model. With `labels` they keep their gold, and other rows are"
        yield "# shown the most similar of them. `eval` leaves them out, so keep some gold apart to score on."
        yield _comment(f"labels: {_flow(labels)}", 1 << 20)
        yield ""
    yield "# A few examples help a small model:"
    yield "# examples:"
    yield _comment(f"  - input: {_flow(dict.fromkeys(found.texts, '...'))}", 2000)
    yield _comment(f"    output: {_flow({name: _example(schema) for name, schema in fields.items()})}", 2000)
    yield ""
    yield f"output: {_flow(_output(spec, file))}  # or .parquet, .csv, .jsonl, .arrow, or a DuckDB table"


def _has_prefix(found: Profile) -> bool:
    return found.targets[0].column != found.targets[0].field


def _property(name: str, schema: dict[str, Any], indent: int, remark: str = "") -> Iterator[str]:
    """One that holds records takes a line for each of their members."""
    start, inner = f"{' ' * indent}{_flow(name)}:", " " * (indent + 2)
    if "properties" not in schema and "properties" not in schema.get("items", {}):
        yield f"{start} {_flow(schema, indent=indent + 2)}{remark}"
        return
    yield start + remark
    for key, value in schema.items():
        if key == "properties":
            yield f"{inner}properties:"
            for member, own in value.items():
                yield from _property(member, own, indent + 4)
        elif key == "items":
            yield from _property(key, value, indent + 2)
        else:
            yield f"{inner}{key}: {_flow(value, indent=indent + 4)}"


def _fields(found: Profile) -> dict[str, dict[str, Any]]:
    return {target.field: target.schema for target in found.targets} or _PLACEHOLDERS


def _whole_prompt(found: Profile) -> str:
    shown = "".join(f"{{{{ image({_variable(name)}, size=512) }}}}" for name in found.pictures)
    texts = [name for name in found.texts if name not in found.pictures]
    return shown + (_prompt(texts) if texts else "Describe this picture.")


def _variable(column: str) -> str:
    is_name = column.isascii() and column.isidentifier() and not keyword.iskeyword(column)
    return column if is_name and column.lower() not in _RESERVED else f"row[{column!r}]"


def _prompt(columns: list[str]) -> str:
    names = list(map(_variable, columns))
    return f"{{{{ {names[0]} }}}}" if len(names) == 1 else f"{{{{ fields({', '.join(names)}) }}}}"


def _example(schema: dict[str, Any]) -> object:
    if "enum" in schema:
        return schema["enum"][0]
    if "format" in schema:
        return {"date": "2026-01-31", "time": "09:30:00Z", "date-time": "2026-01-31T09:30:00Z"}[
            schema["format"]
        ]
    members = {name: _example(each) for name, each in schema.get("properties", {}).items()}
    by_type = {"boolean": True, "integer": 1, "number": 1.5, "array": [], "object": members}
    return by_type.get(schema["type"] if isinstance(schema["type"], str) else schema["type"][0], "...")


def _output(spec: InputSpec, file: Path) -> str:
    """Text in gives text out, which opens wherever the input did."""
    form = spec.format or format_of(spec.path or "")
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
