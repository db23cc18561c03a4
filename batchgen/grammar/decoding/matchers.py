"""Compiles a Lark grammar with llguidance, within limits that keep it from hanging or crashing."""

import threading
from concurrent.futures import Future
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from batchgen.grammar.limits import MAX_LEXER_STATES

# llguidance recurses once for each rule in a chain, and a few thousand overflow an ordinary stack.
_SMALL_GRAMMAR_BYTES = 2_000
_STACK_BYTES = 512 << 20  # address space only, until it is used
_STACK_SIZE_LOCK = threading.Lock()

# With this, llguidance does not write ahead what a grammar forces, which it would do without end.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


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
    built: Future[LLMatcher] = Future()

    def report() -> None:
        try:
            built.set_result(build())
        except BaseException as error:  # a panic in Rust is no Exception
            built.set_exception(error)

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=report, daemon=True).start()  # so Ctrl-C need not wait for it
        finally:
            threading.stack_size(usual)
    return built.result()


def byte_matcher(lark: str) -> LLMatcher:
    """A matcher whose tokens 0 to 255 are the bytes, for work that needs no model."""
    return new_matcher(_bytes(), lark)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def failure(matcher: LLMatcher) -> str:
    """In one line. A regular expression's fault takes several, and the last says what it is."""
    first, *rest = matcher.get_error().strip().splitlines() or [""]
    return " ".join([first[:300], *(line[:100] for line in rest if line.startswith("error: "))])
