import duckdb
import pytest

from batchgen.integrations.sql import registration
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from tests.support.jobs import echo
from tests.support.scripted import Replier


class Recorder(Replier):
    """A scripted model that keeps its engine. Set `reply` to change what it writes."""

    def __call__(self, *arguments):
        self.engine = super().__call__(*arguments)
        return self.engine


@pytest.fixture(autouse=True)
def own_engines(monkeypatch):
    monkeypatch.setattr(registration, "_threads", AnsweringThreads())


@pytest.fixture
def model(monkeypatch):
    """Set `start` to change how its engine starts."""
    scripted = Recorder(echo)
    scripted.start = scripted
    monkeypatch.setattr(registration, "_threads", AnsweringThreads(lambda *given: scripted.start(*given)))
    return scripted


@pytest.fixture
def con():
    with duckdb.connect(config={"threads": 4}) as connection:
        yield connection
