"""A cell is shown as its own tools print it, or refused."""

import sys
import uuid
from datetime import timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import batchgen
from batchgen import JobError
from batchgen.prompts.cell_types import CannotShow
from batchgen.prompts.cells import rows_of, to_text
from batchgen.prompts.frames import read_frame
from batchgen.prompts.template import RowTemplate
from batchgen.questions import first_rows
from batchgen.questions.field_orders import FieldOrders

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
MONTHS = pd.period_range("2020-01", periods=2, freq="M")
TENSORS = np.float32([[[0.1, 2, 3], [4, 5, 6]]])


def shown(values, template="{{ v }}"):
    table = values if isinstance(values, pa.Table) else read_frame({"v": values}).table
    render = RowTemplate(template, table.schema, {}, None, str, FieldOrders(None)).render
    return [render(row) for batch in table.to_batches() for row in rows_of(batch)]


def extension(values, name, settings=""):
    """As a process reads it that has not imported the type's library."""
    noted = {"ARROW:extension:name": name, "ARROW:extension:metadata": settings}
    return pa.table([values], pa.schema([pa.field("v", values.type, metadata=noted)]))


@pytest.mark.parametrize(
    "values",
    [
        MONTHS,
        *(
            pd.period_range("1969-12-31 23:00", periods=2, freq=each)
            for each in ("Y", "Q-MAR", "W", "2D", "h")
        ),
        pd.Categorical(MONTHS),
        *(pd.interval_range(0, 2, closed=side) for side in ("left", "right", "both", "neither")),
        pd.interval_range(pd.Timestamp("2020-01-01", tz="UTC"), periods=2),
        pd.cut([1, 5], [0, 2.5, 6]),
        pd.Categorical(["b", "a"]),
        pd.to_timedelta([1500, -(10**9)]),
        [uuid.UUID(int=7)],
    ],
    ids=lambda values: str(getattr(values, "dtype", "uuid")),
)
def test_pandas_values_read_as_pandas_prints_them(values):
    series = pd.Series(values).reindex(range(len(values) + 1))
    assert shown(series) == [*map(str, series[:-1]), ""]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (extension(pa.array([600]), "pandas.period", '{"freq": "M"}'), "2020-01"),
        (extension(pa.array([{"left": 0, "right": 1}]), "pandas.interval", '{"closed": "left"}'), "[0, 1)"),
        (extension(pa.array(["10.0.0.1"]), "some.address"), "10.0.0.1"),
        (pa.ListArray.from_arrays([0, 2], pa.array(MONTHS)), '["2020-01", "2020-02"]'),
        (pa.array([0.1], "float32"), "0.1"),
        (pa.array(np.float16([0.1])), "0.1"),
        (pa.array([1e20], "float32"), "1e+20"),
        (pa.array([0.1], "float32").dictionary_encode(), "0.1"),
        (pa.array([{"a": [0.1, None]}], pa.struct({"a": pa.list_(pa.float32())})), '{"a": [0.1, null]}'),
        (pa.array([[(0.1, 0.2)]], pa.map_(pa.float32(), pa.float32())), '{"0.1": 0.2}'),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS), "[[0.1, 2.0, 3.0], [4.0, 5.0, 6.0]]"),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS.transpose(0, 2, 1)),
            "[[0.1, 4.0], [2.0, 5.0], [3.0, 6.0]]",
        ),
        (list(TENSORS), "[[0.1, 2.0, 3.0], [4.0, 5.0, 6.0]]"),
        (pa.array([Decimal(0)], pa.decimal128(18, 8)), "0.00000000"),
        (pa.array([2**62], pa.duration("s")).dictionary_encode(), f"{2**62} seconds"),
        (pa.array([[("a", 2**62)]], pa.map_(pa.string(), pa.duration("s"))), f'{{"a": "{2**62} seconds"}}'),
        # The rest are part of stored keys as they are.
        (pa.array([0.10000000149011612]), "0.10000000149011612"),
        (pa.array([123456792.0], "float32"), "123456792.0"),
        (pa.array(np.float16([65504])), "65504.0"),
        (pa.array([float("inf")], "float32"), "inf"),
        (pa.array([Decimal("0.50")]), "0.50"),
        (pa.array([timedelta(days=1, hours=2)]), "1 day, 2:00:00"),
        (pa.ExtensionArray.from_storage(pa.bool8(), pa.array([2], "int8")), "True"),
        (pa.array(['{"a":1}'], pa.json_()), '{"a":1}'),
        (pa.array(["café\t\x1b[1mbold\x01".encode()]), "café\t\x1b[1mbold\x01"),
        (pa.array([b"caf\xe9"]).view(pa.string()), "caf\ufffd"),
    ],
)
def test_how_a_type_is_printed(values, expected):
    assert shown(values) == [expected]


def test_a_period_in_a_file_and_the_parts_of_such_values(project):
    pd.DataFrame({"text": MONTHS, "band": pd.interval_range(3, 5)}).to_parquet(project.folder / "in.parquet")
    project.job(prompt="{{ text }} {{ text.year }} {{ band }} {{ band.left }}").run()
    assert project.column("said") == ["2020-01 2020 (3, 4] 3", "2020-02 2020 (4, 5] 4"]


def test_raw_numbers_are_never_shown_for_a_value(monkeypatch):
    with pytest.raises(CannotShow, match="`v` holds the raw numbers of the type `some.code`"):
        shown(extension(pa.array([7]), "some.code"))
    with pytest.raises(CannotShow, match="cannot be read"):
        shown(extension(pa.array([7]), "pandas.period", '{"freq": "fortnights"}'))
    table = extension(pa.array([600]), "pandas.period", '{"freq": "M"}')
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(CannotShow, match="pip install pandas"):
        shown(table)


@pytest.mark.parametrize("data", [PNG, b"caf\xe9", "text".encode("utf-16-le"), b"\x01\x02\x03"])
@pytest.mark.parametrize(
    "template",
    [
        *("v", "v ~ ''", "v | upper", "v | truncate(3, leeway=0)", "v[:2]", "v | tojson", "[v]", "row"),
        *("fields(v)", "'a' + v", "v | default('')", "'%s' % v", "v | join", "v.decode()"),
    ],
)
def test_bytes_that_are_not_text_reach_a_prompt_in_no_way(data, template):
    with pytest.raises(CannotShow, match=r"`v` holds bytes.*image\(v\)"):
        shown([data], f"{{{{ {template} }}}}")


def test_what_lies_beside_such_bytes_can_be_printed():
    template = "{{ v.path }} {{ v.bytes | length }} {% if v.bytes %}has a picture{% endif %}"
    assert shown([{"bytes": PNG, "path": "a.png"}], template) == ["a.png 16 has a picture"]
    assert to_text(b"\x89P") == shown([b"\x89P", 3])[0] == "b'\\x89P'"


@pytest.mark.parametrize("type_", [pa.binary(), pa.binary(len(PNG)), pa.dictionary(pa.int8(), pa.binary())])
def test_a_column_of_pictures_is_refused_before_any_work(project, type_):
    project.job(prompt="What is {{ photo }}?").rows(photo=pa.array([None, PNG], type_))
    for attempt in (project.run, lambda: batchgen.plan(project.file)):
        with pytest.raises(JobError, match=r"prompt: in row 2, `photo` holds bytes.*picture.*image\(photo\)"):
            attempt()
    assert project.engine.starts == 0


def test_a_later_one_fails_its_row_alone(project, monkeypatch):
    monkeypatch.setattr(first_rows, "FIRST_ROWS", 1)
    project.rows(text=[b"words", PNG]).run()
    assert project.column("said") == ["words", None] and "image(text)" in project.column("_error")[1]
    with duckdb.connect() as con:
        batchgen.register(con, "f", project.file)
        [(error,)] = con.execute("SELECT f(?)._error", [PNG]).fetchall()
    assert error == project.column("_error")[1]


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"system": "Judge {{ text }}."}, "`system` is sent as written, so {{ text }} is not filled in"),
        ({"system": "{% if params.x %}Be brief.{% endif %}"}, "so {% if params.x %} is not filled in"),
        ({"schema": None, "choices": ["{{params.a}}", "b"]}, "so {{params.a}} in it is not filled in"),
        ({"system": 'Reply as {"a": {"b": 1}} or {{"a": 1}}.'}, None),
    ],
)
def test_a_placeholder_outside_a_template_gets_a_warning(project, caplog, keys, warning):
    project.job(**keys).rows(["a"]).run()
    assert warning in caplog.text if warning else not caplog.text
