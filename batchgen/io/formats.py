"""Which format a file's name stands for."""

from pathlib import PurePosixPath
from typing import Literal

from batchgen.io.specs import InputFormat

FORMATS: dict[str, InputFormat] = {
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".xlsb": "xlsx",
    ".xls": "xlsx",
    ".ods": "xlsx",
}
DATABASE_SUFFIXES = (".duckdb", ".ddb", ".db")

DocumentKind = Literal["text", "HTML", "PDF", "Word"]
_DOCUMENTS: dict[str, DocumentKind] = {
    ".txt": "text",
    ".md": "text",
    ".markdown": "text",
    ".html": "HTML",
    ".htm": "HTML",
    ".pdf": "PDF",
    ".docx": "Word",
}

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz", ".zip": "zip"}


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(PurePosixPath(name).suffix.lower())


def suffix_of(name: str) -> str:
    """The extension in lower case, without that of any compression."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if compression_of(name) else path.suffix


def format_of(name: str) -> InputFormat | None:
    return FORMATS.get(suffix_of(name))


def document_kind(name: str) -> DocumentKind | None:
    return _DOCUMENTS.get(PurePosixPath(name).suffix.lower())


def is_hidden(name: str) -> bool:
    # Spark's markers start with "_", and Excel's lock files with "~$".
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)
