from datetime import date, datetime, time
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest

from batchgen.errors import JobError
from tests.io.support import awkward_table, publish, read, sink


def written(folder, table):
    publish(folder, "a.xlsx", table)
    return openpyxl.load_workbook(folder / "a.xlsx").active


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (7, 7),
        (10**15 + 1, "1000000000000001"),
        (pa.scalar(0.1, pa.float32()), 0.1),
        (float("inf"), "inf"),
        (Decimal("19.990000000000000000"), 19.99),
        (False, False),
        (date(2024, 2, 29), datetime(2024, 2, 29)),
        (date(1850, 1, 1), "1850-01-01"),
        (datetime(2024, 2, 29, 9, 30, 0, 5000), datetime(2024, 2, 29, 9, 30, 0, 5000)),
        (datetime(2024, 2, 29, 9, 30, 0, 5), "2024-02-29T09:30:00.000005"),
        (time(9, 30), time(9, 30)),
        (["a"], '["a"]'),
    ],
    ids=str,
)
def test_a_cell_is_typed_unless_that_would_change_its_value(tmp_path, value, cell):
    sheet = written(tmp_path, pa.table({"x": [value, None], "y": ["a", "b"]}))
    assert (sheet["A2"].value, type(sheet["A2"].value), sheet["A3"].value) == (cell, type(cell), None)


def test_text_stays_text_and_the_header_is_frozen(tmp_path):
    texts = ["=1+1", "{=A1}", "007", "http://localhost/", "<r>a & b</r>", " a\r\nb\x01", "_x0041_", "😀"]
    sheet = written(tmp_path, pa.table({"=x": texts}))
    assert {cell.data_type for cell in sheet["A"]} == {"s"} and not sheet["A5"].hyperlink
    assert sheet.freeze_panes == "A2"
    assert read(tmp_path, "a.xlsx").to_pydict() == {"=x": texts}


def test_every_digit_and_offset_comes_back(tmp_path):
    target = publish(tmp_path, "a.xlsx", awkward_table(), {"run": 1})
    row = read(tmp_path, "a.xlsx").to_pylist()[0]
    assert (row["price"], row["big"]) == ("12345678901234567890.10", str(2**64 - 1))
    assert (row["seen"], row["kind"]) == ("2024-07-01T12:00:00.000000+02:00", "pub")
    assert target.metadata() == {"run": 1}


def test_what_a_sheet_cannot_hold_is_refused_and_never_cut(tmp_path):
    fits = pa.table({"text": ["a", "x" * 32_767]})
    target = publish(tmp_path, "a.xlsx", fits)
    long = pa.table({"text": ["a", "😀" * 16_384]})
    with pytest.raises(JobError, match="Row 2 of the column 'text' is longer than the 32,767"):
        target.check(long.schema, long.to_batches())
    with pytest.raises(JobError, match="Row 2 of the column 'text'"):
        target.publish(long.schema, long.to_batches(), {})
    assert read(tmp_path, "a.xlsx").equals(fits)
    rows = pa.table({"n": pa.nulls(1_048_576, pa.bool_())})
    target.check(fits.schema, rows.slice(0, 1_048_575).to_batches())
    with pytest.raises(JobError, match="A sheet holds 1,048,575 rows"):
        target.check(fits.schema, rows.to_batches())
    with pytest.raises(JobError, match="should end in .*xlsx"):
        sink(tmp_path, "a.ods")


def test_labels_typed_into_the_output_are_not_written_over(tmp_path):
    table = pa.table({"text": ["a"], "mood": ["calm"]})
    sheet = written(tmp_path, table)
    sheet.column_dimensions["A"].width = 90
    sheet.parent.save(tmp_path / "a.xlsx")
    sheet = written(tmp_path, table)
    sheet["C1"], sheet["C2"] = "gold_mood", "loud"
    sheet.parent.save(tmp_path / "a.xlsx")
    target = sink(tmp_path, "a.xlsx")
    for attempt in (lambda: target.check(table.schema), lambda: target.publish(table.schema, [], {})):
        with pytest.raises(JobError, match="would lose its column 'gold_mood'. Rename the file"):
            attempt()
    assert read(tmp_path, "a.xlsx").to_pylist() == [{"text": "a", "mood": "calm", "gold_mood": "loud"}]


def test_a_job_that_a_sheet_cannot_hold_is_refused_before_generation(project, monkeypatch):
    monkeypatch.setattr("batchgen.io.sinks.workbook_writer.MAX_ROWS", 3)
    project.rows(["a", "b"], notes=["", "x" * 40_000]).job(output="out.xlsx")
    for change, message in [
        ({}, "Row 2 of the column 'notes'"),
        ({"keep": [], "samples": 2}, "holds 3 rows"),
    ]:
        with pytest.raises(JobError, match=message):
            project.job(temperature=1, **change).run()
        assert project.engine.starts == 0


def test_an_output_with_gold_filled_in_is_scored(project, cli):
    project.rows(["a", "b"]).job(output="out.xlsx", key="id").run()
    book = openpyxl.load_workbook(project.folder / "out.xlsx")
    column = book.active.max_column + 1
    for row, text in enumerate(["gold_said", "a", "other"], 1):
        book.active.cell(row, column, text)
    book.save(project.folder / "gold.xlsx")
    assert cli("eval", project.file, "--gold", project.folder / "gold.xlsx", "--json").json["accuracy"] == 0.5
