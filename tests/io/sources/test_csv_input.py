import csv
import gzip
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from batchgen.errors import JobError
from tests.io.support import read

CLEAN = 'id,name,text\n007,Café Zoë,"Cheap, and ""loud"""\n008,yes,"Two\nlines"\n009,NA,\n'
ROWS = [
    {"id": "007", "name": "Café Zoë", "text": 'Cheap, and "loud"'},
    {"id": "008", "name": "yes", "text": "Two\nlines"},
    {"id": "009", "name": "NA", "text": None},
]


def separated(mark):
    return CLEAN.replace(",", mark).replace(f"Cheap{mark}", "Cheap,")


def row_ends(end):
    return CLEAN.replace("\n", end).replace(f"Two{end}", "Two\n")


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "unicode text from Excel": separated("\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "crlf": row_ends("\r\n"),
    "cr": row_ends("\r"),
    "no last line end": CLEAN[:-1],
    "ctrl-z": CLEAN + "\x1a",
    "semicolons": separated(";"),
    "pipes": separated("|"),
    "spaces after commas": separated(", "),
    "sep line": "sep=;\n" + separated(";"),
    "title": "Pub reviews for March\n" + CLEAN,
    "one-word title": "Reviews\n\n" + CLEAN,
    "title with a comma": "Reviews, March\n\n" + separated(";"),
    "padded title": "Reviews,,\n,,\n" + CLEAN,
    "export details": "Exported:,2024-03-01,\nBy:,Sam,\n,,\n" + CLEAN,
    "group names": "Venue,,Review\n" + CLEAN,
    "comment": "# exported 2024, by Sam\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("009", "\n  \n,,\n009") + ",,\n\n",
    "spaces around names": CLEAN.replace("id,name,text", " id,name ,text\xa0"),
    "empty last column": row_ends(",\n"),
    "delimiter after rows only": row_ends(",\n").replace("text,", "text"),
    "all quoted": CLEAN.replace("009,NA,", '"009","NA",""').replace("id,name,text", '"id","name","text"'),
}


def load(folder, content, name="a.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder, {"path": name, **options}).to_pylist()


@pytest.mark.parametrize("variant", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, variant):
    assert load(tmp_path, SAME[variant]) == ROWS


def test_compression_and_capitals_in_the_name(tmp_path):
    assert load(tmp_path, gzip.compress(CLEAN.encode()), "A.CSV.GZ") == ROWS


def test_guesses_are_announced_and_a_clean_file_is_quiet(tmp_path, caplog):
    load(tmp_path, CLEAN)
    assert not caplog.text
    load(tmp_path, SAME["padded title"].encode("cp1252"))
    assert "line 3 was taken as the header" in caplog.text and "read as cp1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_character_that_straddles_the_sample_stays_whole(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("batchgen.io.files._BLOCK", 16)
    for length in range(20, 37):
        text = "x" * length + ("é" if encoding == "cp1252" else "😊")
        assert load(tmp_path, f"t\na\nb\n{text}\nc\n".encode(encoding))[2] == {"t": text}


def test_rows_of_units_and_totals_are_kept_and_pointed_out(tmp_path, caplog):
    assert len(load(tmp_path, "item,price,weight\n,$,(kg)\nsaw,5,1\nTotal,5,1\n")) == 3
    assert "line 2 looks like a row of units" in caplog.text
    assert "line 4 looks like a row of totals" in caplog.text


def test_what_first_appears_far_down_is_read_right(tmp_path):
    content = "id,text\n" + "1,plain\n" * 30_000 + "007,café\n"
    assert load(tmp_path, content.encode("cp1252"))[-1] == {"id": "007", "text": "café"}
    with pytest.raises(JobError, match="line 30003: the row has 3 fields, but the header on line 1 has 2"):
        load(tmp_path, content + "8,too,long\n")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nslow; kind\nloud; cheap\n", [{"text": "slow; kind"}, {"text": "loud; cheap"}]),
        ('text\n"a, b"\n12" pizza\n', [{"text": "a, b"}, {"text": '12" pizza'}]),
        ("id;text\n1;a, b, c\n2;d, e, f\n", [{"id": "1", "text": "a, b, c"}, {"id": "2", "text": "d, e, f"}]),
        ("id,tags\n1,a;b;c\n2,d;e;f\n", [{"id": "1", "tags": "a;b;c"}, {"id": "2", "tags": "d;e;f"}]),
        (",text\n0,a\n", [{"column_1": "0", "text": "a"}]),
        ("id,,text\nab,cd,ef\n", [{"id": "ab", "column_2": "cd", "text": "ef"}]),
        ("name,2023,2024\nred,low,high\n", [{"name": "red", "2023": "low", "2024": "high"}]),
        ("a,a\n1,2\n", [{"a": "1", "a_2": "2"}]),
        ("id,text\n1, C:\\new \n", [{"id": "1", "text": " C:\\new "}]),
        ("id,text\n1," + "x" * 300_000, [{"id": "1", "text": "x" * 300_000}]),
    ],
    ids=range(10),
)
def test_files_that_tempt_a_wrong_guess(tmp_path, content, expected):
    assert load(tmp_path, content) == expected


def test_tsv_with_and_without_quoting(tmp_path):
    assert load(tmp_path, separated("\t"), "a.tsv") == ROWS
    bare = load(tmp_path, 'id\ttext\n1\t"Fine" she said\n2\t"never closed\n', "a.tsv")
    assert [row["text"] for row in bare] == ['"Fine" she said', '"never closed']
    two_ways = 'id\ttext\n1\t"So good\n2\tand cheap"\n'
    with pytest.raises(JobError, match="line 2: this is one row .* or several"):
        load(tmp_path, two_ways, "a.tsv")
    assert [len(load(tmp_path, two_ways, "a.tsv", quote=quote)) for quote in ('"', "")] == [1, 2]


@pytest.mark.parametrize(
    ("content", "message", "remedy", "last"),
    [
        ('id,text\n1,"a\nb"\n2\n', "line 4: the row has 1 field,.*pad_rows", {"pad_rows": True}, None),
        (
            "text\nHello, you\nBye, you\n",
            "line 2: the row has 2.*delimiter",
            {"delimiter": "tab"},
            "Bye, you",
        ),
        ("Reviews\nid,text\n1,a\n", "line 2: the row has 2.*`skip`", {"skip": 1}, "a"),
        ('id,text\n1,"open\n2,b\n', "line 2: a quote opens here and is never closed", {"quote": ""}, "b"),
        (
            'id,text\n1,"a \\"b\\" c"\n',
            "line 2: text follows the closing.*escape",
            {"escape": "\\"},
            'a "b" c',
        ),
        (
            "id,text\n1,Привет\n".encode("cp1251"),
            "line 2: .*not valid utf-8",
            {"encoding": "cp1251"},
            "Привет",
        ),
        ("id,text\n1,你好\n".encode("gbk"), "line 2: .*`encoding`", {"encoding": "gbk"}, "你好"),
        ("id,text\n1,あ、い\n".encode("shift_jis"), "line 2: .*`encoding`", {"encoding": "sjis"}, "あ、い"),
    ],
)
def test_a_bad_file_gets_its_line_and_a_remedy_that_works(tmp_path, content, message, remedy, last):
    with pytest.raises(JobError, match=message):
        load(tmp_path, content)
    assert load(tmp_path, content, **remedy)[-1]["text"] == last


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,café\n".encode() + b"2,caf\xe9\n", "line 3: the text is not valid utf-8"),
        ("id,text\n1,a\n".encode("utf-16") + b"\0\xd8x\0", "not valid utf"),
        (b"PK\x03\x04rest", "Excel workbook"),
        (gzip.compress(b"id\n", mtime=0), "Add .gz"),
        ("```csv\nid\n1\n```\n", "code fence"),
    ],
)
def test_damaged_or_misnamed_files(tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, content)


def test_no_header(tmp_path):
    assert load(tmp_path, "1,a\n", header=False) == [{"column_1": "1", "column_2": "a"}]
    assert load(tmp_path, "1;a\n", header=False, names=["id", "text"]) == [{"id": "1", "text": "a"}]
    assert load(tmp_path, "", header=False, names=["id"]) == []


def test_no_rows(tmp_path, caplog):
    assert load(tmp_path, "id,text\n") == []
    assert read(tmp_path, "a.csv").schema.names == ["id", "text"]
    assert load(tmp_path, "") == [] and "a.csv is empty" in caplog.text


def test_types_and_null_values(tmp_path):
    content = "N,price,ok,day,at,seen\n 7,1.50,True,2024-02-29,09:30:00,2024-01-01T12:00+01:00\nNA,,,,,\n"
    types = {"n": "integer", "price": "decimal(6, 2)", "ok": "boolean", "day": "date", "at": "time"}
    first, second = load(tmp_path, content, types=types | {"seen": "timestamptz"}, null_values=["NA"])
    seen = datetime(2024, 1, 1, 11, tzinfo=UTC)
    assert list(first.values()) == [7, Decimal("1.50"), True, date(2024, 2, 29), time(9, 30), seen]
    assert set(second.values()) == {None}
    with pytest.raises(JobError, match="line 3: 'NA' in the column 'N' cannot be read as int64"):
        load(tmp_path, content, types=types)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_random_tables_from_the_csv_module_come_back(tmp_path, delimiter):
    rng = random.Random(delimiter)
    pieces = ["word", "two words", "é", ",", ";", "|", '"', "'", " ", "\n", "\r\n", "#", ":", "12", "\\"]
    for _ in range(60):
        names = ["id", "text", "Long name", "note"][: rng.randint(1, 4)]
        cells = (["".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in names] for _ in range(12))
        table = [row for row in cells if "".join(row).strip()][: rng.randint(0, 12)]
        name = "a.tsv" if delimiter == "\t" else "a.csv"
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=delimiter if len(names) > 1 or name == "a.tsv" else ",")
            writer.writerows([names, *table])
        expected = [{name: cell or None for name, cell in zip(names, row, strict=True)} for row in table]
        assert read(tmp_path, name).to_pylist() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_large_file_that_goes_on_in_another_script(tmp_path, encoding):
    texts = ["plain words"] * 200 + ["Доставка задержалась на несколько дней"] * 2000
    assert [row["t"] for row in load(tmp_path, "\n".join(["t", *texts]).encode(encoding))] == texts
