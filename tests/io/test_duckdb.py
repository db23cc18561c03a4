import signal
import threading

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import JobError, Unfinished
from batchgen.io.sources.opening import source_stamp
from batchgen.io.specs import InputSpec
from tests.io.support import awkward_table, publish, read, sink, source, start, whole

REVIEWS = {"database": "shop.duckdb", "table": "reviews"}
MERGE = REVIEWS | {"mode": "merge"}


@pytest.fixture
def sql(tmp_path):
    def run(statement):
        with duckdb.connect(tmp_path / "shop.duckdb") as connection:
            return connection.execute(statement).fetchall()

    run("""
        CREATE TABLE reviews (id INT PRIMARY KEY, text VARCHAR CHECK (text <> 'bad'), stars INT DEFAULT 3);
        INSERT INTO reviews VALUES (1, 'loud', 5), (2, 'it''s fine', 4)""")
    return run


def test_a_table_is_a_snapshot_and_another_process_can_write_at_once(tmp_path, sql):
    opened, target = source(tmp_path, REVIEWS), sink(tmp_path, REVIEWS | {"table": "answers"})

    def batches():
        code = "import duckdb; duckdb.connect(args[0]).execute('DELETE FROM reviews')"
        writer = start(code, tmp_path / "shop.duckdb")
        assert writer.communicate() and writer.returncode == 0
        yield from opened.batches(opened.schema.names)

    with target.lock():
        target.check(opened.schema)
        target.publish(opened.schema, batches(), {})
    assert sql("FROM answers") == [(1, "loud", 5), (2, "it's fine", 4)] and sql("FROM reviews") == []


def test_a_database_that_another_process_holds_is_exit_75(tmp_path, sql, monkeypatch):
    monkeypatch.setattr("batchgen.io.duck.BUSY_SECONDS", 0)
    table = pa.table({"id": [1]})
    code = "import duckdb; held = duckdb.connect(args[0]); print('open'); input()"
    with start(code, tmp_path / "shop.duckdb") as holder:
        assert holder.stdout.readline() == "open\n"
        for attempt in (
            lambda: source(tmp_path, REVIEWS),
            lambda: sink(tmp_path, REVIEWS).publish(table.schema, table.to_batches(), {}),
        ):
            with pytest.raises(Unfinished, match=f"PID {holder.pid}"):
                attempt()
        holder.kill()


def test_a_database_that_the_calling_program_has_open(tmp_path, sql):
    with duckdb.connect(tmp_path / "shop.duckdb") as own:
        publish(tmp_path, REVIEWS | {"table": "copy"}, read(tmp_path, REVIEWS))
        assert own.execute("SELECT count(*) FROM copy").fetchall() == [(2,)]


def test_parameters_are_bound_and_never_pasted(tmp_path, sql):
    spec = {"database": "shop.duckdb", "query": "SELECT id, '$text' AS same FROM reviews WHERE text = $text;"}
    found = read(tmp_path, spec, params={"text": "it's fine", "unused": 1})
    assert found.to_pylist() == [{"id": 2, "same": "$text"}]
    assert read(tmp_path, spec, params={"text": "' OR '1' = '1"}).shape == (0, 2)


def test_a_query_finds_files_from_the_jobs_folder_and_may_set_things_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"n": [7]}), tmp_path / "a.parquet")
    base = tmp_path / "a, b"
    base.mkdir()
    pq.write_table(pa.table({"n": range(10_000)}), base / "a.parquet")
    query = (
        "SET VARIABLE v = 5; SELECT n, n FROM 'a.parquet' WHERE n > getvariable('v') ORDER BY 1 DESC -- end"
    )
    assert read(base, {"query": query}, limit=2).to_pydict() == {"n": [9999, 9998], "n_2": [9999, 9998]}


def test_a_query_gives_the_same_rows_each_time(tmp_path):
    opened = source(tmp_path, {"query": "SELECT random() AS r FROM range(5000)"})
    assert whole(opened).equals(whole(opened))
    assert sum(batch.num_rows for batch in opened.batches([])) == 5000


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (REVIEWS | {"table": "review"}, "no table 'review'. It has: reviews"),
        (REVIEWS | {"table": "a.b.c"}, "NAME or SCHEMA.NAME"),
        (REVIEWS | {"database": "shops.duckdb"}, "Did you mean shop.duckdb"),
        (REVIEWS | {"database": "junk.duckdb"}, "Cannot open .* as a DuckDB database"),
        ({"database": "shop.duckdb", "query": "DELETE FROM reviews"}, "read-only"),
        ({"query": "SELECT $day"}, r"\$day, which has no value. Pass --param day="),
        ({"query": "SELEC 1"}, "syntax error"),
        ({"query": "SET threads = 1"}, "End it with a SELECT"),
        ({"query": "SELECT if(range < 900000, '1', 'x')::INT FROM range(1000000)"}, "Could not convert"),
    ],
)
def test_a_wrong_input_says_what_to_change(tmp_path, sql, spec, message):
    (tmp_path / "junk.duckdb").write_text("not a database")
    with pytest.raises(JobError, match=message):
        source(tmp_path, spec)
    assert len(sql("FROM reviews")) == 2 and not (tmp_path / "shops.duckdb").exists()


def test_duckdb_downloads_nothing_and_spills_only_into_scratch(tmp_path, sql):
    query = (
        "SELECT current_setting('autoinstall_known_extensions') AS a, current_setting('temp_directory') AS t"
    )
    for spec in ({"query": query}, {"query": query, "database": "shop.duckdb"}):
        [row] = read(tmp_path, spec).to_pylist()
        assert row["a"] is False and row["t"].startswith(str(tmp_path / ".scratch"))


@pytest.mark.parametrize(
    "columns", ["count(DISTINCT range % 7)", "range WHERE range < 500000 OR hash(range) = 1"]
)
def test_an_interrupt_stops_an_endless_query_and_arrives_unchanged(tmp_path, columns):
    class Terminated(KeyboardInterrupt):
        pass

    def terminate(*_):
        raise Terminated

    previous = signal.signal(signal.SIGUSR1, terminate)
    timer = threading.Timer(0.4, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        with pytest.raises(Terminated):
            source(tmp_path, {"query": f"FROM range(100000000000000) SELECT {columns}"})
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
    assert not list((tmp_path / ".scratch").iterdir())


def test_the_stamp_is_known_only_for_a_stored_table(tmp_path, sql):
    def stamp(spec):
        return source_stamp(InputSpec(**spec), base=tmp_path, params={})

    sql("CREATE VIEW latest AS FROM reviews")
    first = stamp(REVIEWS)
    assert first is not None and stamp(REVIEWS) == first
    sql("UPDATE reviews SET stars = 1")
    assert stamp(REVIEWS) != first
    assert stamp(REVIEWS | {"table": "latest"}) is None and stamp({"query": "SELECT 1"}) is None


def test_duckdbs_own_types_survive_the_trip(tmp_path, sql):
    sql("""
        CREATE TABLE odd AS SELECT '007' AS id, uuid() AS u, [uuid()] AS us, '{"a": 1}'::JSON AS j,
            'b'::ENUM('a', 'b') AS e, 12345678901234567890123::HUGEINT AS h, '10:00:00+02'::TIMETZ AS t,
            '101'::BIT AS b, 5::BIGNUM AS n, 1.10::DECIMAL(9, 2) AS d, now() AS seen, INTERVAL 3 MONTH AS i,
            '2024-01-01 00:00:00.123456789'::TIMESTAMP_NS AS ns, {'a': [1, NULL], 'm': MAP {1: 'x'}} AS s,
            md5_number('a') AS hashed, [1, 2]::INT[2] AS pair, 'infinity'::DATE AS never""")
    table = read(tmp_path, REVIEWS | {"table": "odd"})
    assert table["seen"].type == pa.timestamp("us", "UTC")
    publish(tmp_path, REVIEWS | {"table": 'new schema."a.b"'}, table)
    for query in ("DESCRIBE {}", "SELECT COLUMNS(*)::VARCHAR FROM {}"):
        assert sql(query.format('"new schema"."a.b"')) == sql(query.format("odd"))


def test_uuid_and_json_columns_keep_their_types_in_files(tmp_path):
    text = "123e4567-e89b-12d3-a456-426614174000"
    table = read(tmp_path, {"query": "SELECT $u::UUID AS u, '[1]'::JSON AS j"}, params={"u": text})
    publish(tmp_path, "a.parquet", table)
    publish(tmp_path, "a.csv", table)
    back = read(
        tmp_path, {"query": "SELECT u::VARCHAR AS u, typeof(u) AS a, typeof(j) AS b FROM 'a.parquet'"}
    )
    assert back.to_pylist() == [{"u": text, "a": "UUID", "b": "JSON"}]
    assert (tmp_path / "a.csv").read_text() == f"u,j\n{text},[1]\n"


def test_arrow_types_in_a_table(tmp_path):
    table = awkward_table().drop_columns(["huge", "wait"])
    publish(tmp_path, REVIEWS, table)
    assert read(tmp_path, REVIEWS).to_pylist() == table.to_pylist()
    publish(tmp_path, REVIEWS, table.slice(0, 0))
    assert read(tmp_path, REVIEWS).schema.field("price").type == pa.decimal128(30, 2)


def test_names_and_noted_types_stay_text(tmp_path, sql):
    noted = {"duckdb.type": "INT) AS x FROM reviews; DROP TABLE reviews; --"}
    table = pa.table(
        [[1]], schema=pa.schema([pa.field('a"; DROP TABLE reviews; --', pa.int64(), metadata=noted)])
    )
    spec = REVIEWS | {"table": "x'; DROP TABLE reviews; --"}
    publish(tmp_path, spec, table)
    assert read(tmp_path, spec).equals(table) and len(sql("FROM reviews")) == 2


def test_merge_updates_inserts_adds_columns_and_leaves_the_rest(tmp_path, sql):
    sql("COMMENT ON TABLE reviews IS 'Ours'")
    publish(tmp_path, MERGE, pa.table({"ID": [2, 3], "mood": ["calm", "new"]}), {"run": 1}, key="ID")
    target = publish(tmp_path, MERGE, pa.table({"id": [3], "mood": ["newer"]}), {"run": 2}, key="id")
    assert sql("FROM reviews ORDER BY id") == [
        (1, "loud", 5, None),
        (2, "it's fine", 4, "calm"),
        (3, None, 3, "newer"),
    ]
    assert sql("SELECT comment FROM duckdb_tables()") == [('Ours\nbatchgen: {"run": 2}',)]
    assert target.metadata() == {"run": 2}


def test_merge_creates_the_table_and_repeats_no_row(tmp_path, sql):
    table = pa.table({"id": ["007", None], "place": [{"tags": ["a"]}, None], "_filled": [None, ["x"]]})
    for _ in range(2):
        publish(tmp_path, MERGE | {"table": "answers"}, table, key="id")
    assert sql("FROM answers ORDER BY id") == [("007", {"tags": ["a"]}, None), (None, None, ["x"])]


def test_a_merge_that_the_table_refuses_changes_nothing(tmp_path, sql):
    before = sql("FROM reviews")
    with pytest.raises(JobError, match="is unchanged.*CHECK"):
        publish(tmp_path, MERGE, pa.table({"id": [1, 2], "text": ["ok", "bad"], "new": [1, 2]}), key="id")
    assert sql("FROM reviews") == before


@pytest.mark.parametrize(
    ("spec", "columns", "key", "message"),
    [
        (MERGE, {"id": ["007"], "a": [1]}, "id", "'id' is INTEGER in .* but the job gives VARCHAR"),
        (MERGE, {"id": [1], "stars": [4.5]}, "id", "'stars' is INTEGER"),
        (MERGE, {"code": [1], "a": [1]}, "code", "no column 'code' to merge on"),
        (MERGE, {"id": [1]}, None, "set `key`"),
        (REVIEWS, {"id": [1], "ID": [1]}, None, "'id' and 'ID' for one column"),
        (REVIEWS | {"table": "latest"}, {"id": [1]}, None, "is a view"),
    ],
)
def test_a_wrong_output_fails_the_check(tmp_path, sql, spec, columns, key, message):
    sql("CREATE VIEW latest AS FROM reviews")
    with pytest.raises(JobError, match=message):
        sink(tmp_path, spec, key=key).check(pa.table(columns).schema)


def test_the_outputs_stamp_follows_its_own_table_only(tmp_path, sql):
    target = publish(tmp_path, REVIEWS | {"table": "answers"}, pa.table({"id": [1, 2]}))
    first = target.stamp()
    sql("DELETE FROM reviews")
    assert target.stamp() == first
    sql("UPDATE answers SET id = 3 WHERE id = 2")
    assert target.stamp() not in (first, None)
    sql("DROP TABLE answers")
    assert target.stamp() is None


@pytest.mark.parametrize("mode", ["replace", "merge"])
def test_a_kill_before_the_commit_keeps_the_previous_table(tmp_path, sql, mode):
    code = """
        import os
        from batchgen.io.duck import Session
        run = Session.run
        Session.run = lambda db, sql, *a: os.kill(os.getpid(), 9) if sql == "COMMIT" else run(db, sql, *a)
        spec = {"database": "shop.duckdb", "table": "reviews", "mode": args[1]}
        publish(Path(args[0]), spec, pa.table({"id": range(200_000), "new": range(200_000)}), key="id")
    """
    before = sql("FROM reviews")
    killed = start(code, tmp_path, mode)
    assert killed.communicate() and killed.returncode == -9
    assert read(tmp_path, REVIEWS).shape == (2, 3) and sql("FROM reviews") == before


@pytest.mark.parametrize("ending", ["; -- all of them", " -- a; b", ";\n-- é\n;\n/* end */"])
def test_a_query_may_end_with_a_comment(tmp_path, ending):
    assert read(tmp_path, {"query": f"SELECT 'é; -- é' AS a{ending}"}).to_pylist() == [{"a": "é; -- é"}]


def test_a_table_that_a_foreign_key_refers_to_is_merged_or_refused_at_once(tmp_path, sql):
    sql("CREATE TABLE likes (review INT REFERENCES reviews (id)); INSERT INTO likes VALUES (1)")
    publish(tmp_path, MERGE, pa.table({"id": [1], "mood": ["calm"], "place": [{"a": 1}]}), key="id")
    assert sql("SELECT mood FROM reviews ORDER BY id") == [("calm",), (None,)]
    sql("CREATE INDEX by_mood ON reviews (mood)")
    for spec, columns, message in [
        (MERGE, {"_filled": [["a"]]}, "cannot update its column '_filled'"),
        (MERGE, {"mood": ["a"]}, "cannot update its column 'mood'"),
        (REVIEWS, {}, "cannot be replaced"),
    ]:
        with pytest.raises(JobError, match=f"foreign key of .*likes.*{message}"):
            sink(tmp_path, spec, key="id").check(pa.table({"id": [1]} | columns).schema)


def test_replacing_a_table_warns_of_the_keys_and_indexes_that_go(tmp_path, sql, caplog):
    sql("CREATE INDEX by_stars ON reviews (stars)")
    publish(tmp_path, REVIEWS, pa.table({"id": [1]}))
    assert "PRIMARY KEY(id); the index by_stars" in caplog.text
    caplog.clear()
    publish(tmp_path, REVIEWS, pa.table({"id": [1]}))
    assert not caplog.text


def test_a_new_file_has_the_oldest_format_that_holds_its_types(tmp_path, sql):
    variant = read(tmp_path, {"query": "SELECT 1::VARIANT AS v"})
    for name, table, version in [("old", pa.table({"id": [1]}), "v1.0.0"), ("late", variant, "v1.5.0")]:
        publish(tmp_path, {"database": f"{name}.duckdb", "table": "t"}, table)
        tags = "SELECT tags FROM duckdb_databases() WHERE database_name = 'a'"
        query = f"ATTACH '{tmp_path / name}.duckdb' AS a; {tags}"
        assert sql(query)[0][0]["storage_version"].startswith(version)
    with pytest.raises(JobError, match="'v' is VARIANT, which the older format"):
        sink(tmp_path, {"database": "old.duckdb", "table": "u"}).check(variant.schema)


def test_an_enums_label_is_not_taken_for_a_type(tmp_path, sql):
    arms = read(tmp_path, {"query": "SELECT 'VARIANT'::ENUM('CONTROL', 'VARIANT') AS arm"})
    publish(tmp_path, {"database": "shop.duckdb", "table": "arms"}, arms)
    assert sql("FROM arms") == [("VARIANT",)]


def test_a_table_that_only_refers_to_itself_can_be_replaced(tmp_path, sql):
    sql("CREATE TABLE posts (id INT PRIMARY KEY, parent INT REFERENCES posts (id))")
    publish(tmp_path, {"database": "shop.duckdb", "table": "posts"}, pa.table({"id": [1]}))
    assert sql("FROM posts") == [(1,)]
