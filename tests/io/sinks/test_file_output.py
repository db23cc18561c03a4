import csv
import json
import os
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import BatchgenError, JobError, Unfinished
from tests.io.support import awkward_table, publish, read, sink, start

DATABASE = {"database": "out/a.duckdb", "table": "t"}
OUTPUTS = [
    *("out/a.parquet", "out/a.arrow", "out/a.jsonl", "out/a.csv", "out/a.tsv"),
    {"path": "out/a/", "rows_per_part": 2},
    DATABASE,
]
OLD, NEW = pa.table({"text": ["old"] * 5}), pa.table({"text": ["new"] * 3})

every_output = pytest.mark.parametrize("spec", OUTPUTS, ids=lambda spec: str(as_input(spec)))


def as_input(spec):
    return spec if isinstance(spec, str) else spec.get("path", spec)


def leftovers(folder):
    return [path for path in (folder / "out").rglob("*") if "tmp" in path.name or "previous" in path.name]


@every_output
def test_publish_replaces_and_records(tmp_path, spec):
    target = sink(tmp_path, spec)
    assert (target.exists(), target.stamp(), target.metadata()) == (False, None, None)
    first = publish(tmp_path, spec, OLD, {"run": "it's 1"}).stamp()
    assert (target.exists(), target.stamp(), target.metadata()) == (True, first, {"run": "it's 1"})
    publish(tmp_path, spec, NEW, {"run": 2})
    assert target.stamp() not in (None, first) and target.metadata() == {"run": 2}
    assert read(tmp_path, as_input(spec)).equals(NEW)

    trial = target.beside("limit")
    trial.publish(OLD.schema, OLD.to_batches(), {"run": 3})
    assert trial.name.replace(".limit", "").replace("_limit", "") == target.name != trial.name
    assert (trial.metadata(), target.metadata()) == ({"run": 3}, {"run": 2})
    assert not leftovers(tmp_path)


@every_output
def test_an_interrupt_passes_through_and_keeps_the_previous_output(tmp_path, spec):
    class Terminated(KeyboardInterrupt):
        pass

    def batches():
        yield from NEW.to_batches()
        raise Terminated

    target = publish(tmp_path, spec, OLD, {"run": 1})
    with pytest.raises(Terminated):
        target.publish(NEW.schema, batches(), {"run": 2})
    assert read(tmp_path, as_input(spec)).equals(OLD) and target.metadata() == {"run": 1}
    assert not leftovers(tmp_path)


@pytest.mark.parametrize("spec", ["out/a.parquet", "out/a.csv", OUTPUTS[-2]], ids=str)
def test_a_kill_at_each_flush_leaves_one_whole_output_and_its_own_metadata(tmp_path, spec):
    code = """
        import itertools, json, os
        target = sink(Path(args[0]), json.loads(args[1]))
        with target.lock():
            calls = itertools.count(1)
            os.fsync = lambda _: next(calls) == int(args[2]) and os.kill(os.getpid(), 9)
            table = pa.table({"text": ["new"] * 3})
            target.publish(table.schema, table.to_batches(), {"rows": 3})
    """
    seen = []
    while not seen or seen[-1] == 5:
        target = publish(tmp_path, spec, OLD, {"rows": 5})
        assert not leftovers(tmp_path)
        killed = start(code, tmp_path, json.dumps(spec), len(seen) + 1)
        assert killed.communicate() and killed.returncode == -9
        table = read(tmp_path, as_input(spec))
        assert table in (OLD, NEW) and target.metadata() == {"rows": table.num_rows}
        seen.append(table.num_rows)
    assert seen[0] == 5


def test_a_full_disk_is_named_and_keeps_the_previous_output(tmp_path):
    for spec in OUTPUTS:
        publish(tmp_path, spec, OLD)
    code = """
        import json, os, resource
        from batchgen.errors import BatchgenError
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        for spec in json.loads(args[1]):
            try:
                publish(Path(args[0]), spec, pa.table({"text": [os.urandom(200_000).hex()]}))
            except BatchgenError as error:
                print(error.exit_code, error)
    """
    lines = start(code, tmp_path, json.dumps(OUTPUTS)).communicate()[0].splitlines()
    assert len(lines) == len(OUTPUTS)
    assert all(line.startswith("1 Cannot write") and "Free some space" in line for line in lines)
    assert all(read(tmp_path, as_input(spec)).equals(OLD) for spec in OUTPUTS) and not leftovers(tmp_path)


def test_a_second_run_is_told_the_holder_and_a_dead_holder_never_blocks(tmp_path):
    code = """
        import contextlib, json
        with contextlib.ExitStack() as stack:
            for spec in json.loads(args[1]):
                stack.enter_context(sink(Path(args[0]), spec).lock())
            print("locked")
            input()
    """
    with start(code, tmp_path, json.dumps(OUTPUTS)) as holder:
        assert holder.stdout.readline() == "locked\n"
        for spec in OUTPUTS:
            with pytest.raises(Unfinished, match=f"process {holder.pid} on"):
                publish(tmp_path, spec, NEW)
        assert publish(tmp_path, DATABASE | {"table": "other"}, NEW).exists()
        holder.kill()
    assert all(publish(tmp_path, spec, NEW).exists() for spec in OUTPUTS)


@every_output
def test_an_unwritable_output_fails_the_check(tmp_path, spec):
    (tmp_path / "out").write_text("a file")
    with pytest.raises(BatchgenError, match="Cannot write .*a file stands where a folder is needed"):
        sink(tmp_path, spec).check(NEW.schema)


@pytest.mark.parametrize("count", [2, 0])
@pytest.mark.parametrize("path", ["a.parquet", "a.arrow", "a/"])
def test_types_and_values_are_unchanged(tmp_path, path, count):
    table = awkward_table().slice(0, count)
    publish(tmp_path, path, table)
    assert read(tmp_path, path).equals(table)


def test_an_arrow_file_takes_batches_with_different_dictionaries(tmp_path):
    kinds = pa.chunked_array(pa.array(words).dictionary_encode() for words in (["a", "b"], ["c", "a"], ["d"]))
    nested = pa.chunked_array(pa.StructArray.from_arrays([chunk], ["kind"]) for chunk in kinds.chunks)
    table = pa.table({"kind": kinds, "nested": nested})
    publish(tmp_path, "a.arrow", table)
    back = read(tmp_path, "a.arrow")
    assert back.to_pylist() == table.to_pylist() and back["kind"].type == kinds.type


def test_json_lines_keep_every_digit(tmp_path):
    table = awkward_table().append_column("score", [[1.0, float("nan")]])
    publish(tmp_path, "a.jsonl", table.append_column("note", [["a\u2028b\n", ""]]))
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    first, second = (json.loads(line, parse_float=Decimal) for line in lines)
    assert first == {
        "id": "007",
        "price": Decimal("12345678901234567890.10"),
        "huge": Decimal("1" * 50 + ".25"),
        "seen": "2024-07-01T12:00:00.000000+02:00",
        "wait": "PT90.000005S",
        "day": "2024-02-29",
        "at": "09:30:00.000000",
        "big": 2**64 - 1,
        "raw": "AP8=",
        "place": {"city": "Leeds", "tags": ["a", None]},
        "counts": {"x": 1},
        "kind": "pub",
        "score": Decimal("1.0"),
        "note": "a\u2028b\n",
    }
    assert {name: value for name, value in second.items() if value is not None} == {
        "id": "0080",
        "big": 0,
        "note": "",
    }


def test_nested_values_in_a_slice_stay_with_their_rows(tmp_path):
    maps = pa.array([[(1, [0])], None, [(2, [1, 2]), (3, None)], []], pa.map_(pa.int8(), pa.list_(pa.int8())))
    pairs = pa.array([[1, 2], None, [3, 4], [5, 6]], pa.list_(pa.int8(), 2))
    publish(tmp_path, "a.jsonl", pa.table({"m": maps, "p": pairs}).slice(1))
    assert (tmp_path / "a.jsonl").read_text().splitlines() == [
        '{"m": null, "p": null}',
        '{"m": {"2": [1, 2], "3": null}, "p": [3, 4]}',
        '{"m": {}, "p": [5, 6]}',
    ]


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_csv_holds_nested_values_as_json(tmp_path):
    publish(tmp_path, "a.csv", awkward_table().select(["id", "price", "seen", "place"]))
    assert csv_rows(tmp_path / "a.csv")[1:] == [
        [
            "007",
            "12345678901234567890.10",
            "2024-07-01T12:00:00.000000+02:00",
            '{"city": "Leeds", "tags": ["a", null]}',
        ],
        ["0080", "", "", ""],
    ]
    publish(tmp_path, {"path": "a.csv", "bom": True}, NEW.slice(0, 0))
    assert (tmp_path / "a.csv").read_bytes() == b"\xef\xbb\xbftext\n"


def test_csv_escapes_formulas_unless_told_not_to(tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", "  =1", "＝1"]
    harmless = ["-5", "+1.5e3", "a=b", 'say "hi",\nthen; go', "007"]
    texts = pa.array(risky + harmless)
    table = pa.table({"=name": texts, "kind": texts.dictionary_encode(), "n": [-1] * len(texts)})
    publish(tmp_path, "a.csv", table)
    escaped = [*("'" + text for text in risky), *harmless]
    assert csv_rows(tmp_path / "a.csv") == [
        ["'=name", "kind", "n"],
        *([text, text, "-1"] for text in escaped),
    ]
    publish(tmp_path, {"path": "a.csv", "escape_formulas": False}, table)
    assert [row[0] for row in csv_rows(tmp_path / "a.csv")] == ["=name", *risky, *harmless]


def test_an_edited_or_foreign_file_has_no_metadata(tmp_path):
    target = publish(tmp_path, "a.csv", OLD, {"run": 1})
    (tmp_path / "a.csv").write_text("mine\n")
    pq.write_table(OLD, tmp_path / "a.parquet")
    (tmp_path / "a.arrow").write_text("not Arrow")
    assert [each.metadata() for each in (target, sink(tmp_path, "a.parquet"), sink(tmp_path, "a.arrow"))] == [
        None
    ] * 3


def test_a_link_and_the_files_permissions_survive(tmp_path):
    publish(tmp_path, "real.csv", OLD)
    (tmp_path / "real.csv").chmod(0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    publish(tmp_path, "link.csv", NEW)
    assert (tmp_path / "link.csv").is_symlink() and read(tmp_path, "real.csv").equals(NEW)
    assert (tmp_path / "real.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["notes.txt", "part-00000.parquet"])
def test_a_folder_with_someone_elses_files_is_never_replaced(tmp_path, name):
    (tmp_path / "out").mkdir()
    pq.write_table(OLD, tmp_path / "out" / name)
    target = sink(tmp_path, "out/")
    for attempt in (lambda: target.check(NEW.schema), lambda: target.publish(NEW.schema, [], {})):
        with pytest.raises(JobError, match=f"holds {name}, which batchgen did not write"):
            attempt()
    assert pq.read_table(tmp_path / "out" / name).equals(OLD)


def test_parts_where_folders_cannot_be_swapped_in_one_step(tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.io.sinks.parts_sink.exchange", lambda first, second: False)
    spec = {"path": "out/a/", "rows_per_part": 2}
    target = publish(tmp_path, spec, OLD, {"run": 1})
    assert len(os.listdir(tmp_path / "out" / "a")) == 3  # noqa: PTH208
    (tmp_path / "out" / "a").rename(tmp_path / "out" / ".a.previous")  # as a kill between the steps leaves it
    with target.lock():
        assert target.metadata() == {"run": 1}
    publish(tmp_path, spec, NEW)
    assert read(tmp_path, "out/a").equals(NEW) and not leftovers(tmp_path)


@pytest.mark.parametrize(
    ("spec", "type_", "message"),
    [
        ("a.xls", pa.int8(), "should end in .parquet"),
        ("a.json", pa.int8(), "should end in .parquet"),
        ("a.csv.gz", pa.int8(), "should end in .parquet"),
        ("a.duckdb", pa.int8(), "database: a.duckdb, table: NAME"),
        ("folder.csv", pa.int8(), "is a folder"),
        ({"path": "a.jsonl", "bom": True}, pa.int8(), "`bom` is for CSV"),
        ("a.parquet", pa.month_day_nano_interval(), "'x' has the type .*parquet cannot hold"),
        ("a.csv", pa.sparse_union([pa.field("a", pa.int8())]), "csv cannot hold"),
        (DATABASE, pa.decimal256(60, 2), "DuckDB cannot hold"),
    ],
)
def test_a_wrong_output_is_refused_before_any_work(tmp_path, spec, type_, message):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(JobError, match=message):
        sink(tmp_path, spec).check(pa.schema([("x", type_)]))


def test_a_part_that_cannot_be_read_is_not_taken_for_somebody_elses(tmp_path):
    table = pa.table({"id": [1]})
    target = publish(tmp_path, "parts/", table)
    (tmp_path / "parts" / "part-00000.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(JobError, match="Cannot read .*part-00000.parquet to tell whether .*magic bytes"):
        target.check(table.schema)
