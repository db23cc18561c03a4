"""Folders of documents that fpdf2 and python-docx wrote."""

import io
from pathlib import Path

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from fpdf import FPDF

from batchgen.errors import JobError
from batchgen.io.sources import documents
from batchgen.io.sources.document_text import parse_document
from batchgen.job.file import load_job
from batchgen.tools.forecast import make_plan
from batchgen.tools.starter import input_spec, write_starter
from batchgen.tools.upkeep import sweep
from tests.support.jobs import ROOT


def pdf(*pages, **passwords):
    written = FPDF()
    if passwords:
        written.set_encryption(**passwords)
    written.set_font("Helvetica")
    for page in pages:
        written.add_page()
        if page:
            written.multi_cell(0, 8, page)
        else:
            written.rect(10, 10, 50, 50, "F")
    return bytes(written.output())


@pytest.fixture
def folder(project):
    project.job(input={"path": "in/", "format": "documents"}, key="path", max_error_rate=1)
    (project.folder / "in").mkdir()
    return project.folder / "in"


@pytest.fixture
def parsed(monkeypatch):
    seen = []
    monkeypatch.setattr(
        documents, "parse_document", lambda data, *rest: seen.append(data) or parse_document(data, *rest)
    )
    return seen


def test_each_kind_of_file_is_a_row(project, folder, caplog):
    (folder / "a.txt").write_bytes("Déjà vu\r\nagain".encode("utf-16"))
    (folder / "b.md").write_text("```\ncode\n```")
    page = "<meta charset=shift_jis><style>p {}</style><p>契約 &amp; <b>one</b><script>x()</script><p>two"
    (folder / "c.html").write_bytes(page.encode("shift_jis"))
    (folder / "d.PDF").write_bytes(pdf("A well-\nknown café", "", "Third\npage", owner_password="to edit"))
    word = docx.Document()
    word.add_paragraph("Before <i>")
    word.add_table(1, 1).cell(0, 0).text = "inside"
    word.add_paragraph("after")
    (folder / "more").mkdir()
    word.save(folder / "more" / "e.docx")
    (folder / "old.doc").write_text("left out")
    assert project.run().ok == 5
    table = project.table().to_pydict()
    assert list(table)[:4] == ["path", "text", "pages", "said"]
    assert table["path"] == ["in/a.txt", "in/b.md", "in/c.html", "in/d.PDF", "in/more/e.docx"]
    assert table["text"][:3] == ["Déjà vu\nagain", "```\ncode\n```", "契約 & one\n\ntwo"]
    assert table["text"][3] == "A well-known café\n\n\n\nThird\npage"
    assert table["text"][4].split() == ["Before", "<i>", "inside", "after"]
    assert table["pages"] == [[0], [0], [0], [0, 19, 21], [0]]
    assert "Left out 1 file" in caplog.text and "in/old.doc" in caplog.text


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (
            b"<table><tr><td>Acme<br>Ltd<td>Bolt<br>AG<tr><td><td>9</table>end",
            "Acme\nLtd | Bolt\nAG\n\n| 9\n\nend",
        ),
        (b"<table><tr><th><p>a long cell</p><th>b\x01<tr><td>c<td>d</table>", "a long cell | b\x01\n\nc | d"),
        (b"<section>a</section><section>b</section><dl><dt>Fee<dd>9</dl>c<hr>d", "a\nb\nFee\n9\nc\nd"),
        (b"a<template><p>b</p></template> <i hidden>c</i>d", "a d"),
        (b"900<sup>1</sup> on the 1<sup>st</sup>", "900^1 on the 1st"),
        (b"900<sup><a href=#note>1</a></sup> 10<sup>-3</sup>", "900^1 10^-3"),
        (b"<del>900</del><ins>950</ins><s></s>", "~~900~~950"),
        (b"<table><tr><td>1<div>900</div></table>", "1\n900"),
        (b"<!doctype html><title>a</title><style>b {}</style><main>c</main>", "c"),
        (b"<div style='display: flex'>1</div>2<p style='DISPLAY:none !important'>3", "1\n2"),
        (b"<ol start=5><li>a<li>b</ol><ol type=i><li>c</ol>", "5. a\n 6. b\n  * c"),
        (b"<font>a " * 1200 + b"<div>" * 300 + b"end", "a " * 1199 + "a\nend"),
        (b"<html><body>a </body></html><p>b", "a\n\nb"),
        (b"<p>caf\xe9 \xa35", "café £5"),
        (b"<meta charset=iso-8859-1>\x935 \x80\x94", "“5 €”"),
        (b"<!-- nothing -->", ""),
        (b"<div>" * 3000 + b"lost", None),
    ],
    ids=lambda value: "",
)
def test_a_page_is_read_whole_and_in_order(page, text):
    assert parse_document(page, "HTML", None).text == text


def test_a_word_file_keeps_each_cell_together_and_gets_no_made_up_numbers():
    word = docx.Document()
    for cell, name in zip(word.add_table(1, 2).rows[0].cells, ("Acme", "Bolt"), strict=True):
        cell.text = name
        cell.add_paragraph("Ltd")
    for text, style in (("First", "List Number"), ("aside", None), ("Second", "List Number")):
        word.add_paragraph(text, style)
    word.save(file := io.BytesIO())
    text = parse_document(file.getvalue(), "Word", None).text
    assert " ".join(text.split()) == "Acme Ltd | Bolt Ltd * First aside * Second"


def test_a_word_file_keeps_its_fields_and_breaks():
    word = docx.Document()
    for part in (
        '<w:fldSimple {} w:instr="MERGEFIELD fee"><w:r><w:t>900</w:t></w:r></w:fldSimple>',
        '<w:r {}><w:t>1</w:t><w:cr/><w:t>2</w:t><w:br w:type="page"/><w:t>3</w:t></w:r>',
    ):
        word.add_paragraph()._p.append(parse_xml(part.format(nsdecls("w"))))
    word.add_picture(str(ROOT / "jobs/data/price_tags/1.png"))
    word.save(file := io.BytesIO())
    assert parse_document(file.getvalue(), "Word", None).text == "900\n\n1\n2\n3"


@pytest.mark.parametrize("path", ["in/", "in/**/*"])
def test_a_name_may_start_with_an_underscore(project, folder, caplog, path):
    (folder / "_posts").mkdir()
    for name in ("_index.md", "_posts/a.md", "_SUCCESS", "._index.md", "~$lock.docx"):
        (folder / name).write_text("words")
    project.job(input={"path": path, "format": "documents"}).run()
    assert project.column("path") == ["in/_index.md", "in/_posts/a.md"] and "Left out" not in caplog.text


def test_a_file_that_cannot_be_read_fails_alone(project, folder):
    files = {
        "cut.pdf": (pdf("Whole")[:200], "is damaged"),
        "empty.pdf": (b"", "is damaged"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(100), "is encrypted"),
        "locked.pdf": (pdf("Secret", owner_password="a", user_password="b"), "is encrypted"),
        "noise.txt": ("é\n".encode() + b"\xff\xfe", "is not text"),
        "scan.pdf": (pdf(""), "has no text. If it is a scan"),
        "text.docx": (b"no archive", "is damaged"),
    }
    for name, (data, _) in files.items():
        (folder / name).write_bytes(data)
    (folder / "whole.pdf").write_bytes(pdf("Whole"))
    summary = project.run()
    assert (summary.ok, summary.errors) == (1, len(files))
    for error, (name, (_, reason)) in zip(project.column("_error"), files.items(), strict=False):
        assert error.startswith(f"in/{name} {reason}")
    assert project.column("said") == [None] * len(files) + ["Whole"]


def test_an_earlier_outputs_error_column_fails_no_row(project):
    assert project.rows(["a"], _error=["from another job"]).run().ok == 1


def test_only_new_and_changed_files_are_parsed(project, folder, parsed):
    for name in "abc":
        (folder / f"{name}.txt").write_text(name)
    project.run()
    assert parsed == [b"a", b"b", b"c"]
    (folder / "b.txt").write_text("changed")
    (folder / "d.txt").write_text("d")
    kept = {file: file.read_bytes() for file in (project.state / "documents").iterdir()}
    assert make_plan(load_job(project.file)).pending_prompts == 2
    assert kept == {file: file.read_bytes() for file in (project.state / "documents").iterdir()}
    parsed.clear()
    assert project.run().generated == 2 and parsed == [b"changed", b"d"]
    for file in kept:
        file.write_bytes(file.read_bytes()[:-9])
    (folder / "d.txt").unlink()
    project.run()
    assert project.column("text") == ["a", "changed", "c"]
    sweep(load_job(project.file), drop=True)
    assert set((project.state / "documents").iterdir()) == set(kept)


def test_a_limit_parses_only_its_files(project, folder, parsed):
    for name in "abc":
        (folder / f"{name}.txt").write_text(name)
    assert project.run(limit=1).rows == 1 and parsed == [b"a"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("in/", "set `format: documents`"),
        ({"path": "in/*.pdf", "format": "documents"}, "names no .txt"),
        ({"path": "in/", "format": "documents", "sheet": 1}, "`sheet` does not apply"),
    ],
)
def test_a_wrong_input_is_refused(project, folder, spec, message):
    (folder / "a.md").write_text("a")
    with pytest.raises(JobError, match=message):
        project.job(input=spec).run()


def test_init_writes_a_job_that_runs(project, folder, monkeypatch):
    (folder / "a.pdf").write_bytes(pdf("A lease."))
    monkeypatch.chdir(project.folder)
    write_starter(input_spec("in", {}), Path("job.yaml"), model=project.keys["model"], force=True)
    job = load_job(project.file)
    assert (job.input.format, job.key, job.prompt) == ("documents", "path", "{{ text }}")
    assert project.run(lambda prompt: '{"sentiment": "neutral", "topic": "lease"}').ok == 1
    (folder / "table.csv").write_text("id,text\n1,a b c\n")
    write_starter(input_spec("in", {}), Path("job.yaml"), model=project.keys["model"], force=True)
    assert load_job(project.file).input.format is None
