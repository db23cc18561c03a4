import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from batchgen.errors import JobError
from tests.io.support import read

GRID = [["id", "text", "day"], [7, "Café", date(2024, 3, 1)], ["008", "Two\nlines", None]]
ROWS = [{"id": "7", "text": "Café", "day": "2024-03-01"}, {"id": "008", "text": "Two\nlines", "day": None}]


def save(folder, merged=(), hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, grid in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in grid:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(folder / "a.xlsx")


def load(folder, grid, merged=(), **options):
    save(folder, merged, Reviews=grid)
    return read(folder, {"path": "a.xlsx", **options}).to_pylist()


SAME = {
    "clean": (GRID, []),
    "title": ([["Pub reviews"], *GRID], []),
    "merged title": ([["Pub reviews"], [], *GRID], ["A1:C1"]),
    "export details": ([["Exported:", date(2024, 3, 2)], [], *GRID], []),
    "away from the corner": ([[], [], *([None, None, *row] for row in GRID)], []),
    "title left of the table": ([["Pub reviews"], *([None, None, *row] for row in GRID)], []),
    "each row merged with the next": (
        [GRID[0], [], GRID[1], [], GRID[2], []],
        [f"{column}{row}:{column}{row + 1}" for column in "ABC" for row in (1, 3, 5)],
    ),
    "blank rows": ([GRID[0], [], GRID[1], [" "], GRID[2], [], [""]], []),
    "two rows of names": ([["id", "Review"], [None, "text", "day"], *GRID[1:]], ["A1:A2", "B1:C1"]),
}


@pytest.mark.parametrize("variant", SAME)
def test_a_sheet_as_people_lay_it_out_reads_like_a_clean_one(tmp_path, variant):
    assert load(tmp_path, *SAME[variant]) == ROWS


def test_a_title_is_announced_and_a_clean_sheet_is_quiet(tmp_path, caplog):
    load(tmp_path, *SAME["away from the corner"])
    assert not caplog.text
    assert load(tmp_path, [["Sales"], ["shop", 2023, 2024], ["a", 1, 2]]) == [
        {"shop": "a", "2023": "1", "2024": "2"}
    ]
    assert "sheet 'Reviews', row 2 was taken as the header" in caplog.text


def test_cells_are_the_text_that_the_sheet_shows(tmp_path):
    cells = {
        "12345678901": 12345678901,
        "0.3": 0.1 + 0.2,
        "-2.5": -2.5,
        "0.00005": 0.00005,
        "1234567890123450000": 1.23456789012345e18,
        "TRUE": True,
        "2024-03-01 09:30:00": datetime(2024, 3, 1, 9, 30),
        "09:30:00.25": time(9, 30, 0, 250_000),
        "36:05:07": timedelta(hours=36, minutes=5, seconds=7),
    }
    assert [row["x"] for row in load(tmp_path, [["x"], *([cell] for cell in cells.values())])] == list(cells)


def test_a_remark_beside_the_table_does_not_hide_its_header(tmp_path):
    rows = load(tmp_path, [["Pub reviews"], ["id", "text"], [1, "a"], [2, "b"], [3, "c", None, "check"]])
    assert [(row["text"], row["column_4"]) for row in rows] == [("a", None), ("b", None), ("c", "check")]


@pytest.mark.parametrize(
    "grid",
    [
        [["text"], ["good food"], ["bad food"], ["fine food", "check this"], ["meh"]],
        [["Pub reviews"], [], ["text"], ["good food"], ["bad food"], ["fine food"], ["meh"]],
        [["Pub reviews"], [], ["text", "gold_mood"], ["good food"], ["bad food"], ["fine food"], ["meh"]],
        [["text"], [], ["good food"], ["bad food"], ["fine food"], ["meh"]],
    ],
)
def test_a_table_with_one_full_column_keeps_every_row(tmp_path, grid):
    assert [row["text"] for row in load(tmp_path, grid)] == ["good food", "bad food", "fine food", "meh"]


def test_a_duration_beyond_any_clock_is_an_error_that_names_the_file(tmp_path):
    book = openpyxl.Workbook()
    book.active.cell(1, 1, 1e15).number_format = "[h]:mm"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(JobError, match="Cannot read .*a.xlsx"):
        read(tmp_path, "a.xlsx")


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_formulas_that_were_never_calculated_are_pointed_out(tmp_path, caplog, engine):
    with pd.ExcelWriter(tmp_path / "a.xlsx", engine=engine) as book:
        for sheet, text in [("Plain", "fine"), ("Formulas", "=1+1")]:
            pd.DataFrame({"id": [1], "text": [text]}).to_excel(book, sheet_name=sheet, index=False)
    read(tmp_path, {"path": "a.xlsx", "sheet": "Plain"})
    assert not caplog.text
    read(tmp_path, {"path": "a.xlsx", "sheet": "Formulas"})
    assert "sheet 'Formulas', has formulas that may never have been calculated" in caplog.text


def test_a_merged_cell_belongs_to_every_row_beside_it(tmp_path):
    grid = [[None, "town", "text"], [None, "Leeds", "a"], [None, None, "b"], [None, None, "c"]]
    assert [row["town"] for row in load(tmp_path, grid, ["B2:B3"])] == ["Leeds", "Leeds", None]


def test_the_options_of_csv_apply(tmp_path):
    assert load(tmp_path, GRID, types={"id": "integer", "day": "date"})[0]["day"] == date(2024, 3, 1)
    named = load(tmp_path, GRID, skip=2, header=False, names=["a", "b", "c"], null_values=["008"])
    assert named == [{"a": None, "b": "Two\nlines", "c": None}]
    with pytest.raises(JobError, match="sheet 'Reviews', row 4: 'Café' in the column 'text'"):
        load(tmp_path, [[], [], *GRID], types={"text": "integer"})
    with pytest.raises(JobError, match="`delimiter` does not apply"):
        load(tmp_path, GRID, delimiter=";")
    assert load(tmp_path, []) == load(tmp_path, GRID[:1]) == []


def test_choosing_a_sheet(tmp_path):
    save(tmp_path, hidden=["Lists"], Empty=[], Reviews=GRID, Lists=[["a"]])
    assert read(tmp_path, "a.xlsx").to_pylist() == ROWS
    save(tmp_path, Notes=[["read me"]], Empty=[], **{"2024": GRID})
    with pytest.raises(JobError, match="several sheets with data: Notes, 2024. Choose one with `sheet`"):
        read(tmp_path, "a.xlsx")
    for sheet in (3, 2024, "2024"):
        assert read(tmp_path, {"path": "a.xlsx", "sheet": sheet}).to_pylist() == ROWS
    assert read(tmp_path, {"path": "a.xlsx", "sheet": "notes"}).column_names == ["read me"]
    for sheet in (0, 4, "Reviews"):
        with pytest.raises(JobError, match="has no sheet .* It has: Notes, Empty, 2024"):
            read(tmp_path, {"path": "a.xlsx", "sheet": sheet})


def test_an_old_excel_file(tmp_path):
    """xlwt wrote it, with a merged title and a town merged over both rows."""
    table = read(tmp_path, str(Path(__file__).parent / "fixtures" / "reviews.xls"))
    assert table.to_pylist() == [row | {"town": "Leeds"} for row in ROWS]


def test_an_opendocument_file_with_merged_cells(tmp_path):
    def cell(text, more=""):
        return (
            f'<table:table-cell office:value-type="string" {more}><text:p>{text}</text:p></table:table-cell>'
        )

    blank = '<table:table-cell table:number-columns-repeated="2"/>'
    seven = '<table:table-cell office:value-type="float" office:value="7"/>'
    rows = [
        cell("id") + cell("town"),
        seven + cell("Leeds", 'table:number-rows-spanned="2"'),
        cell("008") + "<table:covered-table-cell/>",
    ]
    spaces = (
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    content = (
        f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
        '<table:table table:name="A">'
        f'<table:table-row table:number-rows-repeated="2">{blank}</table:table-row>'
        + "".join(f"<table:table-row>{blank}{row}</table:table-row>" for row in rows)
        + "</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", content)
    assert read(tmp_path, "a.ods").to_pydict() == {"id": ["7", "008"], "town": ["Leeds", "Leeds"]}


def test_a_workbook_that_was_cut_short(tmp_path):
    save(tmp_path, Reviews=GRID)
    (tmp_path / "a.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:-200])
    with pytest.raises(JobError, match="Cannot read .*a.xlsx as a workbook.*complete"):
        read(tmp_path, "a.xlsx")
