import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.io.locks import exclusive
from batchgen.store import segments
from batchgen.store.answers import MERGE_AT, AnswerStore, StoredAnswer
from batchgen.store.worksheet import Worksheet
from tests.io.support import add_slots, answer, key, rows, start


@pytest.fixture
def store(tmp_path):
    return AnswerStore(tmp_path / "state")


def files(store):
    return sorted((store.folder / "answers").iterdir())


def texts(store, prompts):
    found = AnswerStore(store.folder).lookup([key(prompt) for prompt in prompts])
    return [found[key(prompt)].text if key(prompt) in found else None for prompt in prompts]


def test_reading_creates_nothing(store):
    store.verify()
    store.compact()
    assert (store.lookup([key("a")]), store.stats().answers, store.read_note("x", dict)) == ({}, 0, None)
    assert not store.folder.exists()


def test_every_field_comes_back(store):
    full = answer(
        "a", "é\0", status="truncated", error="cut", filled=("x", "y"), thinking="so", transient=True
    )
    store.add([full])
    assert AnswerStore(store.folder).lookup([key("a"), key("b")]) == {key("a"): full}


def test_the_later_answer_wins_even_if_the_clock_went_back(store, monkeypatch):
    store.add([answer("a", "first")])
    monkeypatch.setattr("time.time_ns", lambda: 5)
    store.add([answer("a", "second"), answer("a", "third")])
    assert texts(store, ["a"]) == ["third"]


def test_a_store_of_format_1_still_opens(tmp_path):
    """The fixture stands for the stores that users have. It is never regenerated."""
    shutil.copytree(Path(__file__).parent / "store-format-1", tmp_path / "state")
    store = AnswerStore(tmp_path / "state")
    store.verify()
    assert store.lookup([key(text) for text in ("plain", "replaced", "closed", "lasting", "passing")]) == {
        key("plain"): StoredAnswer(key("plain"), "ok", '{"name": "Café Zoë"}', None, (), None),
        key("replaced"): StoredAnswer(key("replaced"), "ok", "second", None, (), None),
        key("closed"): StoredAnswer(key("closed"), "truncated", '{"n": 0}', "max_tokens", ("n",), "Hm."),
        key("lasting"): StoredAnswer(key("lasting"), "error", None, "too long", (), None),
        key("passing"): StoredAnswer(key("passing"), "error", None, "out of memory", (), None, True),
    }
    assert store.read_note("model a/b", dict) == {"revision": "abc"}
    with Worksheet(tmp_path) as sheet:
        add_slots(sheet, ["plain", "passing", "replaced"])
        assert sheet.prepare(store, fresh=False, retry_errors=False).pending == 1
        store.add([answer("passing")])
        assert [row["text"] for row in rows(sheet.answers(store))][1:] == ["PASSING", "second"]


def test_a_newer_format_is_refused_and_left_alone(store):
    store.add([answer("a")])
    before = files(store)
    (store.folder / "format.json").write_text(json.dumps({"format": 2, "batchgen": "9.1"}))
    with pytest.raises(JobError, match="format 2, written by batchgen 9.1.*Upgrade"):
        AnswerStore(store.folder)
    with pytest.raises(JobError, match="format 2"):
        store.add([answer("b")])
    assert files(store) == before


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"B", b"C")]
)
def test_a_damaged_segment_is_set_aside_with_a_warning(store, caplog, damage):
    store.add([answer("a")])
    store.add([answer("b")])
    broken = files(store)[1]
    broken.write_bytes(damage(broken.read_bytes()))
    assert texts(store, ["a", "b"]) == ["A", None]
    assert broken.exists()
    store.verify()
    assert (store.folder / "damaged" / broken.name).exists() and not broken.exists()
    assert "damaged" in caplog.text and broken.name in caplog.text


def test_compaction_merges_and_keeps_the_latest(store):
    for number in range(MERGE_AT - 1):
        store.add([answer(f"p{number}"), answer("again", str(number))])
    store.compact()
    assert store.stats().segments == MERGE_AT - 1
    store.add([answer("again", "last")])
    assert store.lookup([key("p0")])
    store.compact()
    assert (store.stats().segments, store.stats().answers) == (1, MERGE_AT)
    assert pq.read_metadata(files(store)[0]).num_rows == MERGE_AT
    assert texts(store, ["p0", "p6", "again"]) == ["P0", "P6", "last"]
    assert store.lookup([key("again")])[key("again")].text == "last"


def test_compaction_carries_columns_that_a_later_release_added(store):
    for number in range(MERGE_AT):
        store.add([answer(f"p{number}")])
    table = pq.read_table(files(store)[0]).append_column("later", pa.array([0.5]))
    files(store)[0].unlink()
    segments.write_segment(store.folder / "answers", 1, table.schema, table.to_batches())
    store.compact()
    assert pq.read_table(files(store)[0])["later"].drop_null().to_pylist() == [0.5]


def test_a_reader_starts_again_when_another_process_compacts(store):
    for number in range(MERGE_AT):
        store.add([answer(f"p{number}")])

    def count(found):
        AnswerStore(store.folder).compact()
        return len(found), sum(segment.count() for segment in found)

    assert store.read(count) == (1, MERGE_AT)


def test_maintenance_waits_its_turn(store, tmp_path):
    for number in range(MERGE_AT):
        store.add([answer(f"p{number}")])
    with exclusive(store.folder / "maintenance.lock", "it"), Worksheet(tmp_path) as sheet:
        store.compact()
        with pytest.raises(Unfinished, match=f"process {os.getpid()}"):
            sheet.drop_unused(store)
    assert store.stats().segments == MERGE_AT


def test_processes_add_and_compact_at_once(store):
    code = """
        from batchgen.store.answers import AnswerStore
        store = AnswerStore(Path(args[0]))
        for number in range(30):
            store.add([answer(f"{args[1]} {number}")])
            store.compact()
    """
    writers = [start(code, store.folder, name) for name in "ab"]
    assert [writer.communicate() and writer.returncode for writer in writers] == [0, 0]
    prompts = [f"{name} {number}" for name in "ab" for number in range(30)]
    assert texts(store, prompts) == [prompt.upper() for prompt in prompts]


@pytest.mark.parametrize("moment", ["replace", "unlink"])
def test_a_kill_during_compaction_loses_nothing(store, moment):
    prompts = [f"p{number}" for number in range(MERGE_AT)]
    for prompt in prompts:
        store.add([answer(prompt), answer("again", prompt)])
    code = """
        import os
        from batchgen.store.answers import AnswerStore
        setattr(Path, args[1], lambda *_, **__: os.kill(os.getpid(), 9))
        AnswerStore(Path(args[0])).compact()
    """
    killed = start(code, store.folder, moment)
    assert killed.communicate() and killed.returncode == -9
    for leftover in (store.folder / "answers").glob(".*"):
        os.utime(leftover, (0, 0))
    store.compact()
    assert texts(store, [*prompts, "again"]) == [*map(str.upper, prompts), prompts[-1]]
    assert len(files(store)) == 1


def test_a_full_disk_is_named_and_loses_nothing(store):
    store.add([answer("a")])
    code = """
        import os, resource
        from batchgen.errors import BatchgenError
        from batchgen.store.answers import AnswerStore
        from batchgen.store.worksheet import Worksheet
        store = AnswerStore(Path(args[0]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        noise = os.urandom(100_000).hex()
        with store.scratch() as scratch, Worksheet(scratch) as sheet:
            add_slots(sheet, [noise])
            for attempt in (lambda: store.add([answer("b", noise)]), lambda: sheet.unused(store)):
                try:
                    attempt()
                except BatchgenError as error:
                    print(error.exit_code, error)
    """
    lines = start(code, store.folder).communicate()[0].splitlines()
    assert len(lines) == 2
    assert all(line.startswith("1 Cannot write") and "Free some space" in line for line in lines)
    assert len(files(store)) == 1 and texts(store, ["a", "b"]) == ["A", None]


def test_a_file_in_the_states_place_is_named(store):
    store.folder.write_text("mine")
    with pytest.raises(BatchgenError, match="a file stands where a folder is needed"):
        store.add([answer("a")])


def test_a_dead_runs_scratch_is_swept_and_a_live_ones_is_not(store):
    code = """
        from batchgen.store.answers import AnswerStore
        with AnswerStore(Path(args[0])).scratch() as folder:
            print(folder)
            input()
    """
    with start(code, store.folder) as other:
        theirs = Path(other.stdout.readline().strip())
        with store.scratch():
            assert theirs.is_dir()
        other.kill()
    with store.scratch():
        assert not theirs.exists()
    assert not list((store.folder / "scratch").iterdir())
