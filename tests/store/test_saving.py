"""Answers are saved beside the steps, and none is lost to that."""

import threading

import pytest

from batchgen.store import saving
from batchgen.store.answers import AnswerStore, StoredAnswer

FIRST, SECOND = (StoredAnswer(bytes([n]) * 16, "ok", "text", None, (), None) for n in range(2))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SAVE_SECONDS", 0)
    return AnswerStore(tmp_path)


def test_a_step_does_not_wait_for_the_disk(store, monkeypatch):
    add, went_on = store.add, threading.Event()
    monkeypatch.setattr(store, "add", lambda answers: went_on.wait(60) and add(answers))
    with saving.Saver(store) as saver:
        saver.add([FIRST])
        saver.add([])
        assert not store.lookup([FIRST.key])
        went_on.set()
    assert store.lookup([FIRST.key]) == {FIRST.key: FIRST}


@pytest.fixture
def failing_once(store, monkeypatch):
    def fail(answers):
        monkeypatch.setattr(store, "add", add)
        raise OSError("no space")

    add = store.add
    monkeypatch.setattr(store, "add", fail)
    return store


@pytest.mark.parametrize("later", [[], [SECOND]])
def test_a_failed_save_stops_the_run_and_its_answers_get_another_try(failing_once, later):
    with pytest.raises(OSError, match="no space"), saving.Saver(failing_once) as saver:
        saver.add([FIRST])
        saver.add(later)
    assert failing_once.lookup([FIRST.key, SECOND.key]) == {each.key: each for each in (FIRST, *later)}


def test_answers_that_are_added_after_a_failure_do_not_displace_the_unsaved_ones(failing_once):
    """A SQL function hands over its last answers as it stops."""
    with saving.Saver(failing_once) as saver:
        saver.add([FIRST])
        with pytest.raises(OSError, match="no space"):
            saver.add([SECOND])
        saver.add([])
    assert failing_once.lookup([FIRST.key, SECOND.key]) == {FIRST.key: FIRST, SECOND.key: SECOND}
