"""`format: documents`: a row for each file, whose text is kept so that the file is parsed once."""

import gzip
import hashlib
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError, require_extra
from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS
from batchgen.io.disk import remove, temporary_beside, writing
from batchgen.io.files import InputFile
from batchgen.io.formats import document_kind
from batchgen.io.sources.document_text import MOST_BYTES, Document, parse_document
from batchgen.io.sources.listing import Listing
from batchgen.io.sources.source import UNREADABLE
from batchgen.io.specs import FILE_OPTIONS, InputSpec

log = logging.getLogger(__name__)

_READING = 3  # raising it has every file parsed again
_LIBRARIES = {"PDF": ("pypdfium2",), "Word": ("mammoth", "inscriptis"), "HTML": ("inscriptis",), "text": ()}


class DocumentSource:
    schema = pa.schema(
        [("path", pa.string()), ("text", pa.string()), ("pages", pa.list_(pa.int64())), UNREADABLE]
    )

    def __init__(self, listing: Listing, spec: InputSpec, parsed: Sequence[Path], limit: int | None) -> None:
        """Texts are looked for in each of the folders `parsed`, and new ones go to the first."""
        if stray := [name for name in spec.changed(FILE_OPTIONS) if name not in ("format", "encoding")]:
            raise JobError(f"`{stray[0]}` does not apply to documents. Remove it.")
        self._files, self._encoding, self._parsed = listing.files[:limit], spec.encoding, parsed
        for kind in {document_kind(file.path) or "text" for file in self._files}:
            for library in _LIBRARIES[kind]:
                require_extra("documents", library)
        if others := listing.passed_over:
            log.warning(
                "Left out %s of another kind than .txt, .md, .html, .pdf and .docx, such as %s.",
                *(f"{len(others):,} file{'s' * (len(others) > 1)}", others[0].shown),
            )

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        rows, characters = list[dict[str, object]](), 0
        for number, file in enumerate(self._files, 1):
            found = self._document(file) if set(columns) - {"path"} else Document()
            path = file.shown.encode(errors="replace").decode()  # a name on disk need not be Unicode
            problem = found.problem and f"{path} {found.problem}"
            rows.append({"path": path, "text": found.text, "pages": found.pages, UNREADABLE.name: problem})
            characters += len(found.text or "")
            if characters > BATCH_BYTES // 8 or len(rows) == BATCH_ROWS or number == len(self._files):
                yield pa.RecordBatch.from_pylist(rows, self.schema).select(columns)
                rows, characters = [], 0

    def drop_unused(self) -> None:
        """Removes the kept texts of files that are not in the input."""
        used = set(map(_entry, self._files))
        for entry in self._parsed[0].glob("*"):
            if entry.name not in used:
                remove(entry)

    def _document(self, file: InputFile) -> Document:
        stamp = [_READING, file.stamp, self._encoding]
        for folder in self._parsed:
            with suppress(OSError, EOFError, ValueError, zlib.error):  # gzip's checksum shows any damage
                kept, *values = json.loads(gzip.decompress((folder / _entry(file)).read_bytes()))
                if kept == stamp:
                    return Document(*values)
        with file.reading("a document"), file.open() as stream:
            data = stream.read(min(stream.size(), MOST_BYTES + 1))
        found = parse_document(data, document_kind(file.path) or "text", self._encoding)
        entry = self._parsed[0] / _entry(file)
        with writing(entry):
            entry.parent.mkdir(parents=True, exist_ok=True)
            temporary = temporary_beside(entry)
            temporary.write_bytes(gzip.compress(json.dumps([stamp, *astuple(found)]).encode(), 1))
            temporary.replace(entry)
        return found


def _entry(file: InputFile) -> str:
    return f"{hashlib.sha256(ascii(file.shown).encode()).hexdigest()[:32]}.json.gz"
