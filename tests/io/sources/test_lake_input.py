"""Tables that deltalake and pyiceberg wrote and then changed."""

import json
import shutil
import sys
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
from pyiceberg.typedef import Record

from batchgen.errors import JobError
from batchgen.io.sources.opening import source_stamp
from batchgen.io.specs import InputSpec
from tests.io.support import read, source, whole


def reviews(*ids):
    return pa.table({"id": ids, "text": [f"review {n}" for n in ids], "shop": [f"00{n % 2}" for n in ids]})


class Delta:
    def __init__(self, folder, **configuration):
        self.folder = folder / "lake" / "reviews"
        write_deltalake(self.folder, reviews(1, 2, 3), partition_by="shop", configuration=configuration)
        self.first = 0

    def append(self, rows):
        write_deltalake(self.folder, rows, mode="append")

    def delete(self, condition):
        DeltaTable(self.folder).delete(condition)


class Iceberg:
    def __init__(self, folder):
        self.folder = folder / "lake" / "reviews"
        self.catalog = SqlCatalog("test", uri="sqlite://", warehouse=folder.as_uri())
        self.catalog.create_namespace("lake")
        self.table = self.catalog.create_table("lake.reviews", reviews(1).schema)
        with self.table.update_spec() as update:
            update.add_identity("shop")
        self.append, self.delete = self.table.append, self.table.delete
        self.append(reviews(1, 2, 3))
        self.first = self.table.current_snapshot().snapshot_id


@pytest.fixture(params=[Delta, Iceberg])
def lake(request, tmp_path):
    return request.param(tmp_path)


def rows(table):
    return table.sort_by("id").to_pylist()


def test_the_current_rows_or_those_of_a_version(lake, tmp_path):
    lake.delete("id = 1")
    lake.append(reviews(4))
    assert rows(read(tmp_path, "lake/reviews/")) == rows(reviews(2, 3, 4))
    named = {"path": "lake/reviews", "format": type(lake).__name__.lower(), "version": lake.first}
    assert rows(read(tmp_path, named)) == rows(reviews(1, 2, 3))
    typed = read(tmp_path, {"path": "lake/reviews", "types": {"shop": "integer"}}, limit=2)
    assert (typed.num_rows, typed["shop"].type) == (2, pa.int64())
    lake.delete("id > 0")
    assert read(tmp_path, "lake/reviews").shape == (0, 3)


def test_a_run_keeps_its_snapshot_and_the_stamp_follows_commits(lake, tmp_path):
    def stamp():
        return source_stamp(InputSpec(path="lake/reviews"), base=tmp_path, params={})

    opened, first = source(tmp_path, "lake/reviews"), stamp()
    assert stamp() == first
    lake.append(reviews(4))
    assert stamp() != first and rows(whole(opened)) == rows(reviews(1, 2, 3))


def test_a_run_after_an_append_generates_only_the_new_rows(lake, project):
    project.job(input="lake/reviews", key="id")
    assert project.run().generated == 3
    lake.append(reviews(4, 5))
    lake.delete("id = 2")
    assert project.run().generated == 2
    assert sorted(project.column("said")) == [f"review {n}" for n in (1, 3, 4, 5)]


def test_a_tables_files_are_not_read_around_its_log(lake, tmp_path, caplog):
    part = next(lake.folder.rglob("*.parquet"))
    as_files = {"path": "lake/reviews", "format": "parquet"}
    for spec in (str(part.parent), "lake", "lake/reviews/**/*.parquet", as_files):
        with pytest.raises(JobError, match=f"table {lake.folder} keeps deleted .* Name that folder"):
            source(tmp_path, spec)
    assert read(tmp_path, str(part)).num_rows and "keeps deleted" in caplog.text


def test_a_tables_files_with_no_extension_are_refused_too(tmp_path):
    for part in list(Delta(tmp_path).folder.rglob("*.parquet")):
        part.rename(part.with_name("as-trino-names-them"))
    with pytest.raises(JobError, match="keeps deleted"):
        source(tmp_path, {"path": "lake/reviews/shop=001", "format": "parquet"})


def test_hudi_is_refused(tmp_path):
    (tmp_path / "trips" / ".hoodie").mkdir(parents=True)
    pq.write_table(reviews(1), tmp_path / "trips" / "a.parquet")
    with pytest.raises(JobError, match="cannot read Hudi"):
        source(tmp_path, "trips")


def test_mistakes_say_what_to_change(lake, tmp_path, monkeypatch):
    for options, message in [
        ({"version": 99}, "99"),
        ({"delimiter": ";"}, "`delimiter` does not apply to the .* table"),
        ({"types": {"nope": "int"}}, "`types` names 'nope'"),
        ({"path": "lake/review", "format": "delta"}, "Did you mean reviews"),
    ]:
        with pytest.raises(JobError, match=message):
            source(tmp_path, {"path": "lake/reviews"} | options)
    next(lake.folder.rglob("*.parquet")).unlink()
    with pytest.raises(JobError, match=r"(?s)Cannot read the .* table .*\.parquet"):
        source(tmp_path, "lake/reviews")
    for library in ("deltalake", "pyiceberg"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(JobError, match=r"pip install 'batchgen\[lake\]'"):
        source(tmp_path, "lake/reviews")


@pytest.mark.parametrize(
    "feature", [{"delta.enableDeletionVectors": "true"}, {"delta.columnMapping.mode": "name"}]
)
def test_delta_tables_with_newer_features(tmp_path, feature):
    Delta(tmp_path, **feature).delete("id = 1")
    assert rows(read(tmp_path, "lake/reviews")) == rows(reviews(2, 3))


def commit(folder, *actions):
    log = folder / "_delta_log"
    (log / f"{len(list(log.glob('*.json'))):020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_feature_that_the_library_lacks_is_named(tmp_path):
    features = {"readerFeatures": ["fromTheFuture"], "writerFeatures": ["fromTheFuture"]}
    commit(Delta(tmp_path).folder, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(JobError, match="fromTheFuture"):
        source(tmp_path, "lake/reviews")


def test_sparks_timestamps_in_a_delta_table(tmp_path):
    table = pa.table({"until": [datetime(9999, 12, 31, tzinfo=UTC)]})
    write_deltalake(tmp_path / "t", table.slice(0, 0))
    file = tmp_path / "t" / "spark.parquet"
    pq.write_table(table, file, use_deprecated_int96_timestamps=True, store_schema=False)
    added = {"path": file.name, "size": file.stat().st_size, "modificationTime": 0, "dataChange": True}
    commit(tmp_path / "t", {"add": added | {"partitionValues": {}}})
    assert read(tmp_path, "t").to_pylist() == table.to_pylist()


def test_icebergs_metadata_files(tmp_path):
    lake = Iceberg(tmp_path)
    earlier = lake.table.metadata_location.removeprefix("file://")
    with lake.table.update_schema() as update:
        update.rename_column("text", "body")
    assert read(tmp_path, "lake/reviews").column_names == ["id", "body", "shop"]
    assert rows(read(tmp_path, earlier)) == rows(reviews(1, 2, 3))
    latest = lake.table.metadata_location.removeprefix("file://")
    shutil.copy(earlier, latest.replace(".metadata", "-failed.metadata"))
    with pytest.raises(JobError, match="only the table's catalog knows"):
        source(tmp_path, "lake/reviews")


@pytest.mark.parametrize("kind", [DataFileContent.POSITION_DELETES, DataFileContent.EQUALITY_DELETES])
def test_icebergs_delete_files(tmp_path, monkeypatch, kind):
    lake = Iceberg(tmp_path)
    [task] = lake.table.scan(row_filter="shop = '000'").plan_files()
    file = tmp_path / "deletes.parquet"
    pq.write_table(pa.table({"file_path": [task.file.file_path], "pos": [0]}), file)
    deletes = DataFile.from_args(
        content=kind,
        file_path=str(file),
        file_format=FileFormat.PARQUET,
        partition=Record("000"),
        record_count=1,
        file_size_in_bytes=file.stat().st_size,
    )
    deletes.spec_id = task.file.spec_id
    # pyiceberg writes no delete files, so this one is committed as other engines do.
    monkeypatch.setattr(ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
    with lake.table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
    if kind == DataFileContent.POSITION_DELETES:
        assert rows(read(tmp_path, "lake/reviews")) == rows(reviews(1, 3))
    else:
        with pytest.raises(JobError, match="equality deletes"):
            source(tmp_path, "lake/reviews")
