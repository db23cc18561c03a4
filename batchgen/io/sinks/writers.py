"""Writing a stream of batches as one file, in each output format."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import JobError
from batchgen.io.arrow_types import ORIGINAL_TYPE, map_leaves
from batchgen.io.batches import gathered
from batchgen.io.formats import DATABASE_SUFFIXES, compression_of, format_of, suffix_of
from batchgen.io.geometry import to_geoparquet
from batchgen.io.opaque import opaque_kinds, readable
from batchgen.io.specs import OutputFormat, OutputSpec

METADATA_KEY = b"batchgen"
GROUP_ROWS = 122_880
GROUP_BYTES = 32 << 20

TRIAL = "limit"  # names the output of a `--limit` run that must not replace a full one


def output_format(spec: OutputSpec, name: str) -> OutputFormat:
    found = spec.format or format_of(name)
    if spec.format is None and suffix_of(name) in DATABASE_SUFFIXES:
        raise JobError(f"{name} is a database. Write `output: {{database: {spec.path}, table: NAME}}`.")
    is_other_workbook = format_of(name) == "xlsx" and suffix_of(name) != ".xlsx"
    if (
        found is None
        or found in ("json", "delta", "iceberg", "documents")
        or is_other_workbook
        or compression_of(name)
    ):
        raise JobError(
            f"The output {name} should end in .parquet, .arrow, .jsonl, .csv, .tsv or .xlsx,"
            " or in / for a folder of Parquet parts."
        )
    if found not in ("csv", "tsv") and (stray := spec.changed(("escape_formulas", "bom"))):
        raise JobError(f"`{stray[0]}` is for CSV and TSV, and the output {name} is {found}. Remove it.")
    return found


def tagged(path: str, tag: str) -> str:
    """NAME.tag.ext for a file, and NAME.tag/ for a folder."""
    suffix = "/" if path.endswith("/") else PurePosixPath(path).suffix
    return f"{path.removesuffix(suffix)}.{tag}{suffix}"


def check_table(
    schema: pa.Schema, known: Iterable[pa.RecordBatch], format_: OutputFormat, spec: OutputSpec
) -> None:
    """Writes each column to memory with no rows, so the writer itself says what it cannot hold."""
    for field in schema:
        alone = pa.schema([field.with_nullable(True)])
        try:
            _write(
                pa.BufferOutputStream(),
                "csv" if format_ == "xlsx" else format_,
                spec,
                alone,
                [_no_rows(alone)],
            )
        except (pa.ArrowException, OSError) as error:
            raise JobError(
                f"The column {field.name!r} has the type {field.type}, which {format_} cannot hold."
                " Leave it out of `keep`, cast it in a query, or write to an .arrow file."
            ) from error
    if format_ == "xlsx":
        from batchgen.io.sinks.workbook_writer import check_sheet

        check_sheet(schema, (_printed(batch, format_) for batch in known))


def write_table(
    path: Path,
    format_: OutputFormat,
    spec: OutputSpec,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    metadata: dict[str, Any],
) -> None:
    schema = schema.with_metadata({**(schema.metadata or {}), METADATA_KEY: json.dumps(metadata)})
    # Unlike Arrow's own files, Python's report the error number that tells a full disk.
    with path.open("wb", buffering=1 << 20) as file:
        _write(file, format_, spec, schema, batches)


def embedded_metadata(open_file: Callable[[], pa.NativeFile], format_: OutputFormat) -> dict[str, Any] | None:
    """None where there is no file, or it cannot be read, or it has no record."""
    with suppress(OSError, pa.ArrowException):
        return read_metadata(open_file, format_)
    return None


def read_metadata(open_file: Callable[[], pa.NativeFile], format_: OutputFormat) -> dict[str, Any] | None:
    with open_file() as file:
        schema = pq.read_schema(file) if format_ == "parquet" else pa.ipc.open_file(file).schema
    with suppress(KeyError, ValueError):
        value = json.loads((schema.metadata or {})[METADATA_KEY])
        return value if isinstance(value, dict) else None
    return None


def _write(
    file: Any, format_: OutputFormat, spec: OutputSpec, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> None:
    given = schema
    batches = (pa.RecordBatch.from_arrays(batch.columns, schema=given) for batch in batches)
    if format_ != "arrow":
        schema, batches = _printed(_no_rows(given), format_).schema, (_printed(b, format_) for b in batches)
    if format_ == "parquet":
        schema = to_geoparquet(schema)
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for table in gathered(batches, rows=GROUP_ROWS, size=GROUP_BYTES):
                writer.write_table(table)
    elif format_ == "arrow":
        _write_arrow(file, schema, batches)
    elif format_ == "xlsx":
        from batchgen.io.sinks.workbook_writer import write_workbook

        write_workbook(file, schema, batches)
    else:
        from batchgen.io.sinks.text_writers import write_delimited, write_json_lines

        if format_ == "jsonl":
            write_json_lines(file, batches)
        else:
            write_delimited(file, schema, batches, spec, delimiter="\t" if format_ == "tsv" else ",")


def _printed(batch: pa.RecordBatch, format_: OutputFormat) -> pa.RecordBatch:
    """DuckDB's types that the format lacks become the text that DuckDB prints."""
    lacking = {"INTERVAL" if format_ == "parquet" else "GEOMETRY", "VARIANT", "UNION"}
    for index, field in enumerate(batch.schema):
        kinds = lacking if ORIGINAL_TYPE in (field.metadata or {}) else lacking - {"INTERVAL", "UNION"}
        if opaque_kinds(field) & kinds:
            batch = batch.set_column(index, field.name, readable(batch.column(index), field, kinds))
    return batch


def _no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(
        [pa.nulls(1, field.type).slice(0, 0) for field in schema], schema=schema
    )


def _write_arrow(file: Any, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """An Arrow file cannot replace a dictionary, only extend it. Nested ones are written as plain values."""

    def plain(type_: pa.DataType) -> pa.DataType:
        return type_.value_type if pa.types.is_dictionary(type_) else type_

    fields = (f if pa.types.is_dictionary(f.type) else f.with_type(map_leaves(f.type, plain)) for f in schema)
    schema = pa.schema(fields, schema.metadata)
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_file(file, schema, options=options) as writer:
        for batch in _with_growing_dictionaries(schema, batches):
            writer.write_batch(batch)


def _with_growing_dictionaries(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    last: dict[int, pa.Array] = {}
    for batch in batches:
        columns = batch.columns
        for index, column in enumerate(columns):
            if pa.types.is_dictionary(column.type):
                if index in last and not last[index].dictionary.equals(column.dictionary):
                    columns[index] = _extending(last[index], column, schema.field(index).name)
                last[index] = columns[index].slice(0, 0)
        yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _extending(earlier: pa.Array, column: pa.Array, name: str) -> pa.Array:
    try:
        return pa.chunked_array([earlier, column]).unify_dictionaries().chunk(1)
    except pa.ArrowException as error:
        raise JobError(
            f"The categories of the column {name!r} do not fit one Arrow dictionary: {error}."
            f" Add `types: {{{name}: string}}` to the input; finished answers are kept."
        ) from error
