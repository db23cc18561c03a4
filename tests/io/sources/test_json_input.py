import json
from decimal import Decimal

import pyarrow as pa
import pytest

from batchgen.errors import JobError
from tests.io.support import read

ROWS = [{"id": "007", "text": "Café", "day": "2024-01-01"}, {"id": "008", "text": None, "day": "2024-01-02"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}

SAME = {
    "lines": LINES,
    "bom": LINES.encode("utf-8-sig"),
    "joined files": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "utf-16": LINES.encode("utf-16"),
    "cp1252": LINES.encode("cp1252"),
    "crlf and blank lines": LINES.replace("\n", "\r\n \r\n"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array": json.dumps(ROWS, indent=1),
    "last comma": json.dumps(ROWS)[:-1] + ",]",
    "wrapped": json.dumps({"count": 2, "reviews": ROWS, "errors": []}),
    "usual key": json.dumps({"schema": [{"name": "id"}], "data": ROWS}),
    "lists of values": json.dumps(COLUMNS),
    "pandas columns": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}),
    "pandas index": json.dumps(dict(enumerate(ROWS))),
    "pandas split": json.dumps({"columns": list(COLUMNS), "data": [list(row.values()) for row in ROWS]}),
}


def load(folder, content, name="a.json", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder, {"path": name, **options})


@pytest.mark.parametrize("chunk", [3, 1 << 20])
@pytest.mark.parametrize("variant", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, monkeypatch, variant, chunk):
    monkeypatch.setattr("batchgen.io.sources.json_records._CHUNK", chunk)
    assert load(tmp_path, SAME[variant]).to_pylist() == ROWS


def test_numbers_that_straddle_a_chunk_stay_whole(tmp_path, monkeypatch):
    for chunk in range(1, 12):
        monkeypatch.setattr("batchgen.io.sources.json_records._CHUNK", chunk)
        assert load(tmp_path, "[12345.5e+10, 1e-7, 678]")["value"].to_pylist() == [12345.5e10, 1e-7, 678]


@pytest.mark.parametrize(
    ("values", "type_", "expected"),
    [
        ([1, None, -(2**63)], pa.int64(), None),
        ([1, 2.5], pa.float64(), None),
        ([2**64], pa.decimal128(38, 0), [Decimal(2**64)]),
        ([2**53 + 1, 0.5], pa.string(), ["9007199254740993", "0.5"]),
        ([7, "007", True], pa.string(), ["7", "007", "true"]),
        ([[], ["a"]], pa.list_(pa.string()), None),
        ([[1, "a"]], pa.list_(pa.string()), [["1", "a"]]),
        ([{}], pa.string(), ["{}"]),
        ([{"a": 1}, [1]], pa.string(), ['{"a": 1}', "[1]"]),
        ([{"a": 1}, {}], pa.struct([("a", pa.int64())]), [{"a": 1}, {"a": None}]),
        ([{str(n): n} for n in range(300)], pa.string(), [f'{{"{n}": {n}}}' for n in range(300)]),
    ],
)
def test_a_columns_type_holds_all_of_its_values(tmp_path, values, type_, expected):
    column = load(tmp_path, json.dumps([{"x": value} for value in values]))["x"]
    assert (column.type, column.to_pylist()) == (type_, expected or values)


def test_a_key_or_type_that_first_appears_far_down(tmp_path):
    table = load(tmp_path, '{"id": 1}\n' * 20_000 + '{"id": "007", "late": true}', "a.jsonl")
    assert table.take([0, 20_000]).to_pylist() == [{"id": "1", "late": None}, {"id": "007", "late": True}]


def test_an_object_that_is_one_row_is_not_unwrapped(tmp_path):
    row = {"id": 1, "messages": [{"role": "user"}, {"role": "assistant"}]}
    assert load(tmp_path, json.dumps(row), "a.jsonl").to_pylist() == [row]
    assert load(tmp_path, json.dumps(row), records="").to_pylist() == [row]
    assert read(tmp_path, "*.json").to_pylist() == [row]


@pytest.mark.parametrize(
    ("document", "rows"),
    [
        ({"id": [1, 2], "meta": [{"k": 1}, {"k": 2}]}, [{"id": n, "meta": {"k": n}} for n in (1, 2)]),
        ({"id": 1, "tags": []}, [{"id": 1, "tags": []}]),
        ({"data": ["a", "b"], "errors": []}, [{"data": "a"}, {"data": "b"}]),
        ({"101": {"t": "a"}, "7": {"t": "b"}}, [{"index": "101", "t": "a"}, {"index": "7", "t": "b"}]),
        ({"t": {"4": "a"}, "index": {"4": 9}}, [{"index_": "4", "t": "a", "index": 9}]),
        ({"columns": ["t"], "index": ["x"], "data": [["a"]]}, [{"index": "x", "t": "a"}]),
    ],
)
def test_an_objects_layout_loses_nothing(tmp_path, document, rows):
    assert load(tmp_path, json.dumps(document)).to_pylist() == rows


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"items": [], "reviews": ROWS}, "several lists.*items, reviews"),
        ({"0": {"0": "a", "1": "b"}}, "both its rows and its columns"),
        ({"columns": ["t", "t"], "data": [["a", "b"]]}, "two columns named 't'"),
    ],
)
def test_an_ambiguous_layout_is_not_guessed(tmp_path, document, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, json.dumps(document))


def test_a_list_on_each_line_is_not_run_together(tmp_path):
    turns = [{"role": "system"}, {"role": "user"}]
    content = f"{json.dumps(turns)}\n" * 2
    with pytest.raises(JobError, match="line 2: a row is a list.*records: ''"):
        load(tmp_path, content, "a.jsonl")
    assert load(tmp_path, content, "a.jsonl", records="").to_pylist() == [{"value": turns}] * 2


@pytest.mark.parametrize(
    ("values", "type_", "expected"),
    [
        ("12345678901234567.89 12", "decimal(20,2)", [Decimal("12345678901234567.89"), Decimal(12)]),
        ("12 null", "decimal(10,2)", [Decimal(12), None]),
        ("1.10 2", "string", ["1.10", "2"]),
        ('{"k":1.5} {}', "string", ['{"k": 1.5}', "{}"]),
        ('NaN "a"', "string", [None, "a"]),
    ],
)
def test_types_change_no_value(tmp_path, values, type_, expected):
    content = "".join(f'{{"x": {value}, "y": 0.5}}\n' for value in values.split())
    table = load(tmp_path, content, "a.jsonl", types={"x": type_})
    assert table.to_pydict() == {"x": expected, "y": [0.5, 0.5]}


def test_a_number_is_not_taken_for_a_time(tmp_path):
    with pytest.raises(JobError, match="line 2: the number 1700000000000 .* does not give its unit"):
        load(tmp_path, '{"d": null}\n{"d": 1700000000000}', "a.jsonl", types={"d": "timestamp"})


def test_records_names_the_list(tmp_path):
    content = json.dumps({"users": [{"n": 1}], "reviews": ROWS, "page": {"hits": ROWS}})
    with pytest.raises(JobError, match="several lists.*users, reviews.*records: users"):
        load(tmp_path, content)
    assert load(tmp_path, content, records="reviews").to_pylist() == ROWS
    assert load(tmp_path, f"{content}\n{content}", "a.jsonl", records="page.hits").to_pylist() == ROWS * 2
    with pytest.raises(JobError, match="no 'rows', only users, reviews, page"):
        load(tmp_path, content, records="rows")


@pytest.mark.parametrize("content", ["", "[]", '{"data": []}'])
def test_no_rows(tmp_path, content):
    assert load(tmp_path, content).shape == (0, 0)


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ('{"id": "cut', "line 3: the file ends in the middle"),
        ('{"id": "1"\n{"id": "2"}', r"line 4: not valid JSON.*starts on line 3"),
        ('{"id": "1",}', "line 3: a comma comes straight before }"),
        ("// note", "line 3: JSON has no comments"),
        ("{'id': '1'}", "line 3: JSON has .straight double quotes"),
        ('{"id": "\\ud83d"}', r"line 3: \\ud83d is half of a character"),
        ("[[1, 2]]", "line 3: a row is a list"),
        ('{"id": ' + "[" * 5000, "line 3: a value is nested too deeply"),
        ('{"id": "x"}', "line 3: 'x' in the column 'id' cannot be read as int64"),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_the_cause_and_the_line(tmp_path, third, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, LINES + third, "a.jsonl", types={"id": "integer"})
