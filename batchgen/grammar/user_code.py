"""Imports what a job names as `module:Name`."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from batchgen.errors import JobError

REFERENCE = re.compile(r"\w[\w.]*:[\w.]+")


@contextmanager
def imported(reference: str, base: Path, key: str) -> Iterator[Any]:
    """A module in `base` comes before an installed one. `key` is the job's, for messages.

    Two jobs in one process may each have a `models.py`, so a local module has its name only in the block.
    """
    module_name, _, name = reference.partition(":")
    folder, top = str(base.resolve()), module_name.partition(".")[0]
    importlib.invalidate_caches()
    local = PathFinder.find_spec(top, [folder])
    is_local = local is not None and local.origin is not None
    hidden = _take_modules(top) if is_local else {}
    sys.path.insert(0, folder)
    # Python tells a stale .pyc by its source's size and second, which a quick edit can leave the same.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, sys.dont_write_bytecode or is_local
    try:
        try:
            if local and local.loader and is_local:
                sys.modules[top] = module_from_spec(local)
                local.loader.exec_module(sys.modules[top])
            found: Any = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:  # the user's own code runs here
            raise JobError(
                f"{key}: cannot import `{module_name}`: {type(error).__name__}: {error}. "
                f"It should be a working module in {folder}, or an installed one"
            ) from error
        for part in name.split("."):
            if not hasattr(found, part):
                raise JobError(f"{key}: the module `{module_name}` has no `{name}`. Check the spelling")
            found = getattr(found, part)
        yield found
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(folder)
        if is_local:
            _take_modules(top)
            sys.modules.update(hidden)


def _take_modules(top: str) -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == top}
