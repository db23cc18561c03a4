"""Types whose values in Arrow are not what a person would read: DuckDB's own, and GeoParquet's."""

import json
import struct

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import JobError
from batchgen.integrations.sql.arguments import read_rows
from batchgen.prompts.cells import rows_of, to_text
from tests.io.support import publish, read

PRINTED = {
    "{'a': 1, 'b': [1.5]}::VARIANT": "{'a': 1, 'b': [1.5]}",
    "INTERVAL '1 year 3 days 2 hours'": "1 year 3 days 02:00:00",
    "union_value(n := 2)::UNION(s VARCHAR, n INT)": "2",
    "'POINT(1 2)'::GEOMETRY": "POINT (1 2)",
    "'POINT(1 2)'::GEOMETRY('OGC:CRS84')": "POINT (1 2)",
    "[INTERVAL 3 DAY]": '["3 days"]',
    "{'n': 1, 'at': 'POINT(1 2)'::GEOMETRY, 'v': 1::VARIANT}": '{"n": 1, "at": "POINT (1 2)", "v": "1"}',
    "['101'::BIT]": '["101"]',
    "MAP {'a': '10:00:00+02'::TIMETZ}": '{"a": "10:00:00+02"}',
}


def shown(table):
    return [to_text(row["x"]) for batch in table.to_batches() for row in rows_of(batch)]


@pytest.mark.parametrize("value", PRINTED)
def test_it_is_shown_as_duckdb_prints_it_and_keeps_its_type(tmp_path, value):
    query = f"SELECT {value} AS x UNION ALL SELECT NULL"
    table = read(tmp_path, {"query": query})
    assert shown(table) == [PRINTED[value], ""]
    for name in ("a.parquet", "a.arrow"):
        publish(tmp_path, name, table)
        assert shown(read(tmp_path, name)) == shown(table), name
    publish(tmp_path, "a.xlsx", table)
    publish(tmp_path, {"database": "a.duckdb", "table": "t"}, table)
    with duckdb.connect(tmp_path / "a.duckdb") as connection:
        stored, given = (
            connection.execute(f"SELECT typeof(x), x::VARCHAR FROM {rows}").fetchall()
            for rows in ("t", f"({query})")
        )
    assert stored == given


def test_the_arguments_of_a_function_in_sql():
    with duckdb.connect() as connection:
        table = connection.sql(f"SELECT {', '.join(list(PRINTED)[:3])}").to_arrow_table()
    assert read_rows(table.columns) == [tuple(PRINTED.values())[:3]]


def test_a_job_shows_and_keeps_them(project):
    columns = [f"{value} AS c{n}" for n, value in enumerate(list(PRINTED)[:4])]
    project.job(
        input={"query": f"SELECT {', '.join(columns)}"}, prompt="{{ c1 }}|{{ c2 }}|{{ c3 }}", samples=2
    )
    project.job(temperature=1, output="out.csv").run()
    row = read(project.folder, "out.csv").to_pylist()[1]
    assert row["said"] == "1 year 3 days 02:00:00|2|POINT (1 2)"
    assert (row["c0"], row["c2"], row["c3"]) == ("{'a': 1, 'b': [1.5]}", "2", "POINT (1 2)")


@pytest.mark.parametrize("value", [value for value in PRINTED if "union" not in value][:3])
def test_a_parquet_file_that_duckdb_wrote(tmp_path, value):
    with duckdb.connect() as connection:
        connection.sql(f"SELECT {value} AS x").write_parquet(str(tmp_path / "a[1].parquet"))
    assert shown(read(tmp_path, "a[1].parquet")) == [PRINTED[value]]


def geoparquet(path, **description):
    column = {"encoding": "WKB", "geometry_types": ["Point"], "bbox": [1, 2, 1, 2]} | description
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    table = pa.table({"text": ["a"], "geometry": [struct.pack("<bIdd", 1, 1, 1, 2)]})
    pq.write_table(table.replace_schema_metadata({"geo": json.dumps(geo)}), path)
    return column


def test_geoparquets_metadata_stays_with_its_column(project):
    crs = {"type": "ProjectedCRS", "name": "Grid", "id": {"authority": "EPSG", "code": 27700}}
    column = geoparquet(project.folder / "in.parquet", crs=crs)
    project.job(keep={"geometry": "place"}, prompt="{{ geometry }}").run()
    assert project.column("said") == ["POINT (1 2)"]
    geo = json.loads(pq.read_metadata(project.output).metadata[b"geo"])
    assert geo == {"version": "1.1.0", "primary_column": "place", "columns": {"place": column}}
    project.job(keep=["text"]).run()
    assert b"geo" not in pq.read_metadata(project.output).metadata


def test_geoparquets_metadata_is_true_of_all_the_files(tmp_path):
    geoparquet(tmp_path / "in1.parquet", covering={"bbox": {"xmin": ["box", "xmin"]}})
    geoparquet(tmp_path / "in2.parquet", geometry_types=["Polygon"])
    publish(tmp_path, "out.parquet", read(tmp_path, "in*.parquet"))
    geo = json.loads(pq.read_metadata(tmp_path / "out.parquet").metadata[b"geo"])
    assert geo["columns"] == {"geometry": {"encoding": "WKB", "geometry_types": []}}
    geoparquet(tmp_path / "in3.parquet", crs=None)
    with pytest.raises(JobError, match="different coordinate systems in .*in1.parquet and .*in3.parquet"):
        read(tmp_path, "in*.parquet")
