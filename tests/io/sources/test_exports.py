"""Files as other tools export them, and folders as people keep them."""

import io
import json
import lzma
import tarfile
import zipfile
from datetime import UTC, date, datetime, time

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import JobError
from tests.io.support import publish, read, source


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_int96_timestamps_keep_far_years_and_nanoseconds(tmp_path):
    far, near = datetime(9999, 12, 31), datetime(2024, 5, 1)
    tables = {
        "spark/a": pa.table({"t": [near], "all": [[near]]}),
        "spark/b": pa.table({"t": [datetime(1, 1, 1)], "all": [[far]]}),
        "fine": pa.table({"t": pa.array([1], pa.timestamp("ns"))}),
    }
    (tmp_path / "spark").mkdir()
    for name, table in tables.items():
        pq.write_table(table, tmp_path / f"{name}.parquet", use_deprecated_int96_timestamps=True)
    assert read(tmp_path, "spark").to_pydict() == {"t": [near, datetime(1, 1, 1)], "all": [[near], [far]]}
    assert read(tmp_path, "fine.parquet").equals(tables["fine"])


def test_archives(tmp_path):
    pq.write_table(pa.table({"id": ["007"], "text": ["café"]}), parquet := io.BytesIO())
    text = "id\ttext\n007\tcafé\n"
    files = {
        "a.tsv.xz": lzma.compress(text.encode("cp1252")),
        "a.parquet.xz": lzma.compress(parquet.getvalue()),
        "a.zip": zipped({"data/a.tsv": text, "__MACOSX/data/._a.tsv": "x", "README.md": "notes"}),
        "b.zip": zipped({"a.parquet": parquet.getvalue()}),
        "a.tsv.zip": zipped({"-": text}),
    }
    for name, content in files.items():
        put(tmp_path / name, content)
        assert read(tmp_path, name).to_pylist() == [{"id": "007", "text": "café"}], name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped({"train.csv": "a", "test.csv": "a"}), "one table, but holds train.csv, test.csv"),
        ("a.zip", zipped({"a.csv": "a"})[:-9], "as a zip archive"),
        ("a.csv.xz", lzma.compress(b"a\n1\n")[:-20], "Check that the file is complete"),
        ("a.csv", tarfile.TarInfo("a.csv").tobuf(), "is a tar archive"),
        ("a.csv", lzma.compress(b"a\n1\n"), "Add .xz"),
    ],
    ids=range(5),
)
def test_an_archive_that_cannot_be_read_names_its_cause(tmp_path, name, content, message):
    put(tmp_path / name, content)
    with pytest.raises(JobError, match=message):
        source(tmp_path, name)


@pytest.mark.parametrize("path", ["in", "in/*"])
def test_a_folder_is_read_where_formats_are_known_and_the_rest_is_counted(tmp_path, caplog, path):
    put(tmp_path / "in/a.csv", "id\na\n")
    put(tmp_path / "in/a.zip", zipped({"a.csv": "id\na\n"}))
    put(tmp_path / "in/b.csv.xz", lzma.compress(b"id\nb\n"))
    put(tmp_path / "in/c.zip", zipped({"c.csv": "id\nc\n"}))
    publish(tmp_path, "in/d.xlsx", pa.table({"id": ["d"]}))
    put(tmp_path / "in/e.txt", "id\ne\n")
    assert read(tmp_path, {"path": path, "delimiter": ","})["id"].to_pylist() == list("abcd")
    assert "2 files were passed over: in/a.zip, in/e.txt" in caplog.text


def test_a_workbook_beside_parquet_files_is_pointed_out(tmp_path, caplog):
    for name in ("a.parquet", "codes.xlsx"):
        publish(tmp_path, f"in/{name}", pa.table({"id": [1]}))
    assert read(tmp_path, "in").num_rows == 1 and "1 file was passed over: in/codes.xlsx" in caplog.text


def test_a_workbook_beside_its_own_export_is_not_read_twice(tmp_path, caplog):
    for name in ("a.csv", "a.xlsx"):
        publish(tmp_path, f"in/{name}", pa.table({"file": [name]}))
    assert read(tmp_path, "in")["file"].to_pylist() == ["a.csv"] and "passed over: in/a.xlsx" in caplog.text
    assert read(tmp_path, {"path": "in", "format": "xlsx"})["file"].to_pylist() == ["a.xlsx"]


def test_a_glob_below_a_folder_with_brackets(tmp_path):
    put(tmp_path / "in [2]" / "a.csv", "id\n1\n")
    assert read(tmp_path, "in [2]/*.csv").num_rows == 1


@pytest.mark.parametrize(
    "row", ["ham\tSee you at the pub at eight", "17\tloud", "a\t今日はとても良い天気です。"]
)
def test_a_first_row_that_looks_like_data_is_pointed_out(tmp_path, caplog, row):
    put(tmp_path / "a.tsv", f"{row}\n{row}\n")
    assert read(tmp_path, {"path": "a.tsv", "header": False}).num_rows == 2
    assert read(tmp_path, {"path": "a.tsv", "header": True}).num_rows == 1 and not caplog.text
    read(tmp_path, "a.tsv")
    assert "`header: false`" in caplog.text


@pytest.mark.parametrize("orient", ["columns", "index"])
@pytest.mark.parametrize(
    ("columns", "is_guess"),
    [
        ({"text": ["a", "b", None], "stars": [1, 2, 3]}, False),
        ({"text": ["a", "b", "c"], "town": ["x", "y", "z"]}, True),
        ({"text": ["a", "b", "c"]}, True),
    ],
)
def test_pandas_json_with_an_index_of_text(tmp_path, caplog, orient, columns, is_guess):
    index = ["ann", "bo", "cy"]
    pd.DataFrame(columns, index).to_json(tmp_path / "a.json", orient=orient)
    assert read(tmp_path, {"path": "a.json", "orient": orient}).to_pydict() == {"index": index} | columns
    assert not caplog.text
    assert read(tmp_path, "a.json").to_pydict() == {"index": index} | columns
    assert ("set `orient" in caplog.text) == is_guess


def test_pandas_json_with_a_column_of_mixed_values_is_not_turned_on_its_side(tmp_path, caplog):
    columns = {"text": ["a", "b", "c"], "room": [1, "2b", 3]}
    pd.DataFrame(columns, ["ann", "bo", "cy"]).to_json(tmp_path / "a.json")
    assert read(tmp_path, "a.json")["text"].to_pylist() == columns["text"] and "set `orient" in caplog.text


def test_an_object_around_one_row_is_not_taken_for_a_table(tmp_path):
    row = {"review": {"id": 1, "text": "a"}}
    put(tmp_path / "a.json", json.dumps(row))
    assert read(tmp_path, "a.json").to_pylist() == [row]


def test_an_escape_before_an_ordinary_character_is_text(tmp_path):
    lines = [r"C:\temp\new", r'"say \"D:\x\""', r"a\,b", r"\\\d", r"\N"]
    put(tmp_path / "a.csv", "\n".join(["text", *lines]))
    found = read(tmp_path, {"path": "a.csv", "escape": "\\", "null_values": [r"\N"]})["text"].to_pylist()
    assert found == [r"C:\temp\new", r'say "D:\x"', "a,b", r"\\d", None]


TEN = datetime(2024, 5, 1, 10)
STAMPS = ["2024-05-01 10:00:00 UTC", "2024-05-01T10:00:00.0000000Z", "2024-05-01 10:00:00+00"]


@pytest.mark.parametrize(
    ("type_", "texts", "value", "refused"),
    [
        ("boolean", ["t", "T", "yes", "True", "1.0"], True, "maybe"),
        ("boolean", ["f", "N", "off", "0"], False, "2"),
        ("integer", ["30.0", "+30", "30.", " 30.00"], 30, "30.5"),
        ("timestamp", STAMPS, TEN, "2024-05-01 10:00:00+02"),
        (
            "timestamptz",
            [*STAMPS, "2024-05-01 10:00:00.000 Z", "2024-05-01 03:00:00.000 -0700"],
            TEN.replace(tzinfo=UTC),
            "2024-05-01 10:00",
        ),
        (
            "date",
            ["2024-05-01 00:00:00", "2024-05-01T00:00:00.000Z"],
            date(2024, 5, 1),
            "2024-05-01 10:00:00",
        ),
        ("time", ["10:00:00.5000000"], time(10, 0, 0, 500_000), "10:00:00.5000001"),
    ],
)
def test_types_read_what_databases_write_and_change_no_value(tmp_path, type_, texts, value, refused):
    spec = {"path": "a.csv", "types": {"x": type_}}
    put(tmp_path / "a.csv", "\n".join(["x", *texts]))
    assert read(tmp_path, spec)["x"].to_pylist() == [value] * len(texts)
    put(tmp_path / "a.csv", "\n".join(["x", *texts, refused]))
    with pytest.raises(JobError, match=f"line {len(texts) + 2}: .* cannot be read as"):
        read(tmp_path, spec)


@pytest.mark.parametrize(
    ("key", "folders", "values"),
    [
        ("month", ["09", "10"], [9, 10]),
        ("event_hour", ["00", "23"], [0, 23]),
        ("day", ["0930", "1001"], ["0930", "1001"]),
        ("year", ["NULL", "2024"], [None, 2024]),
        ("shop", ["007", "120"], ["007", "120"]),
    ],
)
def test_a_partition_has_one_type_whichever_is_read(tmp_path, key, folders, values):
    types = set()
    for folder, value in zip(folders, values, strict=True):
        put(tmp_path / f"t/{key}={folder}/a.csv", "id\n1\n")
        column = read(tmp_path, f"t/{key}={folder}/")[key]
        assert column.to_pylist() == [value]
        types.add(column.type)
    assert types == {read(tmp_path, "t")[key].type}
