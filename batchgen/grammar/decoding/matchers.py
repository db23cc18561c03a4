"""Compiles a Lark grammar with llguidance, within limits that keep it from hanging or crashing."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from graphlib import CycleError, TopologicalSorter

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_GRAMMAR_BYTES, MAX_LEXER_STATES, MAX_RULES

# llguidance recurses once for each rule in a chain, and a few thousand overflow an ordinary stack.
_SMALL_GRAMMAR_BYTES = 2_000
_STACK_BYTES = 512 << 20  # address space only, until it is used
_STACK_SIZE_LOCK = threading.Lock()

_QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*+"|(?://|#).*|/(?:[^/\\\n]|\\.)++/')
_DEFINITION = re.compile(r"^[ \t]*[?!]?([\w-]+)[^:|\n]*:", re.M)
_TERMINAL = re.compile(r"(?<![\w-])_?[A-Z][A-Z_0-9-]*")


def new_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    # The defaults suit a server that takes grammars from strangers, and turn away some real schemas.
    limits = LLParserLimits(
        max_items_in_row=30_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=5_000_000,
        step_max_items=500_000,
        max_lexer_states=MAX_LEXER_STATES,
        verbose_errors=False,
    )

    def build() -> LLMatcher:
        return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)

    if len(lark) < _SMALL_GRAMMAR_BYTES:
        return build()
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                building = pool.submit(build)
            finally:
                threading.stack_size(usual)
        return building.result()


def byte_matcher(lark: str) -> LLMatcher:
    """A matcher whose tokens 0 to 255 are the bytes, for work that needs no model."""
    return new_matcher(LLTokenizer("byte"), lark)


def failure(matcher: LLMatcher) -> str:
    return matcher.get_error().strip().partition("\n")[0][:300]


def check_size(lark: str) -> None:
    """Refuse a user's grammar that is too large, counting terminals as llguidance spells them out."""
    bare = _QUOTED.sub(lambda match: "." * len(match[0]), lark)
    parts = _DEFINITION.split(bare)
    if len(parts) // 2 + bare.count("(") + bare.count("[") > MAX_RULES:
        raise JobError(f"grammar: more than the limit of {MAX_RULES:,} rules and groups. Simplify it")
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
    uses = {name: _TERMINAL.findall(body) for name, body in bodies.items() if _TERMINAL.fullmatch(name)}
    try:
        order = list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        raise JobError(
            f"grammar: the terminal {error.args[1][0]} contains itself. Only a lower-case rule can recurse"
        ) from error
    sizes: dict[str, int] = {}
    for name in order:
        sizes[name] = len(bodies.get(name, "")) + sum(sizes[used] for used in uses.get(name, ()))
        if sizes[name] > MAX_GRAMMAR_BYTES:
            raise JobError(
                f"grammar: with the terminals that it uses spelled out, {name} passes the limit of "
                f"{MAX_GRAMMAR_BYTES >> 20} MiB. Make it a lower-case rule"
            )
