"""Which files an input's path names: one file, those in a folder, or those that match a glob."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from batchgen.errors import BatchgenError, JobError
from batchgen.io.files import InputFile, local_stamp, remote_stamp
from batchgen.io.formats import document_kind, is_hidden
from batchgen.io.remote import REPLACING, SCHEME, is_remote, remote_error, s3
from batchgen.io.sources.choosing import tables_in_folder, tables_in_glob, with_member
from batchgen.io.sources.lake_folders import Lister, lister, refuse_lake_files
from batchgen.io.specs import InputSpec

_WILDCARD = re.compile(r"[*?\[]")
_IsHidden = Callable[[str], bool]


@dataclass(frozen=True)
class Listing:
    kind: Literal["file", "folder", "glob"]
    files: Sequence[InputFile]
    names_in: Lister
    passed_over: Sequence[InputFile] = ()
    half_replaced: frozenset[str] = frozenset()
    """Remote folders in which a job has begun to publish, and not finished."""


def list_files(written: str, spec: InputSpec, base: Path, exclude: Sequence[Path]) -> Listing:
    """At least one file, in the order of their paths."""
    hidden = _is_hidden_document if spec.format == "documents" else is_hidden
    found = _remote(spec, written, hidden) if is_remote(written) else _local(written, base, hidden)
    # A remote path is compared in the form that Path gives it.
    own = [str(path) if path.parts[:1] == ("s3:",) else os.path.realpath(path) for path in exclude]
    files = sorted((file for file in found.files if not _within(file, own)), key=lambda file: file.path)
    if found.files and not files:
        raise JobError(f"{written} holds only this job's own output or state. Write those somewhere else.")
    if mixed := found.half_replaced.intersection(file.path.rpartition("/")[0] for file in files):
        raise BatchgenError(
            f"{SCHEME}{min(mixed)} may hold parts of two outputs: the job that writes it has not finished"
            " publishing. Wait for that job, or run it again."
        )
    if spec.format == "documents":
        return _documents(written, found, files)
    if found.kind == "file":
        tables = list(map(with_member, files))
    else:
        refuse_lake_files(files, spec.format, found.names_in, alone=False)
        tables = (tables_in_folder if found.kind == "folder" else tables_in_glob)(files, spec)
    if not tables:
        what = (
            "matches no file"
            if found.kind == "glob"
            else "holds no Parquet, Arrow, CSV, TSV, JSON or Excel file"
        )
        where = "" if is_remote(written) else f" Paths start from {base.absolute()}."
        if any(document_kind(file.path) for file in files):
            where += " For a row for each of its documents, set `format: documents`."
        raise JobError(f"{written} {what}.{where}")
    read = {file.path for file in tables}
    # A job that names its `format` has chosen to leave the other formats out.
    left = [file for file in files if file.path not in read and not (spec.format and file.format)]
    return replace(found, files=tables, passed_over=left)


def _is_hidden_document(name: str) -> bool:
    """A leading underscore marks a table's bookkeeping, but _index.md is a page like any other."""
    return is_hidden(name) and not name.startswith("_")


def _documents(written: str, found: Listing, files: Sequence[InputFile]) -> Listing:
    if not (documents := [file for file in files if document_kind(file.path)]):
        raise JobError(f"{written} names no .txt, .md, .html, .pdf or .docx file. Check the path.")
    others = [file for file in files if not (document_kind(file.path) or is_hidden(Path(file.path).name))]
    return replace(found, files=documents, passed_over=others)


def missing_file(path: Path) -> JobError:
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, names, n=1, cutoff=0.75)
    advice = f"Did you mean {close[0]}?" if close else "Paths start from the job file's folder."
    return JobError(f"{path} does not exist. {advice}")


def _local(written: str, base: Path, hidden: _IsHidden) -> Listing:
    path = base.absolute() / Path(written).expanduser()

    def describe(names: Sequence[str]) -> list[InputFile]:
        paths = (base.absolute() / name for name in names)
        return [
            InputFile(str(file), local_stamp(str(file)), name)
            for name, file in zip(names, paths, strict=True)
            if file.is_file()
        ]

    start = str(Path(written).expanduser())
    try:
        if path.is_file():
            return Listing("file", describe([start]), lister(None))
        if path.is_dir():
            return Listing("folder", describe(list(_walk(path, start, hidden))), lister(None))
        if path.exists():
            raise JobError(f"{path} is not a regular file. The input is read twice, so save it to one first.")
        if not _WILDCARD.search(written):
            raise missing_file(path)
        names = list[str]()
        # Brackets in the name of a folder that exists are its own.
        folder = next((folder for folder in Path(start).parents if (base / folder).is_dir()), Path())
        pattern = str(Path(glob.escape(str(folder))) / Path(start).relative_to(folder))
        for name in glob.glob(pattern, root_dir=base, recursive=True):  # noqa: PTH207
            if _is_match_visible(name, start, hidden):
                names += _walk(base / name, name, hidden) if (base / name).is_dir() else [name]
        return Listing("glob", describe(sorted({os.path.normpath(name) for name in names})), lister(None))
    except OSError as error:
        raise JobError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _walk(folder: Path, shown: str, hidden: _IsHidden, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as entries:
        children = [(entry.name, entry.is_dir()) for entry in entries]
    for name, is_folder in children:
        if not hidden(name):
            child = str(Path(shown) / name)
            yield from _walk(folder / name, child, hidden, above | {real}) if is_folder else [child]


def _remote(spec: InputSpec, written: str, hidden: _IsHidden) -> Listing:
    from pyarrow.fs import FileSelector, FileType

    filesystem, path = s3(spec), written.removeprefix(SCHEME).rstrip("/")
    root, names_outside = path, lister(filesystem)
    try:
        if _WILDCARD.search(path.partition("/")[0]):
            raise JobError(f"{written}: a bucket's name cannot hold a wildcard.")
        # A key that exists is never a glob, whatever it holds.
        own = filesystem.get_file_info(path)
        if stamp := remote_stamp(own):
            return Listing("file", [InputFile(path, stamp, written, filesystem)], names_outside)
        if wildcard := own.type != FileType.Directory and _WILDCARD.search(path):
            root = path[: wildcard.start()].rpartition("/")[0]
        infos = filesystem.get_file_info(FileSelector(root, recursive=True))
    except FileNotFoundError:
        raise JobError(f"{SCHEME}{root} does not exist. Check the bucket, the key and `endpoint`.") from None
    except (OSError, ValueError) as error:
        raise remote_error("list", written, error) from error
    inside: dict[str, list[str]] = {}
    for info in infos:
        inside.setdefault(info.path.rpartition("/")[0], []).append(info.base_name)

    def names_in(folder: str) -> list[str] | None:
        return inside.get(folder) if f"{folder}/".startswith(f"{root}/") else names_outside(folder)

    files = [
        InputFile(info.path, stamp, SCHEME + info.path, filesystem)
        for info in infos
        if (stamp := remote_stamp(info))
        and _matches(info.path.split("/"), path.split("/"))
        and _is_match_visible(info.path, path, hidden)
    ]
    mixed = frozenset(info.path.rpartition("/")[0] for info in infos if info.base_name == REPLACING)
    return Listing("glob" if wildcard else "folder", files, names_in, half_replaced=mixed)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the path, or a folder above it, matches."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return (parts[0] == pattern[0] or fnmatchcase(parts[0], pattern[0])) and _matches(parts[1:], pattern[1:])


def _is_match_visible(path: str, pattern: str, hidden: _IsHidden) -> bool:
    spelled = [part for part in pattern.split("/") if hidden(part)]
    return all(
        part in spelled or any(fnmatchcase(part, other) for other in spelled)
        for part in path.split("/")
        if hidden(part)
    )


def _within(file: InputFile, folders: Sequence[str]) -> bool:
    path = str(Path(file.name)) if file.remote else os.path.realpath(file.path)
    return any(path == folder or path.startswith(folder + os.sep) for folder in folders)
