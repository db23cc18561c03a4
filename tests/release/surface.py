"""Describes what batchgen offers its users. As a program, it prints that as JSON."""

import dataclasses
import inspect
import json
import sys
from importlib import import_module
from types import ModuleType
from typing import Literal, get_args, get_origin

import click
from pydantic import BaseModel

import batchgen
from tests.release.kinds import installed_command

# Each module's names beside its `__all__`: those that the docs or the examples import.
OFFERED = {
    "batchgen": [],
    "batchgen.integrations.sql": [],
    "batchgen.integrations.airflow": ["BatchgenOperator"],
}


def stand_in_for_airflow():
    """Airflow has an environment of its own, and the operator's arguments can be read without it."""
    for name in ("airflow", "airflow.sdk", "airflow.sdk.exceptions"):
        module = sys.modules[name] = ModuleType(name)
        for each in ("Asset", "AssetAlias", "BaseOperator", "AirflowFailException"):
            setattr(module, each, type(each, (), {}))


def plain(value):
    """A default that is not data has no spelling that would last."""
    return repr(value) if isinstance(value, str | int | float | tuple | dict | None) else "..."


def arguments(function):
    described = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind)
        if stars or each.name.startswith("_"):
            described |= {stars: {"required": False}} if stars else {}
            continue
        entry = described[each.name] = {"required": each.default is each.empty}
        if each.kind != each.KEYWORD_ONLY:
            entry["position"] = position
        if each.kind != each.POSITIONAL_ONLY:
            entry["keyword"] = True
        if each.default is not each.empty:
            entry["default"] = plain(each.default)
    return {"arguments": described}


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "batchgen"]
    names = {name for base in own for name in vars(base) if name[0] != "_" or name == "__getitem__"}
    described = {}
    for name in sorted(names - set(dir(BaseModel))):
        value = getattr(cls, name)
        described[name] = arguments(value) if inspect.isroutine(value) else {}
    fields = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields += getattr(cls, "model_fields", {})
    return described | {name: {} for name in fields if name[0] != "_"}


def describe(value):
    if not isinstance(value, type):
        return arguments(value) if callable(value) else {}
    if issubclass(value, Exception):
        bases = [base.__name__ for base in value.__mro__]
        return {"exit_code": value.exit_code, "caught_as": bases}
    return ({} if issubclass(value, BaseModel) else arguments(value)) | {"members": members(value)}


def names():
    described = {}
    for path, documented in OFFERED.items():
        module = import_module(path)
        offered = [*getattr(module, "__all__", ()), *documented]
        described[path] = {name: describe(getattr(module, name)) for name in offered}
    return described


def flags(command):
    described = {}
    context = click.Context(command, **command.context_settings)
    for position, each in enumerate(command.get_params(context)):
        info = each.to_info_dict()
        entry = {"required": each.required, "values": 0 if info.get("is_flag") else each.nargs}
        entry |= {"repeats": True} if each.multiple else {}
        entry |= {"choices": list(each.type.choices)} if isinstance(each.type, click.Choice) else {}
        entry |= {"default": info["default"]} if isinstance(info["default"], str | int | float) else {}
        if isinstance(each, click.Argument):
            position = sum(isinstance(other, click.Argument) for other in command.params[:position])
            described[f"argument {position + 1}"] = entry
        else:
            described |= dict.fromkeys([*each.opts, *each.secondary_opts], entry)
    return {"arguments": described}


def commands():
    main = installed_command()
    context = click.Context(main)
    each = {f"batchgen {name}": main.get_command(context, name) for name in main.list_commands(context)}
    return {name: flags(command) for name, command in ({"batchgen": main} | each).items()}


def within(annotation):
    yield annotation
    for each in get_args(annotation):
        yield from within(each)


def job_keys(model):
    described = {}
    for name, field in model.model_fields.items():
        entry = described[field.alias or name] = {"required": field.is_required()}
        if field.default is not None and plain(field.default) != "...":
            entry["default"] = plain(field.default)
        for each in within(field.annotation):
            if get_origin(each) is Literal:
                entry.setdefault("choices", []).extend(get_args(each))
            elif inspect.isclass(each) and not get_origin(each) and issubclass(each, BaseModel):
                entry["arguments"] = job_keys(each)["arguments"] | entry.get("arguments", {})
    return {"arguments": described}


def broken(old, new, place=""):
    """What `new` no longer offers of `old`. It may add anything but a required argument."""
    if isinstance(old, list):
        yield from (f"{place} has lost {each}" for each in old if each not in new)
    elif not isinstance(old, dict):
        if old != new and not (place.endswith("/required") and old):
            yield f"{place} was {old}, and is {new}"
    else:
        for name, value in old.items():
            if name in new:
                yield from broken(value, new[name], f"{place}/{name}")
            else:
                yield f"{place}/{name} is gone"
        if place.endswith("/arguments"):
            yield from (
                f"{place}/{name} is new and required" for name in new.keys() - old if new[name]["required"]
            )


if __name__ == "__main__":
    stand_in_for_airflow()
    print(json.dumps({"names": names(), "commands": commands(), "job": job_keys(batchgen.Job)}))
