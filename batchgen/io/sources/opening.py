"""Opens a job's `input`. Each kind of source is imported only by the jobs that use it."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchgen.io.sources.lake_source import find_lake_table
from batchgen.io.sources.listing import list_files
from batchgen.io.sources.source import Source
from batchgen.io.specs import InputSpec


def open_source(
    spec: InputSpec,
    *,
    base: Path,
    params: Mapping[str, Any],
    scratch: Path,
    limit: int | None,
    exclude: Sequence[Path] = (),
    parsed: Sequence[Path] = (),
) -> Source:
    """The first `limit` rows of the input. A folder or glob passes over `exclude`.

    `parsed` are the folders that keep the text of documents. Without any, it goes to `scratch`.
    """
    if spec.path is None:
        from batchgen.io.sources.database_source import snapshot

        return snapshot(spec, base, params, scratch, limit)
    if spec.format == "documents":
        from batchgen.io.sources.documents import DocumentSource

        listing = list_files(spec.path, spec, base, exclude)
        return DocumentSource(listing, spec, parsed or [scratch / "documents"], limit)
    if table := find_lake_table(spec.path, spec, base):
        return table.copy(scratch, limit)
    from batchgen.io.sources.file_source import FileSource

    return FileSource(list_files(spec.path, spec, base, exclude), spec, scratch, limit)


def source_stamp(
    spec: InputSpec,
    *,
    base: Path,
    params: Mapping[str, Any],
    exclude: Sequence[Path] = (),
    by_content: bool = False,
) -> str | None:
    """Changes whenever the rows may have changed. None for a query or a view.

    It reads no row, unless a table is stamped `by_content` because its file changes for other reasons.
    """
    if spec.path is None:
        from batchgen.io.sources.database_source import table_identity

        identity: object = table_identity(spec, base, by_content=by_content)
    elif table := find_lake_table(spec.path, spec, base):
        identity = table.identity()
    else:
        identity = [(file.name, file.stamp) for file in list_files(spec.path, spec, base, exclude).files]
    return None if identity is None else hashlib.sha256(ascii((spec, identity)).encode()).hexdigest()[:32]
