"""The places that answers have reached in a grammar, kept so that later rows find their masks ready.

Two answers are in the same place when their texts have the same summary. The graph is thus a finite
automaton over tokens, built as rows walk it. An answer that has no summary goes on alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from llguidance import LLMatcher

from batchgen.grammar.answer import Language, PrefixSummary
from batchgen.grammar.decoding.matchers import NO_FORCING, failure
from batchgen.grammar.decoding.vocabulary import Mask, Vocabulary
from batchgen.grammar.detours import Leeway, Stuck
from batchgen.grammar.limits import MAX_CACHE_BYTES

# Rough sizes, which only decide when the graph is emptied.
_STATE_BYTES = 4_000
_STATE_BYTES_PER_TOKEN = 200
_EDGE_BYTES = 150
_REMEMBERED_TEXTS = 1024  # tokens of many lengths lead to each length of a string


@dataclass(eq=False, slots=True)
class GrammarState:
    """Shared by many answers if it has a summary. Otherwise one answer owns it, and its matcher."""

    matcher: LLMatcher
    summary: PrefixSummary | None
    build: int
    is_final: bool
    mask: Mask | None = None  # what the model is offered. The next two are set with it
    strict: Mask | None = None  # what the grammar has
    leeway: Leeway | None = None
    # By token, or by minus the count of characters where any plain text of that length does the same.
    edges: dict[int, "Step"] = field(default_factory=dict)

    def for_another_answer(self) -> "GrammarState":
        """An owned matcher moves on with its answer, so a second answer needs a copy."""
        return self if self.summary else replace(self, matcher=self.matcher.deep_copy())


Step = tuple[Sequence[int], bytes, GrammarState]  # the tokens forced next, their text, and the state after


class StateGraph:
    """Each method takes all the answer's `tokens` before the state, and may raise Stuck."""

    def __init__(self, language: Language, vocabulary: Vocabulary) -> None:
        self._language = language
        self._vocabulary = vocabulary
        self._summarise = lru_cache(_REMEMBERED_TEXTS)(language.summarise)
        self._builds = 0
        self._states: dict[tuple[PrefixSummary, int | None], GrammarState] = {}
        self._masks: dict[bytes, Mask] = {}
        self._bytes = 0
        self._rebuild()

    def mask(self, state: GrammarState, tokens: Sequence[int]) -> Mask:
        mask = self._vocabulary.allowed(state.matcher)
        if state.matcher.is_error():
            mask = self._vocabulary.allowed(self._revive(state, tokens))
            _check(state.matcher)
        text = state.summary.text if state.summary else self._vocabulary.decode(tokens)
        if self._language.has_vetoes and (veto := self._language.veto(text)):
            kept = [
                token for token in self._vocabulary.tokens_in(mask) if not veto(self._vocabulary.piece(token))
            ]
            mask = self._vocabulary.mask_of(kept)
        if not mask.any():
            raise Stuck("no token fits here")
        state.strict = state.mask = self._shared(mask) if state.summary else mask
        state.leeway = self._language.leeway(text)
        if state.leeway and (offer := state.leeway.offer):
            mask = mask | self._vocabulary.offered(offer)
            state.mask = self._shared(mask) if state.summary else mask
        return state.mask

    def allows(self, state: GrammarState, more: list[int], tokens: Sequence[int], *, whole: bool) -> bool:
        """Whether `more` can follow, and with `whole`, end the answer."""
        taken = state.matcher.validate_tokens(more)
        if state.matcher.is_error():
            taken = self._revive(state, tokens).validate_tokens(more)
        if taken < len(more):
            return False
        if not whole:
            return True
        matcher = state.matcher.deep_copy()
        return (not more or matcher.consume_tokens(more)) and matcher.is_accepting()

    def follow(self, state: GrammarState, token: int, tokens: Sequence[int]) -> Step:
        """Where a token leads, when `state.edges` does not list it."""
        if state.summary is None:
            return self._advance(state, token, tokens, None)
        length = self._vocabulary.plain_length(token) if state.summary.in_plain_text else 0
        if length and (step := state.edges.get(-length)):
            return step
        if self._bytes > MAX_CACHE_BYTES:
            self._forget()
        summary = self._summarise(state.summary.text + (b"a" * length or self._vocabulary.piece(token)))
        if summary and (known := self._states.get((summary, None))):
            step = (), b"", known
        else:
            step = self._advance(state, token, tokens, summary)
        if (reached := step[2].summary) is not None:
            is_general = length and not step[0] and (reached, None) in self._states
            state.edges[-length if is_general else token] = step
            self._bytes += _EDGE_BYTES
        return step

    def _advance(
        self, state: GrammarState, token: int, tokens: Sequence[int], summary: PrefixSummary | None
    ) -> Step:
        text = summary.text if summary else self._vocabulary.decode([*tokens, token])
        matcher = state.matcher.deep_copy() if state.summary else state.matcher
        forced, has_forced_bytes = self._consume(matcher, [token], text)
        if matcher.is_error():
            matcher = self._revive(state, tokens).deep_copy()
            forced, has_forced_bytes = self._consume(matcher, [token], text)
            _check(matcher)
        text += (forced_text := self._vocabulary.decode(forced))
        if summary and forced:
            summary = self._language.summarise(text)
        if summary is None:
            return (
                forced,
                forced_text,
                GrammarState(matcher, None, state.build, self._is_final(matcher, text)),
            )
        # How forced bytes are split into tokens depends on the token before them.
        key = (summary, (forced or [token])[-1] if has_forced_bytes else None)
        if key not in self._states:
            self._states[key] = GrammarState(matcher, summary, state.build, self._is_final(matcher, text))
            self._bytes += _STATE_BYTES + _STATE_BYTES_PER_TOKEN * len(tokens)
        return forced, forced_text, self._states[key]

    def _consume(self, matcher: LLMatcher, chosen: list[int], text: bytes) -> tuple[list[int], bool]:
        """The tokens forced after `chosen`, which ends `text`, and whether more bytes are forced after those.

        Those are too few for a token, or start where the model has to be asked all the same.
        """
        matcher.consume_tokens(chosen)
        forced = []
        for token in self._vocabulary.forced(matcher):
            if self._is_held(text, piece := self._vocabulary.piece(token)):
                break
            forced.append(token)
            text += piece
        if forced:
            matcher.consume_tokens(forced)
        return forced, not self._language.lark.endswith(NO_FORCING) and bool(matcher.compute_ff_bytes())

    def _is_held(self, text: bytes, forced: bytes) -> bool:
        leeway = self._language.leeway(text)
        return leeway is not None and leeway.holds(forced)

    def _is_final(self, matcher: LLMatcher, text: bytes) -> bool:
        return matcher.is_stopped() and not self._is_held(text, b"")

    def _shared(self, mask: Mask) -> Mask:
        if (data := mask.tobytes()) not in self._masks:
            self._bytes += 2 * len(data)
            mask.flags.writeable = False
        return self._masks.setdefault(data, mask)

    def _revive(self, state: GrammarState, tokens: Sequence[int]) -> LLMatcher:
        """Copies of a matcher share one lexer, which grows with every row and fails for good when full."""
        if state.build == self._builds:
            self._rebuild()
        state.matcher, state.build = self._root.deep_copy(), self._builds
        state.matcher.consume_tokens(list(tokens))
        return state.matcher

    def _rebuild(self) -> None:
        self._builds += 1
        self._root = self._vocabulary.matcher(self._language.lark)
        matcher = self._root.deep_copy()
        opening, _ = self._consume(matcher, [], b"")
        _check(matcher)
        # Every answer starts here, so this state is shared even when its text is too long to summarise.
        text = self._vocabulary.decode(opening)
        summary = self._language.summarise(text) or PrefixSummary(text)
        self.opening_text = text
        self.start = (
            tuple(opening),
            GrammarState(matcher, summary, self._builds, self._is_final(matcher, text)),
        )
        self._forget()

    def _forget(self) -> None:
        for state in (self.start[1], *self._states.values()):
            state.edges.clear()
        self._states.clear()
        self._masks.clear()
        self._bytes = 0


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise Stuck(failure(matcher))
