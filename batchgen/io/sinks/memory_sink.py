"""An output that stays in memory."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import pyarrow as pa


class MemorySink:
    name = "memory"
    paths = ()
    table: pa.Table = None

    def check(self, schema: pa.Schema, known: Iterable[pa.RecordBatch] = ()) -> None:
        """Arrow holds any type."""

    def lock(self) -> nullcontext[None]:
        return nullcontext()

    def metadata(self) -> None:
        return None

    def exists(self) -> bool:
        return self.table is not None

    def stamp(self) -> None:
        return None

    def beside(self, tag: str) -> "MemorySink":
        return MemorySink()

    def publish(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]) -> None:
        self.table = pa.Table.from_batches(list(batches), schema)
