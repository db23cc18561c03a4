"""Benchmarks read job files that name no revision."""

import pytest

from benchmarks.models import GPT2, REVISIONS, SMOL, pinned_settings


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ([], [f"model.revision={REVISIONS[SMOL]}"]),
        ([f"model={GPT2}"], [f"model.revision={REVISIONS[GPT2]}"]),
        (["model.revision=other"], []),
        (["model=somebody/else"], []),
    ],
)
def test_a_job_gets_the_revision_of_the_model_that_it_runs(project, settings, added):
    assert pinned_settings(project.job(model=SMOL).file, settings) == [*settings, *added]
