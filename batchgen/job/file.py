"""Loads a job file, with the changes asked for on the command line."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchgen.errors import JobError
from batchgen.job.spec import Job, Origin
from batchgen.text.yamlfile import Location, parse_yaml, read_yaml

_SHORT_FORMS = {"model": "name", "input": "path", "output": "path", "labels": "input"}
_TEXT_KEYS = {"prompt", "system", "regex", "grammar", "query", "prefix", "revision", "check"}
_PATH_KEYS = {"state", "input", "input.path", "input.database", "output", "output.path", "output.database"}
_PATH_KEYS |= {"labels", "labels.input", "labels.path", "labels.input.path", "labels.input.database"}
_PATH_OR_NAME_KEYS = {
    "model",
    "model.name",
    "model.adapter",
    "engine.speculate",
    "schema",
    "grammar",
    "embedder",
}


def load_job(
    source: str | Path | Mapping[str, Any] | Job,
    *,
    settings: Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
) -> Job:
    """`settings` are `a.b=VALUE`. Paths in them and in `output` are relative to the working folder."""
    values, origin = _read(source)
    changes = [_parse_setting(setting) for setting in settings]
    if output is not None:
        changes += [(("output",), _output_at(_from_working_folder(str(output)), values.get("output")))]
    defaults = values.get("params")
    for name, value in (params or {}).items():
        _check_spelling(
            name, [values, changes], set(defaults if isinstance(defaults, dict) else ()) - set(params or ())
        )
        default = defaults.get(name) if isinstance(defaults, dict) else None
        changes += [(("params", name), _like(default, value, name))]
    for location, value in changes:
        values = _with(values, location, value)
    overridden = origin.overridden | {location for location, _ in changes}
    return Job.parse(values, Origin(origin.base, origin.file, origin.document, overridden))


def _read(source: str | Path | Mapping[str, Any] | Job) -> tuple[dict[str, Any], Origin]:
    if isinstance(source, Job):
        values = source.model_dump(by_alias=True, exclude_unset=True)
        # A dump would take an Outlines type, which is a dataclass, apart into what looks like a JSON Schema.
        for name, question in source.asked.items():
            if question.schema_ is not None:
                (values if name is None else values["questions"][name])["schema"] = question.schema_
        return values, source._origin
    if isinstance(source, Mapping):
        return dict(source), Origin()
    path = Path(source).expanduser()
    document = read_yaml(path)
    if not isinstance(document.value, dict):
        raise JobError(
            f"{path} is not a job file. It should hold keys such as `model`, `input` and `prompt`."
        )
    values = {key: value for key, value in document.value.items() if value is not None}
    return values, Origin(path.absolute().parent, path, document)


def _parse_setting(setting: str) -> tuple[Location, Any]:
    key, equals, text = setting.partition("=")
    if not equals or not all(key.split(".")):
        raise JobError(f"--set takes KEY=VALUE, such as engine.threads=4, not `{setting}`.")
    location = tuple(key.split("."))
    value: Any = text
    if location[-1] not in _TEXT_KEYS and not text.startswith("{{"):
        value = parse_yaml(text, f"--set {key}").value
    if isinstance(value, str) and (
        key in _PATH_KEYS or (key in _PATH_OR_NAME_KEYS and os.path.lexists(Path(value).expanduser()))
    ):
        value = _from_working_folder(value)
    return location, value


def _from_working_folder(path: str) -> str:
    return path if "://" in path else str(Path(path).expanduser().absolute()) + "/" * path.endswith("/")


def _output_at(path: str, old: object) -> dict[str, Any]:
    """A new place keeps the options that apply to it too."""
    kept = {"escape_formulas", "bom"} if path.lower().endswith((".csv", ".tsv")) else set()
    kept |= {"endpoint", "region"} if "://" in path else set()
    return {"path": path} | {key: old[key] for key in kept if isinstance(old, dict) and key in old}


def _check_spelling(name: str, job: object, defaulted: set[Any]) -> None:
    """A scheduler may give every job the same parameters, so one that is merely unused is no error."""
    near = difflib.get_close_matches(name, list(map(str, defaulted)), n=1)
    if near and not re.search(rf"(params\.|\$|['\"]){re.escape(name)}\b", repr(job)):
        raise JobError(f"the job has no parameter `{name}`. Did you mean `{near[0]}`?")


def _like(default: object, value: object, name: str) -> object:
    """A parameter typed on the command line is text, unless its default is a number or a boolean."""
    if not isinstance(value, str) or not isinstance(default, int | float):
        return value
    parsed = parse_yaml(value, f"--param {name}").value
    if not isinstance(parsed, int | float) or isinstance(parsed, bool) != isinstance(default, bool):
        raise JobError(f"--param {name}: `{value}` is not of the same kind as its default, {default}.")
    return parsed


def _with(values: Any, location: Location, value: object) -> Any:
    """A copy of `values` with one place changed. A null removes the key."""
    key, rest = location[0], location[1:]
    if isinstance(values, list) and str(key).isdigit() and int(key) < len(values):
        items = list(values)
        items[int(key)] = _with(items[int(key)], rest, value) if rest else value
        return items
    changed = dict(values) if isinstance(values, Mapping) else {}
    if rest:
        inner = changed.get(key)
        if isinstance(inner, str) and key in _SHORT_FORMS:
            inner = {_SHORT_FORMS[str(key)]: inner}
        is_item = isinstance(inner, list) and str(rest[0]).isdigit() and int(rest[0]) < len(inner)
        if inner is not None and not isinstance(inner, Mapping) and not is_item:
            raise JobError(
                f"--set: `{key}` is not a map in the job, so it has no `{rest[0]}`. Set all of it."
            )
        value = _with(inner, rest, value)
    changed[key] = value
    if value is None:
        del changed[key]
    return changed
