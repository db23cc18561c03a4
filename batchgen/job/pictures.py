"""Which of a job's keys cannot go with `image()`."""

from typing import TYPE_CHECKING

from batchgen.text.yamlfile import Location

if TYPE_CHECKING:
    from batchgen.job.spec import Job


def picture_conflict(job: "Job") -> tuple[Location, str] | None:
    if not job.shows_pictures:
        return None
    if job.cascade:
        return ("cascade",), "its student reads only text, and the prompt has `image()`. Remove one."
    if job.labels and job.labels.nearest:
        return ("labels", "nearest"), "compares rows by their text, and the prompt has `image()`. Remove one."
    if job.engine.draft_model:
        return ("engine", "speculate"), "a draft model cannot see the pictures of `image()`. Remove it."
    if job.engine.tensor_parallel > 1:
        problem = "a sharded model cannot see the pictures of `image()`. Use `cluster` for several devices."
        return ("engine", "tensor_parallel"), problem
    return None
