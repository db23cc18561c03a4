import gzip
import os
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import BatchgenError, JobError
from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS
from batchgen.io.columns import match_name
from batchgen.io.sources.duplicates import first_duplicate
from batchgen.io.sources.opening import source_stamp
from batchgen.io.sources.source import ArrowSource
from batchgen.io.specs import InputSpec
from tests.io.support import awkward_table, read, rows, source, start, whole


def save(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.mark.parametrize("new_writer", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_types_and_values_are_unchanged(tmp_path, new_writer):
    table, name = awkward_table(), "a.parquet" if new_writer is pq.ParquetWriter else "a.arrow"
    with new_writer(str(tmp_path / name), table.schema) as writer:
        writer.write_table(table)
    assert read(tmp_path, name).equals(table)


def test_a_folder_and_a_glob_give_files_in_order_without_litter_or_own_output(tmp_path):
    for name in ("b", "a", "sub/c", "out", "_temporary/x", ".hidden/x", "state/answers/x"):
        save(tmp_path / "data" / f"{name}.parquet", name=[name])
    (tmp_path / "data" / "README.md").write_text("notes")
    (tmp_path / "link").symlink_to("data")
    exclude = [tmp_path / "link" / "out.parquet", tmp_path / "data" / "state"]
    for path in ("data", "data/", "data/**/*.parquet", "data/*", "data/**", "da?a"):
        assert read(tmp_path, path, exclude=exclude)["name"].to_pylist() == ["a", "b", "sub/c"], path
    assert read(tmp_path, "data/*.parquet", exclude=exclude).num_rows == 2
    assert read(tmp_path, "data/_temp*/*").num_rows == 1
    with pytest.raises(JobError, match="own output"):
        read(tmp_path, "data/out.parquet", exclude=exclude)


def test_brackets_in_real_names_are_not_a_glob(tmp_path):
    base = tmp_path / "files [2]"
    save(base / "a[1].parquet", n=[1])
    assert read(base, "a[1].parquet").num_rows == read(base, "*.parquet").num_rows == 1


def test_hive_partitions_become_columns_with_their_values_intact(tmp_path):
    base = tmp_path / "user=nobody"
    save(base / "t/year=2024/day=2024-03-01/shop=007/city=St%20Ives/a.parquet", n=[1, 2])
    save(base / "t/year=2025/day=2025-03-01/shop=12/city=__HIVE_DEFAULT_PARTITION__/a.parquet", n=[3])
    assert read(base, "t").to_pylist()[1:] == [
        {"n": 2, "year": 2024, "day": date(2024, 3, 1), "shop": "007", "city": "St Ives"},
        {"n": 3, "year": 2025, "day": date(2025, 3, 1), "shop": "12", "city": None},
    ]
    assert read(base, {"path": "t/year=2025", "types": {"shop": "string"}})["shop"].to_pylist() == ["12"]
    named = read(base, {"path": "t", "hive": False, "filename": "file"})
    assert named.schema.names == ["n", "file"] and named["file"][2].as_py().startswith("t/year=2025/")


def test_files_whose_columns_differ_are_united_by_name(tmp_path):
    strict = pa.schema([pa.field("id", pa.int32(), False), pa.field("Text", pa.string(), False)])
    pq.write_table(pa.table([[1], ["x"]], schema=strict), tmp_path / "a.parquet")
    save(tmp_path / "b.parquet", place=[{"city": "Leeds"}], text=["y"], id=[2**40], note=[None])
    save(tmp_path / "c.parquet", id=[3], place=[{"zip": "LS1"}], note=["n"])
    table = read(tmp_path, "*.parquet")
    assert table.to_pydict() == {
        "id": [1, 2**40, 3],
        "Text": ["x", "y", None],
        "place": [None, {"city": "Leeds", "zip": None}, {"city": None, "zip": "LS1"}],
        "note": [None, None, "n"],
    }
    assert table.schema.field("Text").nullable


def test_clashing_types_name_both_files_and_the_remedy_works(tmp_path):
    save(tmp_path / "a.parquet", id=[7])
    save(tmp_path / "b.parquet", id=["007"])
    with pytest.raises(
        JobError, match=r"int64 in .*a.parquet but string in .*b.parquet.*types: \{id: string\}"
    ):
        source(tmp_path, "*.parquet")
    assert read(tmp_path, {"path": "*.parquet", "types": {"id": "string"}})["id"].to_pylist() == ["7", "007"]


def test_a_value_that_widening_would_round_is_refused_when_opening(tmp_path):
    save(tmp_path / "a.parquet", n=[1, 2**53 + 1])
    save(tmp_path / "b.parquet", n=[0.5])
    with pytest.raises(JobError, match="a.parquet, row 2: '9007199254740993'"):
        source(tmp_path, "*.parquet")


def test_repeated_and_dotted_column_names(tmp_path):
    pq.write_table(pa.table([[1], [2]], names=["id", "id"]), tmp_path / "a.parquet")
    save(tmp_path / "b.parquet", **{"a": [{"b": 1}], "a.b": [2]})
    assert read(tmp_path, "a.parquet").to_pylist() == [{"id": 1, "id_2": 2}]
    assert rows(source(tmp_path, "b.parquet").batches(["a.b"])) == [{"a.b": 2}]


@pytest.mark.parametrize(("limit", "count"), [(None, 6), (0, 0), (4, 4), (99, 6)])
@pytest.mark.parametrize("pattern", ["*.parquet", "*.csv", "*.jsonl.gz"])
def test_limit_and_counting_with_no_columns(tmp_path, pattern, limit, count):
    for name in "ab":
        save(tmp_path / f"{name}.parquet", n=["1", "2", "3"])
        (tmp_path / f"{name}.csv").write_text("n\n1\n2\n3\n")
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress(b'{"n":"1"}\n{"n":"2"}\n{"n":"3"}'))
    opened = source(tmp_path, pattern, limit=limit)
    assert sum(batch.num_rows for batch in opened.batches([])) == count
    assert whole(opened)["n"].to_pylist() == list("123123")[:count]


def test_batches_are_bounded_in_rows_and_bytes(tmp_path):
    table = pa.table({"text": ["x" * 1_000_000] * 20 + ["y"] * 20_000})
    pq.write_table(table, tmp_path / "a.parquet")
    for opened in (source(tmp_path, "a.parquet"), ArrowSource(table)):
        batches = list(opened.batches(["text"]))
        assert pa.Table.from_batches(batches).equals(table)
        assert all(batch.num_rows <= BATCH_ROWS and batch.nbytes <= BATCH_BYTES for batch in batches)
        assert sum(batch.num_rows for batch in opened.batches([])) == 20_020


def test_an_empty_file_keeps_its_types(tmp_path):
    empty = awkward_table().slice(0, 0)
    pq.write_table(empty, tmp_path / "a.parquet")
    assert read(tmp_path, "a.parquet").equals(empty)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
@pytest.mark.parametrize("change", ["changed", "vanished"])
def test_a_file_that_changes_between_readings_is_an_error_that_a_retry_cures(tmp_path, name, change):
    save(tmp_path / "a.parquet", n=[1])
    (tmp_path / "a.csv").write_text("n\n1\n")
    opened = source(tmp_path, name)
    (tmp_path / name).write_text("n\n22\n") if change == "changed" else (tmp_path / name).unlink()
    with pytest.raises(BatchgenError, match=f"{name} {change} during the run") as caught:
        whole(opened)
    assert caught.value.exit_code == 1


def test_a_file_that_changes_in_mid_reading_is_noticed(tmp_path):
    pq.write_table(pa.table({"n": range(10)}), tmp_path / "a.parquet", row_group_size=5)
    batches = source(tmp_path, "a.parquet").batches(["n"])
    next(batches)
    save(tmp_path / "a.parquet", n=[1])
    with pytest.raises(BatchgenError, match="changed during the run"):
        list(batches)


def test_the_stamp_follows_the_files_and_the_options(tmp_path):
    def stamp(**options):
        spec = InputSpec(path="data", **options)
        return source_stamp(spec, base=tmp_path, params={}, exclude=[tmp_path / "data" / "out.parquet"])

    save(tmp_path / "data" / "a.parquet", n=[1])
    first = stamp()
    save(tmp_path / "data" / "out.parquet", n=[1])
    assert stamp() == first != stamp(hive=False)
    os.utime(tmp_path / "data" / "a.parquet", (1, 1))
    second = stamp()
    save(tmp_path / "data" / "b.parquet", n=[1])
    assert len({first, second, stamp()}) == 3


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("reviews.parqet", "does not exist. Did you mean reviews.parquet"),
        ("*.feather", "matches no file"),
        ("empty", "holds no Parquet"),
        (".", "different formats"),
        ("delta", "Cannot read the Delta Lake table"),
        ("cut.parquet", "Cannot read .*cut.parquet as parquet.*complete"),
        ("book.xlsx", "Cannot read .*book.xlsx as a workbook"),
        ("shop.duckdb", "database: shop.duckdb, table: NAME"),
        ("notes.txt", "format: F"),
        ("https://localhost/a.csv", "https:// is not supported"),
        ({"path": "reviews.parquet", "delimiter": ";"}, "`delimiter` does not apply"),
        ({"path": "reviews.parquet", "types": {"m": "int"}}, "`types` names 'm', but the columns are n"),
        ({"path": "reviews.parquet", "types": {"n": "money"}}, "'money'.* is not a type"),
        ({"path": "reviews.parquet", "filename": "n"}, "already has a column 'n'"),
    ],
)
def test_a_wrong_input_says_what_to_change(tmp_path, spec, message):
    base = tmp_path / "job"
    save(base / "reviews.parquet", n=[1])
    (base / "empty").mkdir()
    (base / "cut.parquet").write_bytes((base / "reviews.parquet").read_bytes()[:-5])
    for name in ("book.xlsx", "shop.duckdb", "notes.txt", "a.csv"):
        (base / name).write_text("n\n")
    if spec == "delta":
        (base / "delta" / "_delta_log").mkdir(parents=True)
    with pytest.raises(JobError, match=message):
        source(base, spec)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["007", "7", "None", None], None),
        ([], None),
        (["a", "b", "c", "b", "a", "b"], ("b", (2, 4))),
        ([1, None, 2, None], (None, (2, 4))),
        ([Decimal("1.10"), Decimal("1.1")], (Decimal("1.1"), (1, 2))),
        ([{"a": [1]}, {"a": [2]}, {"a": [1]}], ({"a": [1]}, (1, 3))),
        (pa.array([1, 2], pa.timestamp("ns")), None),
        ([*range(20_000), 5], (5, (6, 20_001))),
    ],
)
def test_first_duplicate(values, expected):
    found = first_duplicate(ArrowSource(pa.table({"id": values})), "id")
    assert (found and (found.value, found.rows)) == expected


def test_colliding_hashes_are_not_duplicates(monkeypatch):
    monkeypatch.setattr("batchgen.io.sources.duplicates.hash", len, raising=False)
    assert first_duplicate(ArrowSource(pa.table({"id": list("abc")})), "id") is None
    assert first_duplicate(ArrowSource(pa.table({"id": list("abcb")})), "id").rows == (2, 4)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("review_text", "Review Text"),
        ("ReviewText", "Review Text"),
        ("ID", "ID"),
        ("Id", None),
        ("status", None),
    ],
)
def test_match_name(name, found):
    assert match_name(["Review Text", "id", "ID", "_status"], name) == found


def test_plain_files_import_no_other_formats_library(tmp_path):
    code = """
        folder = Path(args[0])
        publish(folder, "in/a.csv", pa.table({"id": [1]}))
        publish(folder, "a.parquet", read(folder, "in"))
        read(folder, "a.parquet")
        libraries = {"deltalake", "pyiceberg", "python_calamine", "xlsxwriter", "duckdb"}
        print(sorted(libraries & set(sys.modules)))
    """
    assert start(code, tmp_path).communicate()[0] == "[]\n"
