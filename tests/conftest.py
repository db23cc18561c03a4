import json
import logging
import os

# Before anything imports torch, which reads its part of these as it loads.
if os.environ.get("BATCHGEN_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the other cores have workers of their own
    os.environ["OMP_WAIT_POLICY"] = "passive"  # where a test asks for more, an idle one must not spin

import pytest
from click.testing import CliRunner

from batchgen.cli import main
from benchmarks.models import SMOL, pinned
from tests.support.jobs import ROOT, Project
from tests.support.models import write_model


def pytest_collection_modifyitems(items):
    """Workers take the slow tests first, so that none is left with a long one after the others have ended."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps batchgen's own cache out of the user's, and leaves the downloaded models where they are."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def plain_logging():
    """Undoes what a command run in this process did to the logger, so that `caplog` keeps working."""
    yield
    log = logging.getLogger("batchgen")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def smol():
    """The folder of the real SmolLM2-135M-Instruct. Tests that use it are marked slow."""
    from batchgen.job.sections import ModelSpec
    from batchgen.model.checkpoint import find_checkpoint

    checkpoint = find_checkpoint(ModelSpec(**pinned(SMOL)), ROOT)
    checkpoint.weight_files()
    return checkpoint.folder


@pytest.fixture
def project(tmp_path, tiny_model):
    return Project(tmp_path, tiny_model)


@pytest.fixture
def cli():
    """Runs a command in this process, which spares each test a second of imports."""

    def invoke(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        assert "Traceback" not in result.output
        result.json = json.loads(result.stdout) if "--json" in arguments else None
        return result

    return invoke
