"""Any number of files as one table, with the union of their columns."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import bounded, first_rows, only_rows
from batchgen.io.columns import match_name, pair_names
from batchgen.io.files import InputFile
from batchgen.io.formats import DATABASE_SUFFIXES, compression_of, suffix_of
from batchgen.io.geometry import shared_geometry
from batchgen.io.sources.casts import cast, check_named, parse_types, retyped
from batchgen.io.sources.columnar import ArrowTable, read_parquet
from batchgen.io.sources.delimited import read_delimited
from batchgen.io.sources.json_table import read_json_table
from batchgen.io.sources.lake_folders import refuse_lake_files
from batchgen.io.sources.listing import Listing
from batchgen.io.sources.partitions import narrowed, neighbours, partition_columns
from batchgen.io.sources.source import Source
from batchgen.io.sources.text import open_text
from batchgen.io.specs import CSV_OPTIONS, FORMAT_OPTIONS, JSON_OPTIONS, SHEET_OPTIONS, InputFormat, InputSpec

log = logging.getLogger(__name__)

_OPTIONS = {
    "parquet": (),
    "arrow": (),
    "csv": ("encoding", *CSV_OPTIONS),
    "tsv": ("encoding", *CSV_OPTIONS),
    "xlsx": SHEET_OPTIONS,
    "json": ("encoding", *JSON_OPTIONS),
    "jsonl": ("encoding", *JSON_OPTIONS),
}


@dataclass(frozen=True)
class _OpenFile:
    file: InputFile
    format: InputFormat
    table: Source
    names: Mapping[str, str]
    """The file's own name for each of the whole table's columns that it has."""


class FileSource:
    def __init__(self, listing: Listing, spec: InputSpec, scratch: Path, limit: int | None) -> None:
        self._limit = limit
        self._parts: list[_OpenFile] = []
        types = parse_types(spec.types)
        fields: dict[str, pa.Field] = {}
        _warn_of_others(listing, spec)
        formats = [_format(file, spec) for file in listing.files]
        _check_options(spec, formats, listing.files[0])
        for file, format_ in zip(listing.files, formats, strict=True):
            with file.reading(format_):
                table = _open(
                    file, format_, spec, scratch, limit if limit != 0 else 1, alone=listing.kind == "file"
                )
            if not table.schema.names:
                log.warning("%s is empty: it has no columns.", file.name)
            names = pair_names(list(fields), table.schema.names)
            own = retyped(table.schema, types)
            for name, stored in names.items():
                fields[name] = self._widened(fields.get(name), own.field(stored), file)
            self._parts.append(_OpenFile(file, format_, table, names))
        self._from_path = _path_columns(listing, spec, types, fields)
        for name, field in fields.items():
            if any(name not in part.names for part in self._parts):
                fields[name] = field.with_nullable(True)
        added = [(name, values.type) for name, values in self._from_path.items() if name not in fields]
        self.schema = pa.schema([*fields.values(), *added])
        if fields:
            check_named(types, self.schema)
        self._check_casts()

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(map(self.schema.field, columns))
        left = self._limit
        for index, part in enumerate(self._parts):
            if left == 0:
                return
            part.file.check_unchanged()
            wanted = [part.names[name] for name in dict.fromkeys(columns) if name in part.names]
            done = 0
            with part.file.reading(part.format):
                for batch in first_rows(bounded(part.table.batches(wanted)), left):
                    yield self._widen(batch, schema, index, done)
                    done += batch.num_rows
            left = None if left is None else left - done

    def each_file(self) -> Iterator[tuple[str, Source]]:
        """Each file's name, and its rows with only the columns that it has."""
        for index, part in enumerate(self._parts):
            own = copy(self)
            own._parts = [part]
            own._from_path = {name: values.slice(index, 1) for name, values in self._from_path.items()}
            own.schema = pa.schema(f for f in self.schema if f.name in part.names or f.name in own._from_path)
            yield part.file.shown, own

    def _check_casts(self) -> None:
        """A value that does not fit its column's type must not wait for the output to be written."""
        changed = {
            name
            for part in self._parts
            for name, stored in part.names.items()
            if part.table.schema.field(stored).type != self.schema.field(name).type
        }
        for _ in self.batches(sorted(changed)) if changed else ():
            pass

    def _widen(self, batch: pa.RecordBatch, schema: pa.Schema, index: int, before: int) -> pa.RecordBatch:
        part = self._parts[index]

        def column(field: pa.Field) -> pa.Array:
            if field.name in part.names:
                values = batch[part.names[field.name]]
            elif field.name in self._from_path:
                values = pa.repeat(self._from_path[field.name][index], batch.num_rows)
            else:
                return pa.nulls(batch.num_rows, field.type)
            return cast(
                values, field.type, field.name, lambda row: f"{part.file.name}, row {before + row + 1}"
            )

        if not schema.names:
            return only_rows(batch.num_rows)
        return pa.RecordBatch.from_arrays([column(field) for field in schema], schema=schema)

    def _widened(self, known: pa.Field | None, field: pa.Field, file: InputFile) -> pa.Field:
        """A field that holds the values of both."""
        if known is None or known.equals(field, check_metadata=True):
            return field if known is None else known
        other = next(part.file for part in self._parts if known.name in part.names)
        pair = [shared_geometry(known, field, f"{other.name} and {file.name}"), field.with_name(known.name)]
        if pa.types.is_dictionary(known.type) != pa.types.is_dictionary(field.type):
            pair = [f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in pair]
        try:
            return pa.unify_schemas([pa.schema([f]) for f in pair], promote_options="permissive")[0]
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise JobError(
                f"The column {known.name!r} is {known.type} in {other.name} but {field.type} in {file.name}."
                f" Give it one type, for example with `types: {{{known.name}: string}}`."
            ) from error


def _warn_of_others(listing: Listing, spec: InputSpec) -> None:
    if listing.kind == "file":
        refuse_lake_files(listing.files, spec.format, listing.names_in, alone=True)
    if others := [file.shown for file in listing.passed_over]:
        log.warning(
            "%s passed over: %s. To read other files, name them with a glob and `format`.",
            f"{len(others):,} files were" if len(others) > 1 else "1 file was",
            ", ".join(others[:3]) + ", ..." * (len(others) > 3),
        )


def _format(file: InputFile, spec: InputSpec) -> InputFormat:
    format_ = spec.format or file.format
    if format_ is None:
        suffix = suffix_of(file.path)
        if suffix in DATABASE_SUFFIXES:
            raise JobError(
                f"{file.name} is a database. Write `input: {{database: {file.shown}, table: NAME}}`."
            )
        raise JobError(
            f"The name of {file.name} does not tell its format."
            f" Write `input: {{path: {spec.path}, format: F}}`, where F is one of {', '.join(_OPTIONS)}."
        )
    return format_


def _check_options(spec: InputSpec, formats: Sequence[InputFormat], file: InputFile) -> None:
    """In a mix of CSV files and workbooks, each takes the options that are for it."""
    for option in spec.changed(FORMAT_OPTIONS):
        if not any(option in _OPTIONS[format_] for format_ in formats):
            raise JobError(f"`{option}` does not apply to {file.name}, which is {formats[0]}. Remove it.")


def _open(
    file: InputFile, format_: InputFormat, spec: InputSpec, scratch: Path, limit: int | None, *, alone: bool
) -> Source:
    if format_ in ("parquet", "arrow"):
        file = file.unpacked(scratch) if compression_of(file.path) in ("zip", "xz") else file
        return read_parquet(file, scratch, limit) if format_ == "parquet" else ArrowTable(file)
    if format_ == "xlsx":
        from batchgen.io.sources.workbook import read_workbook

        return read_workbook(file, spec, scratch, limit)
    text = open_text(file, spec.encoding, limit)
    if format_ in ("csv", "tsv"):
        return read_delimited(text, spec, scratch, limit, tabs=format_ == "tsv")
    return read_json_table(text, spec, scratch, limit, is_document=format_ == "json", alone=alone)


def _path_columns(
    listing: Listing,
    spec: InputSpec,
    types: Mapping[str, pa.DataType],
    stored: Mapping[str, pa.Field],
) -> dict[str, pa.Array]:
    files = listing.files
    columns = partition_columns(files) if spec.hive else {}
    beside = neighbours(files, listing.names_in) if columns else []
    for name, values in columns.items():
        if asked := match_name(list(types), name):
            columns[name] = cast(values, types[asked], name, lambda row: files[row].name)
        elif name not in stored:
            columns[name] = narrowed(name, values, beside)
    if spec.filename in stored or spec.filename in columns:
        raise JobError(f"`filename`: the input already has a column {spec.filename!r}. Choose another name.")
    if spec.filename:
        columns[spec.filename] = pa.array([file.shown for file in files], pa.string())
    return columns
