"""Notes are the state's small JSON records. Whoever writes one declares its shape, with these types."""

from functools import cache
from typing import Annotated, Any, TypeGuard, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

Whole = Annotated[int, Field(ge=0, lt=1 << 63)]
Real = Annotated[float, Field(allow_inf_nan=False, gt=-1e18, lt=1e18)]

T = TypeVar("T")

_adapter: Any = cache(TypeAdapter)


def has_shape(note: object, shape: type[T]) -> TypeGuard[T]:
    """Keys that `shape` does not name are allowed, since a later release may add some."""
    try:
        _adapter(shape).validate_python(note, strict=True)
    except ValidationError:
        return False
    return True
