"""GeoParquet's metadata. It travels on its column, so that it follows a rename or a drop."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.arrow_types import EXTENSION_NAME, WKB

GEO = b"geo"
_GEOARROW = b"ARROW:extension:metadata"


def from_geoparquet(schema: pa.Schema) -> pa.Schema:
    """Moves the file's description of each geometry column to that column."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        geo = json.loads((schema.metadata or {})[GEO])
        return pa.schema(_noted(field, geo) if field.name in geo["columns"] else field for field in schema)
    return schema


def to_geoparquet(schema: pa.Schema) -> pa.Schema:
    """Describes the geometry columns in the file's metadata."""
    notes = {field.name: note for field in schema if (note := _note(field))}
    if not notes:
        return schema
    columns = {name: note["column"] for name, note in notes.items()}
    for column in columns.values():
        if any(path[0] not in schema.names for path in column.get("covering", {}).get("bbox", {}).values()):
            del column["covering"]
    primary = max(notes, key=lambda name: notes[name]["primary"])
    geo = {"version": notes[primary]["version"], "primary_column": primary, "columns": columns}
    return schema.with_metadata({**(schema.metadata or {}), GEO: json.dumps(geo)})


def shared_geometry(field: pa.Field, other: pa.Field, files: str) -> pa.Field:
    """`field`, with a description that is also true of `other`, the same column in another file."""
    note, others = _note(field), _note(other)
    if not note or not others:
        return field
    column = note["column"]
    if _system(column) != _system(others["column"]):
        raise JobError(
            f"The column {field.name!r} has different coordinate systems in {files}. Convert them to one."
        )
    column.pop("bbox", None)
    if column.get("geometry_types") != others["column"].get("geometry_types"):
        column["geometry_types"] = []  # any
    return field.with_metadata(field.metadata | {GEO: json.dumps(note)})


def _noted(field: pa.Field, geo: dict[str, Any]) -> pa.Field:
    column = geo["columns"][field.name]
    note = {"version": geo["version"], "primary": geo["primary_column"] == field.name, "column": column}
    metadata = {GEO: json.dumps(note).encode()}
    if column["encoding"] == "WKB":
        crs = column.get("crs", "OGC:CRS84")
        metadata |= {EXTENSION_NAME: WKB, _GEOARROW: json.dumps({"crs": crs} if crs else {}).encode()}
    return field.with_metadata(metadata | {k: v for k, v in (field.metadata or {}).items() if k != GEO})


def _note(field: pa.Field) -> Any:
    metadata = field.metadata or {}
    if GEO in metadata:
        return json.loads(metadata[GEO])
    if metadata.get(EXTENSION_NAME) != WKB:
        return None
    column: dict[str, Any] = {"encoding": "WKB", "geometry_types": []}
    # GeoParquet takes a system only as PROJJSON. With none named it means longitude and latitude.
    if (crs := json.loads(metadata.get(_GEOARROW) or "{}").get("crs")) not in (None, "OGC:CRS84"):
        column["crs"] = crs if isinstance(crs, dict) else None
    return {"version": "1.0.0", "primary": False, "column": column}


def _system(column: dict[str, Any]) -> object:
    crs = column.get("crs", {"id": {"authority": "OGC", "code": "CRS84"}})
    return crs.get("id", crs) if isinstance(crs, dict) else crs
