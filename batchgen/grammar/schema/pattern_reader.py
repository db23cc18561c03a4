"""Reads the patterns of one schema, within one limit on the work that they take together."""

from batchgen.grammar.limits import MAX_SCHEMA_PATTERN_STEPS
from batchgen.grammar.regex.patterns import Pattern, parse_pattern
from batchgen.grammar.regex.spelling import Dialect
from batchgen.grammar.schema.strings import Effort


class PatternReader:
    def __init__(self, dialect: Dialect = "javascript", *, for_key: bool = False) -> None:
        self.dialect = dialect
        self.for_key = for_key
        self.effort = Effort(MAX_SCHEMA_PATTERN_STEPS)
        # Trees compare by identity, so this also lets repeats of a pattern share one terminal.
        self.known: dict[str, Pattern] = {}

    def read(self, source: str) -> Pattern:
        """Raises ValueError or TooIntricate."""
        if source not in self.known:
            pattern = parse_pattern(source, search=True, dialect=self.dialect, for_key=self.for_key)
            self.effort.spend(pattern.cost)
            self.known[source] = pattern
        return self.known[source]
