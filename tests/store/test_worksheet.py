import random

import pytest

from batchgen.errors import BatchgenError
from batchgen.io.batches import BATCH_BYTES
from batchgen.store import sorting
from batchgen.store.answers import AnswerStore, StoredAnswer
from batchgen.store.worksheet import Counts, Slot, Worksheet
from tests.io.support import add_slots, answer, key, rows, start


@pytest.fixture
def store(tmp_path):
    return AnswerStore(tmp_path / "state")


@pytest.fixture
def sheet(tmp_path):
    with Worksheet(tmp_path / "scratch") as sheet:
        yield sheet
    assert not list((tmp_path / "scratch").iterdir())


def prepare(sheet, store, prompts, *, fresh=False, retry_errors=False):
    add_slots(sheet, prompts)
    return sheet.prepare(store, fresh=fresh, retry_errors=retry_errors)


def test_only_new_prompts_are_pending_once_each_and_sorted(sheet, store):
    store.add([answer("known")])
    counts = prepare(sheet, store, ["pear", "known", None, "apple", "pear", "known"])
    assert counts == Counts(slots=6, keyed=5, distinct=3, pending=2, stored=2)
    assert [(row["text"], row["slots"]) for row in rows(sheet.pending())] == [("apple", 1), ("pear", 2)]
    assert [row["text"] for row in rows(sheet.distinct())] == ["apple", "known", "pear"]

    store.add([answer("pear", filled=("a",), thinking="hm"), answer("apple")])
    answers = rows(sheet.answers(store))
    assert [row["text"] for row in answers] == ["PEAR", "KNOWN", None, "APPLE", "PEAR", "KNOWN"]
    assert [row["new"] for row in answers] == [True, False, False, True, True, False]
    assert (answers[0]["filled"], answers[0]["thinking"]) == (["a"], "hm")
    assert (answers[2]["status"], answers[2]["error"], answers[2]["filled"]) == ("skipped", "NULL input", [])


@pytest.mark.parametrize(
    ("options", "pending"),
    [
        ({}, ["passing"]),
        ({"retry_errors": True}, ["lasting", "passing"]),
        ({"fresh": True}, ["fine", "lasting", "mended", "passing"]),
    ],
)
def test_which_failures_are_tried_again(sheet, store, options, pending):
    failed = {"status": "error", "error": "no"}
    store.add([answer("fine"), answer("lasting", **failed), answer("passing", **failed, transient=True)])
    store.add([answer("mended", **failed, transient=True)])
    store.add([answer("mended")])
    prepare(sheet, store, ["fine", "lasting", "passing", "mended"], **options)
    assert [row["text"] for row in rows(sheet.pending())] == pending


def test_a_cut_input_marks_its_own_row_but_does_not_hide_a_failure(sheet, store):
    for text in "ab":
        sheet.add(Slot(key(text), 0, 0, text, "truncated", "cut"))
    prepare(sheet, store, ["a"])
    store.add([answer("a"), answer("b", status="error", error="bad")])
    outcomes = [(row["status"], row["error"]) for row in rows(sheet.answers(store))]
    assert outcomes == [("truncated", "cut"), ("error", "bad"), ("ok", None)]


@pytest.mark.parametrize("prompts", [[], [None, None]])
def test_nothing_to_answer(sheet, store, prompts):
    assert prepare(sheet, store, prompts) == Counts(len(prompts), 0, 0, 0, 0)
    assert rows(sheet.pending()) == []
    assert [row["status"] for row in rows(sheet.answers(store))] == ["skipped"] * len(prompts)
    assert sheet.drop_unused(store) == 0


def test_keys_that_differ_only_in_zero_bytes_stay_apart(sheet, store):
    keys = [bytes(16), bytes(15) + b"\1", b"\1" + bytes(15), b"\1" + bytes(14) + b"\1", b"\xff" * 16]
    for each in keys:
        sheet.add(Slot(each, 0, 0, "same"))
    assert sheet.prepare(store, fresh=False, retry_errors=False).pending == 5
    store.add(
        [StoredAnswer(row["key"], "ok", row["key"].hex(), None, (), None) for row in rows(sheet.pending())]
    )
    assert [row["text"] for row in rows(sheet.answers(store))] == [each.hex() for each in keys]


def test_a_missing_answer_is_an_error_and_not_a_null_row(sheet, store):
    prepare(sheet, store, ["a", "b"])
    store.add([answer("a")])
    with pytest.raises(BatchgenError, match="1 answers are missing"):
        rows(sheet.answers(store))


def test_gc_drops_unused_and_replaced_answers(sheet, store):
    store.add([answer("kept", "old"), answer("gone")])
    store.add([answer("gone")])
    store.add([answer("kept", "new"), answer("also")])
    add_slots(sheet, ["kept", "also", "never asked"])
    assert (sheet.unused(store), store.stats().answers) == (1, 3)
    assert sheet.drop_unused(store) == 1
    assert (store.stats().answers, store.stats().segments) == (2, 1)
    assert store.lookup([key("kept"), key("gone")]) == {key("kept"): answer("kept", "new")}


@pytest.mark.parametrize("seed", range(4))
def test_spilling_gives_what_a_dictionary_would(sheet, store, monkeypatch, seed):
    for name, value in {"RUN_ROWS": 150, "MAX_RUNS": 4, "_ROWS": 16}.items():
        monkeypatch.setattr(sorting, name, value)
    rng = random.Random(seed)
    texts = ["".join(rng.choices("ab é\U0001f600\uffff", k=rng.randint(0, 7))) for _ in range(1500)]
    prompts = rng.choices([*texts, *[None] * 50], k=2500)
    stored = {}
    for round_ in range(12):
        some = {text: f"{text} {round_}" for text in rng.sample(texts, 60)}
        store.add([answer(*pair) for pair in some.items()])
        stored |= some
    for first in range(0, len(prompts), 100):
        add_slots(sheet, prompts[first : first + 100])
    sheet.prepare(store, fresh=False, retry_errors=False)
    pending = [row["text"] for row in rows(sheet.pending())]
    assert pending == sorted(set(prompts) - set(stored) - {None})
    for first in range(0, len(pending), 100):
        store.add([answer(text) for text in pending[first : first + 100]])
    store.compact()
    expected = [None if text is None else stored.get(text, text.upper()) for text in prompts]
    assert [row["text"] for row in rows(sheet.answers(store))] == expected


def test_one_long_answer_for_many_rows_comes_in_bounded_batches(sheet, store):
    prepare(sheet, store, ["same"] * 300)
    store.add([answer("same", "x" * 100_000)])
    sizes = [(batch.num_rows, batch.nbytes) for batch in sheet.answers(store)]
    assert sum(count for count, _ in sizes) == 300
    assert max(size for _, size in sizes) < 1.1 * BATCH_BYTES


def test_a_job_on_files_imports_neither_duckdb_nor_torch(tmp_path):
    code = """
        from batchgen.store.answers import AnswerStore
        from batchgen.store.worksheet import Worksheet
        from batchgen.io.sources.duplicates import first_duplicate
        folder = Path(args[0])
        publish(folder, "in.parquet", pa.table({"text": ["a"]}))
        first_duplicate(source(folder, "in.parquet"), "text")
        store = AnswerStore(folder / "state")
        with Worksheet(folder) as sheet:
            add_slots(sheet, ["a"])
            sheet.prepare(store, fresh=False, retry_errors=False)
            store.add([answer(row["text"]) for row in rows(sheet.pending())])
            print(len(rows(sheet.answers(store))), {"duckdb", "torch"} & set(sys.modules))
    """
    assert start(code, tmp_path).communicate()[0] == "1 set()\n"
