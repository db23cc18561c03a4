from weakref import WeakValueDictionary

import duckdb
import pytest

from batchgen.integrations.sql import engine_thread as worker
from tests.support.jobs import echo
from tests.support.scripted import Replier


class Recorder(Replier):
    """A scripted model that keeps its engine. Set `reply` to change what it writes."""

    def __call__(self, *arguments):
        self.engine = super().__call__(*arguments)
        return self.engine


@pytest.fixture(autouse=True)
def own_engines(monkeypatch):
    monkeypatch.setattr(worker, "_workers", WeakValueDictionary())


@pytest.fixture
def model(monkeypatch):
    scripted = Recorder(echo)
    monkeypatch.setattr(worker, "start_local_engine", scripted)
    return scripted


@pytest.fixture
def con():
    with duckdb.connect(config={"threads": 4}) as connection:
        yield connection
