"""The Arrow types whose plain Python values are not what their own tools print."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

Convert = Callable[[Any], Any]

_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_FULL_DIGITS = 1e9  # a whole number below this is printed in full, and not by its shortest spelling


class CannotShow(ValueError):
    """A template has tried to print a cell that has no text."""


@dataclass(frozen=True)
class Unshown:
    """Stands for such a cell. A template may still test it, and ask for its length."""

    reason: str
    data: bytes = b""  # for `image()`

    def __len__(self) -> int:
        return len(self.data) or 1

    def _refuse(self, *_: object) -> NoReturn:
        raise CannotShow(self.reason)

    def __repr__(self) -> str:
        return f"Unshown(reason={self.reason!r}, size={len(self)})"

    __str__ = __getitem__ = __add__ = __radd__ = _refuse


@dataclass(frozen=True)
class Interval:
    """One of pandas'."""

    left: Any
    right: Any
    closed: str

    def __str__(self) -> str:
        opening = "[" if self.closed in ("left", "both") else "("
        closing = "]" if self.closed in ("right", "both") else ")"
        return f"{opening}{self.left}, {self.right}{closing}"


def converter(field: pa.Field) -> Convert | None:
    """For a value from `to_pylist`, which may be None. Most types need none."""
    convert = _converter(field)
    return convert and (lambda value: None if value is None else convert(value))


def may_lack_text(field: pa.Field) -> bool:
    type_ = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if type_ in _BINARY or pa.types.is_fixed_size_binary(type_) or _extension(field.with_type(type_))[0]:
        return True
    return any(may_lack_text(type_.field(number)) for number in range(type_.num_fields))


def _converter(field: pa.Field) -> Convert | None:
    type_ = field.type
    if isinstance(type_, pa.DictionaryType | pa.RunEndEncodedType):
        return _converter(field.with_type(type_.value_type))
    if _extension(field)[0]:
        return _for_extension(field)
    if type_ in (pa.float16(), pa.float32()):
        return partial(_shortest, np.float16 if type_ == pa.float16() else np.float32)
    if pa.types.is_struct(type_):
        parts = {part.name: convert for part in type_ if (convert := converter(part))}
        return (lambda value: value | {n: each(value[n]) for n, each in parts.items()}) if parts else None
    if pa.types.is_map(type_):
        key, item = converter(type_.key_field), converter(type_.item_field)
        return (key or item) and (
            lambda value: {key(k) if key else k: item(v) if item else v for k, v in dict(value).items()}
        )
    if isinstance(type_, _LISTS) and (each := converter(type_.value_field)):
        return lambda value: list(map(each, value))
    return None


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """Its name and settings. Unless its library has been imported, they are only in the field's metadata."""
    type_, noted = field.type, field.metadata or {}
    if isinstance(type_, pa.BaseExtensionType):
        settings = type_.__arrow_ext_serialize__() if isinstance(type_, pa.ExtensionType) else b""
        return type_.extension_name, settings
    name = noted.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, noted.get(b"ARROW:extension:metadata", b"")


def _for_extension(field: pa.Field) -> Convert | None:
    (name, settings), storage = _extension(field), getattr(field.type, "storage_type", field.type)
    inner = _converter(pa.field(field.name, storage))
    if isinstance(field.type, pa.FixedShapeTensorType):
        shape, axes = field.type.shape, field.type.permutation
        return lambda flat: np.array((inner or list)(flat), object).reshape(shape).transpose(axes).tolist()
    unknown = f"`{field.name}` holds the raw numbers of the type `{name}`"
    try:
        if name == "pandas.interval":
            closed = json.loads(settings)["closed"]
            return lambda ends: (
                None if ends["left"] is None else Interval(ends["left"], ends["right"], closed)
            )
        if name == "pandas.period":
            from pandas import Period

            frequency = Period(ordinal=0, freq=json.loads(settings)["freq"]).freq
            return lambda ordinal: Period(ordinal=ordinal, freq=frequency)
    except ImportError:
        unknown += ", which only pandas can print. Run `pip install pandas`, or convert it to text"
    except (ValueError, KeyError, TypeError) as error:
        unknown += f", which cannot be read ({error}). Convert it to text first"
    else:
        unknown += ", which batchgen cannot print. Convert it to text first"
    if pa.types.is_integer(storage):  # a type with a Python class of its own gives no `int`
        return lambda value: Unshown(unknown) if type(value) is int else value
    return inner and (lambda value: inner(value) if isinstance(value, float | list | dict) else value)


def _shortest(width: type[np.floating[Any]], value: float) -> float:
    """Python would print a float32's 0.1 as 0.10000000149011612."""
    return value if value.is_integer() and abs(value) < _FULL_DIGITS else float(str(width(value)))
