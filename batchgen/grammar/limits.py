"""Limits far above real use, which turn a runaway schema into a quick refusal."""

MAX_SCHEMA_DEPTH = 128  # levels of JSON in the schema itself; a nested object takes two
MAX_SCHEMA_VALUES = 200_000
MAX_SOURCE_BYTES = 2 << 20  # a schema or grammar file, a regular expression, the text in a schema
MAX_NODES = 10_000  # distinct places in an answer, once references and unions are worked out
MAX_EXPANSIONS = 100_000  # the work of doing so
MAX_VARIANTS = 128  # combinations at one place; further conditions are checked afterwards
MAX_GRAMMAR_BYTES = 4 << 20
MAX_SHORTEST = 20_000  # characters in the shortest answer
MAX_ARROW_FIELDS = 20_000
MAX_ARROW_DEPTH = 24  # deeper values are JSON text; Arrow and Parquet readers stop at about 64 levels
MAX_ANSWER_DEPTH = 100
