"""The `input` and `output` keys of a job file."""

import codecs
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

InputFormat = Literal[
    "parquet", "arrow", "csv", "tsv", "jsonl", "json", "xlsx", "delta", "iceberg", "documents"
]
OutputFormat = Literal["parquet", "arrow", "jsonl", "csv", "tsv", "xlsx"]

CSV_OPTIONS = ("delimiter", "quote", "escape", "header", "names", "skip", "null_values", "pad_rows")
JSON_OPTIONS = ("records", "orient")
SHEET_OPTIONS = ("sheet", "header", "names", "skip", "null_values")
_REMOTE_OPTIONS = ("endpoint", "region")
FORMAT_OPTIONS = ("encoding", "version", *CSV_OPTIONS, *JSON_OPTIONS, *SHEET_OPTIONS)
FILE_OPTIONS = ("format", "hive", "filename", "types", *FORMAT_OPTIONS)


class _Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str | None = Field(default=None, min_length=1)
    database: str | None = Field(default=None, min_length=1)
    table: str | None = Field(default=None, min_length=1)
    endpoint: str | None = Field(default=None, min_length=1)
    region: str | None = Field(default=None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    def changed(self, names: tuple[str, ...]) -> list[str]:
        """Those of `names` that differ from their defaults."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class InputSpec(_Spec):
    """Files (`path`), a table (`database` and `table`), or a `query` with or without a database."""

    query: str | None = Field(default=None, min_length=1)
    format: InputFormat | None = None
    hive: bool = True
    filename: str | None = Field(default=None, min_length=1)
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = Field(default=None, max_length=1)
    escape: str | None = Field(default=None, min_length=1, max_length=1)
    header: bool = True
    names: tuple[str, ...] | None = None
    skip: int | None = Field(default=None, ge=0)
    null_values: tuple[str, ...] = ()
    pad_rows: bool = False
    types: dict[str, str] | None = None
    records: str | None = None
    orient: Literal["columns", "index"] | None = None
    sheet: int | str | None = None
    version: int | None = Field(default=None, ge=0)

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value in ("tab", "\\t"):
            return "\t"
        if value is not None and (len(value) != 1 or value in '\r\n"'):
            raise ValueError('give one character, such as ";", or the word tab')
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        if value is None:
            return None
        try:
            "a".encode(value)
        except LookupError:
            raise ValueError(f"{value!r} is not an encoding; try utf-8, utf-16 or cp1252") from None
        return codecs.lookup(value).name

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = set(self.changed(("path", "database", "table", "query")))
        if given not in ({"path"}, {"database", "table"}, {"database", "query"}, {"query"}):
            raise ValueError("give `path`, or `database` with `table`, or `query` with or without `database`")
        if self.path is None and (stray := self.changed(FILE_OPTIONS + _REMOTE_OPTIONS)):
            raise ValueError(f"`{stray[0]}` is for files, so it needs `path`; remove it")
        return self


class OutputSpec(_Spec):
    """A file, a folder of Parquet parts (`path` ends in "/"), or a table in a DuckDB file."""

    format: OutputFormat | None = None
    mode: Literal["replace", "merge"] = "replace"
    escape_formulas: bool = True
    bom: bool = False
    rows_per_part: int = Field(default=1_000_000, ge=1)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if set(self.changed(("path", "database", "table"))) not in ({"path"}, {"database", "table"}):
            raise ValueError("give `path`, or `database` with `table`")
        if self.path is None:
            if stray := self.changed(("format", "escape_formulas", "bom", "rows_per_part", *_REMOTE_OPTIONS)):
                raise ValueError(f"`{stray[0]}` is for files, so it needs `path`; remove it")
        elif self.mode == "merge":
            raise ValueError("`mode: merge` needs `database` and `table`; a file is always replaced")
        elif self.path.endswith("/") and self.format not in (None, "parquet"):
            raise ValueError("a folder holds Parquet parts; name a file for another format")
        return self
