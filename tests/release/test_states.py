"""A state that a release wrote is reused in full, and gives the output that the release gave."""

import json
import shutil

import pytest

from tests.release.kinds import KINDS, RELEASES, copy_model, lasting_files

RECORDED = [file.parent for release in RELEASES for file in sorted(release.glob("*/output.json"))]


def case(folder):
    marks = [pytest.mark.slow] if folder.name == "hub-model" else []
    return pytest.param(folder, id=f"{folder.parent.name}-{folder.name}", marks=marks)


def test_every_kind_is_recorded():
    assert {folder.name for folder in RECORDED} == set(KINDS)


@pytest.mark.parametrize("recorded", [case(folder) for folder in RECORDED])
def test_a_released_state_is_reused(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_model()
    shutil.copytree(recorded / "state", "state")

    generated, output = KINDS[recorded.name]()

    assert generated == 0
    assert output == json.loads((recorded / "output.json").read_text(encoding="utf-8"))
    # Priors or a field order that were worked out again could come out the same here, and not for a user.
    assert lasting_files("state") == lasting_files(recorded / "state")
