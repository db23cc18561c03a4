"""The cascade's files in the state: NumPy archives of plain arrays and a JSON header, with no pickle."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np

from batchgen.io.disk import replacing, writing

log = logging.getLogger(__name__)

FOLDER = "cascade"

T = TypeVar("T")


def save(path: Path, record: Any) -> None:
    """`record` is a dataclass whose fields are arrays or JSON values."""
    values = {each.name: getattr(record, each.name) for each in fields(record)}
    arrays: dict[str, Any] = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    header = json.dumps({name: value for name, value in values.items() if name not in arrays})
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def load(path: Path, kind: Callable[..., T]) -> T | None:
    """None for a file that is missing or damaged, since what it held can be made again."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays: Mapping[str, Any] = {name: archive[name] for name in archive.files if name != "header"}
            return kind(**json.loads(archive["header"].tobytes()), **arrays)
    except FileNotFoundError:
        return None
    except (OSError, EOFError, BadZipFile, KeyError, ValueError, TypeError, NotImplementedError) as error:
        log.warning("Cannot read %s, so its work will be redone: %s", path, error)
        return None


def student_path(state: Path, identity: object) -> Path:
    """`identity` is a JSON value."""
    return state / FOLDER / f"student-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}.npz"
