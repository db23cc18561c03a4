"""Narrow floats. As a float32, 4.1 is 4.099999904632568, and must still equal 4.1."""

from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.prompts.cells import read_column


def is_narrow(type_: pa.DataType) -> bool:
    return type_ in (pa.float16(), pa.float32())


def read_cells(column: pa.Array) -> list[Any]:
    """A column's cells as Python values, with each narrow float as it was written."""
    cells = read_column(column)
    return [shortest(cell, column.type) for cell in cells] if _has_narrow(column.type) else cells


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


def _has_narrow(type_: pa.DataType) -> bool:
    return is_narrow(type_) or any(_has_narrow(type_.field(n).type) for n in range(type_.num_fields))


def _is_list(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
