"""The text of one document: plain text, Markdown, HTML, PDF or Word."""

import io
import re
import zipfile
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate

from batchgen.io.formats import DocumentKind
from batchgen.text.encoding import encoding_of

MOST_BYTES = 256 << 20  # of a file, and of what a Word file unpacks to
_TOO_LARGE = f"is larger than the limit of {MOST_BYTES >> 20} MiB. Divide it"
_ENCRYPTED = "is encrypted. Save a copy without the password"
_PAGE_BREAK = "\n\n"
_OLE = b"\xd0\xcf\x11\xe0"  # Office wraps an encrypted file in its older container
_DECLARED = re.compile(rb"<meta[^<>]+charset|<\?xml[^<>]+encoding", re.I)
# mammoth drops the text in the first, such as a merged field, and joins the words around the second.
_WORD_WRAPPER = re.compile(rb"(</?w:)(?:fldSimple|dir|bdo)\b")
_WORD_BREAK = re.compile(rb"<w:(?:br|cr|ptab)\b[^<>]*/>")
_LINE_END_HYPHEN = "\ufffe"  # PDFium's mark for one


@dataclass(frozen=True)
class Document:
    text: str | None = None
    pages: list[int] | None = None
    problem: str | None = None
    """Why there is no text, in words that follow the file's name."""


class _Unreadable(Exception):
    pass


def parse_document(data: bytes, kind: DocumentKind, encoding: str | None) -> Document:
    try:
        pages = [page.replace("\r\n", "\n").replace("\r", "\n") for page in _pages(data, kind, encoding)]
    except _Unreadable as error:
        return Document(problem=str(error))
    except UnicodeError:
        return Document(problem="is not text in a known encoding. Save it as UTF-8, or set `encoding`")
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the libraries raise all kinds on a damaged file
        return Document(problem=f"is damaged, or is no {kind} file: {str(error)[:200].rstrip('.')}")
    if kind in ("PDF", "Word") and not any(map(str.strip, pages)):
        return Document(problem="has no text. If it is a scan, run OCR on it first")
    starts = accumulate((len(page) + len(_PAGE_BREAK) for page in pages[:-1]), initial=0)
    return Document(_PAGE_BREAK.join(pages), list(starts))


def _pages(data: bytes, kind: DocumentKind, encoding: str | None) -> list[str]:
    if len(data) > MOST_BYTES:
        raise _Unreadable(_TOO_LARGE)
    if kind == "PDF":
        return _pdf_pages(data)
    if kind == "Word":
        return [_shown_text(_word_as_html(data))]
    if kind == "HTML" and not encoding and _DECLARED.search(data, 0, 4096):
        from chardet import detect

        # It reads the declaration. As in a browser, Latin-1 stands for cp1252.
        encoding = detect(data, max_bytes=len(data), compat_names=False, prefer_superset=True)["encoding"]
    text = data.decode(encoding or encoding_of(data)).removeprefix("\ufeff")
    if "\0" in text:
        raise _Unreadable(f"is damaged, or is no {kind} file: it holds NUL bytes")
    return [_shown_text(text) if kind == "HTML" else text]


def _pdf_pages(data: bytes) -> list[str]:
    import pypdfium2

    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise _Unreadable(_ENCRYPTED) from error
        raise
    pages = []
    with closing(pdf):
        for page in pdf:
            with closing(page), closing(page.get_textpage()) as text:
                pages.append(text.get_text_range().replace(_LINE_END_HYPHEN, "-"))
    return pages


def _word_as_html(data: bytes) -> str:
    import mammoth

    if data.startswith(_OLE):
        raise _Unreadable("is encrypted, or is an old .doc file. Save it as .docx without a password")
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(plain := io.BytesIO(), "w") as copy:
        if sum(entry.file_size for entry in archive.infolist()) > MOST_BYTES:
            raise _Unreadable(_TOO_LARGE)
        for name in set(archive.namelist()):
            if name.lower().endswith((".xml", ".rels")):
                part = _WORD_WRAPPER.sub(rb"\1smartTag", archive.read(name))
                copy.writestr(name, _WORD_BREAK.sub(b"<w:br/>", part))
    html = str(mammoth.convert_to_html(plain, convert_image=lambda image: []).value)
    return re.sub("<(/?)ol>", r"<\1ul>", html)  # mammoth would number a contract's clauses afresh


def _shown_text(html: str) -> str:
    from batchgen.io.sources.document_html import shown_text

    return shown_text(html)
