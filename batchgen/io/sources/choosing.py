"""Which of the files that a path names are read as tables."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from batchgen.errors import JobError
from batchgen.io.files import InputFile
from batchgen.io.formats import compression_of, format_of, is_hidden
from batchgen.io.specs import InputSpec

_FAMILY = {"tsv": "csv", "jsonl": "json"}


def with_member(file: InputFile) -> InputFile:
    """A zip archive stands for the one table in it."""
    if compression_of(file.path) != "zip":
        return file
    with file.reading("a zip archive"), file.open() as raw, zipfile.ZipFile(raw) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    names = [entry.filename for entry in entries if not any(map(is_hidden, entry.filename.split("/")))]
    tables = [name for name in names if format_of(name)] or names
    if len(tables) != 1:
        held = ", ".join(tables[:10]) or "nothing"
        raise JobError(
            f"{file.name} should hold one table, but holds {held}. Unpack it, and name what to read."
        )
    if any(entry.flag_bits & 1 for entry in entries):
        raise JobError(f"{file.name} is protected by a password. Unpack it first.")
    return replace(file, member=tables[0])


def tables_in_glob(files: Sequence[InputFile], spec: InputSpec) -> list[InputFile]:
    if spec.format:
        return list(map(with_member, files))
    return [file for file in _unpacked(files) if file.format] or list(map(with_member, files))


def tables_in_folder(files: Sequence[InputFile], spec: InputSpec) -> list[InputFile]:
    files = _unpacked([file for file in files if spec.format != "xlsx" or _family(file) != "csv"])
    known = [file for file in files if file.format]
    if spec.format:
        wanted = _FAMILY.get(spec.format, spec.format)
        return [file for file in known if _family(file) == wanted] or [f for f in files if not f.format]
    # Workbooks and archives often lie beside a data set that they are no part of.
    main = [f for f in known if f.format != "xlsx" and compression_of(f.path) not in ("zip", "xz")] or known
    families = {"csv" if file.format == "xlsx" else _family(file): file.shown for file in reversed(main)}
    if len(families) > 1:
        first, second = sorted(families.values())[:2]
        raise JobError(
            f"{spec.path} holds files of different formats, such as {first} and {second}."
            " Choose with `format`, or with a glob such as FOLDER/*.parquet."
        )
    return [file for file in known if ("csv" if file.format == "xlsx" else _family(file)) in families]


def _family(file: InputFile) -> str:
    return _FAMILY.get(file.format or "", file.format or "")


def _unpacked(files: Sequence[InputFile]) -> list[InputFile]:
    """Without archives that hold no single table, and archives and workbooks that lie beside their table."""
    paths, found = {file.path for file in files}, []
    exports = {file.path.rpartition(".")[0] for file in files if _family(file) == "csv"}
    for file in files:
        with suppress(JobError):
            file, path = with_member(file), PurePosixPath(file.path)
            twin = path.with_name(PurePosixPath(file.member).name if file.member else path.stem)
            is_unpacked = compression_of(file.path) in ("zip", "xz") and str(twin) in paths
            is_exported = file.format == "xlsx" and str(path.with_suffix("")) in exports
            if not is_unpacked and not is_exported:
                found.append(file)
    return found
