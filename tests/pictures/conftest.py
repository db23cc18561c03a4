import pytest

from tests.support.jobs import Project
from tests.support.pictures import Reference, write_seeing_model


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("seeing-model"))


@pytest.fixture(scope="session")
def reference(seeing_model):
    return Reference(seeing_model)


@pytest.fixture
def project(tmp_path, seeing_model):
    """Its answers are 12 letters that the random model chooses, and so differ from picture to picture."""
    (tmp_path / "job").mkdir()
    model = {"name": str(seeing_model), "dtype": "float32"}
    keys = {"prompt": "{{ image(photo) }}What is it?", "schema": None, "regex": "[a-z]{12}", "system": ""}
    return Project(tmp_path / "job", "").job(model=model, max_error_rate=1, **keys)
