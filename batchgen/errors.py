"""The failures that a user is told about in words, each with its exit code."""

from importlib.util import find_spec


class BatchgenError(Exception):
    """The run failed. Finished answers are kept, and another try may succeed."""

    exit_code = 1


class JobError(BatchgenError):
    """The job or its input is wrong, and a retry will not help."""

    exit_code = 2


class Unfinished(BatchgenError):
    """Run it again: time ran out, or another process holds the output or the database."""

    exit_code = 75


class BadPicture(ValueError):
    """It fails its row alone. A `transient` one is no fault of the picture, so the next run tries again."""

    def __init__(self, reason: str, *, transient: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient


def require_extra(extra: str, module: str) -> None:
    if find_spec(module) is None:
        raise JobError(f"this needs {module}, which is not installed. Run: pip install 'batchgen[{extra}]'")
