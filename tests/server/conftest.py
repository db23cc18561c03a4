from contextlib import ExitStack

import pytest

from batchgen.server import loop, pacing
from tests.support.chat_server import serving
from tests.support.jobs import Project


@pytest.fixture(autouse=True)
def first_prompt_alone(monkeypatch):
    """However long a busy machine takes over it."""
    monkeypatch.setattr(loop, "_ALONE_SECONDS", 600)


@pytest.fixture
def project(tmp_path):
    """It has no model until `serve` gives it one."""
    return Project(tmp_path, "none").rows(["red", "green", "blue"])


@pytest.fixture
def serve(project):
    """Starts a scripted server and points the project's job at it. `model` holds more of the job's keys."""
    with ExitStack() as stack:

        def start(*arguments, model=None, **options):
            server = stack.enter_context(serving(*arguments, **options))
            project.job(model=server.model(**model or {}))
            return server

        yield start


@pytest.fixture
def hurried(monkeypatch):
    """Shortens every wait."""
    monkeypatch.setattr(pacing, "FIRST_WAIT_SECONDS", 0.005)
    monkeypatch.setattr(pacing, "LONGEST_WAIT_SECONDS", 0.02)
    return monkeypatch
