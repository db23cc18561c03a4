"""Reads the patterns of one schema, within one limit on the work that they take together."""

from batchgen.grammar.limits import MAX_SCHEMA_PATTERN_STEPS
from batchgen.grammar.regex.patterns import Pattern, Regex, parse_pattern
from batchgen.grammar.regex.spelling import Dialect
from batchgen.grammar.schema.date_bounds import DateBound, within
from batchgen.grammar.schema.strings import WorkLimit

_ZONED_STEPS = 25_000  # bounds with an offset are spelled out for every zone


class PatternReader:
    def __init__(self, dialect: Dialect = "javascript", *, for_key: bool = False) -> None:
        self.dialect = dialect
        self.for_key = for_key
        self.effort = WorkLimit(MAX_SCHEMA_PATTERN_STEPS)
        # Trees compare by identity, so this also lets repeats of a pattern share one terminal.
        self.known: dict[str, Pattern] = {}
        self._ranges: dict[tuple[str, tuple[DateBound, ...]], Regex] = {}

    def read(self, source: str) -> Pattern:
        """Raises ValueError or TooIntricate."""
        if source not in self.known:
            pattern = parse_pattern(source, search=True, dialect=self.dialect, for_key=self.for_key)
            self.effort.spend(pattern.cost)
            self.known[source] = pattern
        return self.known[source]

    def within(self, name: str, bounds: tuple[DateBound, ...]) -> Regex:
        """Holds a text of the format `name` to the bounds. Raises TooIntricate."""
        if (name, bounds) not in self._ranges:
            self.effort.spend(_ZONED_STEPS * (name != "date" and any(each.moment.tzinfo for each in bounds)))
            self._ranges[name, bounds] = within(name, bounds)
        return self._ranges[name, bounds]
