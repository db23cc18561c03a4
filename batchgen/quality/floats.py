"""Narrow floats. As a float32, 4.1 is 4.099999904632568, and must still equal 4.1."""

from typing import Any

import numpy as np
import pyarrow as pa


def is_narrow(type_: pa.DataType) -> bool:
    return type_ in (pa.float16(), pa.float32())


def has_narrow(type_: pa.DataType) -> bool:
    return is_narrow(type_) or any(has_narrow(type_.field(n).type) for n in range(type_.num_fields))


def shortest(value: Any, type_: pa.DataType) -> Any:
    """Rounds each float that `type_` holds narrowly to the shortest decimal that it stores the same."""
    if isinstance(value, float) and is_narrow(type_):
        with np.errstate(over="ignore"):
            return float(str(np.float32(value) if type_ == pa.float32() else np.float16(value)))
    if isinstance(value, list) and _is_list(type_):
        return [shortest(item, type_.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(type_):
        return {each.name: shortest(value[each.name], each.type) for each in type_}
    return value


def narrowed(type_: pa.DataType, other: pa.DataType) -> pa.DataType:
    """`type_`, with no float wider than its counterpart in `other`."""
    if pa.types.is_floating(type_) and is_narrow(other):
        return min(type_, other, key=lambda each: each.bit_width)
    if pa.types.is_list(type_) and _is_list(other):
        return pa.list_(narrowed(type_.value_type, other.value_type))
    if pa.types.is_struct(type_) and pa.types.is_struct(other):
        theirs = {each.name: each.type for each in other}
        return pa.struct({each.name: narrowed(each.type, theirs.get(each.name, each.type)) for each in type_})
    return type_


def _is_list(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
