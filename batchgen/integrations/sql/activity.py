"""What `register` and `register_llm` return."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Activity:
    """What the functions of one registration have done so far."""

    generated: int = 0
    """Prompts that the model answered."""
    load_seconds: float = 0.0
    """Time spent waiting for imports and weights."""
    watch: Callable[[], None] = field(default=lambda: None, repr=False)
    """Called often, from any thread, while a function works. It may raise to stop the query."""
    failure: BaseException | None = field(default=None, repr=False)
    """What last stopped a query, which DuckDB passes on only as text."""
