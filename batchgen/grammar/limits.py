"""Limits far above real use, which turn a runaway schema into a quick refusal."""

MAX_SCHEMA_DEPTH = 128  # levels of JSON in the schema itself; a nested object takes two
MAX_SCHEMA_VALUES = 200_000
MAX_SOURCE_BYTES = 2 << 20  # a schema or grammar file, the text in a schema
MAX_NODES = 10_000  # distinct places in an answer, once references and unions are worked out
MAX_EXPANSIONS = 500_000  # the work of doing so
MAX_VARIANTS = 128  # combinations at one place; further conditions are checked afterwards
MAX_GRAMMAR_BYTES = 4 << 20
MAX_RULES = 50_000
MAX_PATTERN = 20_000  # characters in a regular expression
MAX_PATTERN_RANGES = 40_000  # in all its classes together; `\p{L}` has about 650
MAX_PATTERN_PARTS = 200_000  # once its back-references are spelled out
# A step takes a few microseconds. These count the work of reading patterns and of finding a text for them.
MAX_PATTERN_STEPS = 700_000
MAX_SCHEMA_PATTERN_STEPS = 1_000_000
MAX_CHECK_SECONDS = 1.0  # for one answer, under a pattern that needs backtracking
MAX_TERMINALS = 20_000  # different ones in a grammar's rules; llguidance's time grows with their square
MAX_GBNF_RULES = 1_000
MAX_UNICODE_CLASSES = 2_000  # such as `\w`, in a grammar's regular expressions
MAX_SHORTEST = 20_000  # characters in the shortest answer
MAX_ARROW_FIELDS = 20_000
MAX_ARROW_DEPTH = 24  # deeper values are JSON text; Arrow and Parquet readers stop at about 64 levels
MAX_ANSWER_DEPTH = 100
MAX_CACHE_BYTES = 64 << 20  # grammar states and masks kept for later rows; emptied when full
MAX_LEXER_STATES = 100_000  # at 1 to 2 kB each; the grammar is compiled afresh when they run out
