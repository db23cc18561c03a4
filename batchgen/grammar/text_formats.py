"""Answers that are plain text: free, one of a list, or matching a regular expression or a Lark grammar."""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from llguidance import LLMatcher

from batchgen.errors import JobError
from batchgen.grammar.answer import Closed, OpenLabels, PrefixSummary, among, split_last_character
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.decoding.byte_search import finish_bytes, finishes
from batchgen.grammar.decoding.matchers import NO_FORCING, byte_matcher
from batchgen.grammar.json_answers.budget import FREE_TEXT_TOKENS, string_tokens
from batchgen.grammar.json_answers.lark import literal
from batchgen.grammar.lark.earley import Parser
from batchgen.grammar.lark.gbnf import from_gbnf, is_gbnf
from batchgen.grammar.lark.rules import Rules
from batchgen.grammar.lark.syntax import LarkSource
from batchgen.grammar.limits import (
    MAX_CHECK_SECONDS,
    MAX_PATTERN_PARTS,
    MAX_PATTERN_STEPS,
    MAX_SCHEMA_VALUES,
    MAX_SHORTEST,
    MAX_SOURCE_BYTES,
)
from batchgen.grammar.pattern_leeway import RegexLeeway, is_choice
from batchgen.grammar.regex.patterns import backtracking, parse_pattern
from batchgen.grammar.schema.document import plain_scalar
from batchgen.grammar.schema.numbers import INT64
from batchgen.grammar.schema.strings import Strings, TooIntricate, WorkLimit

_RESULT = ("result",)
_PARSE_STEPS, _PARSE_STEPS_EACH = 50_000, 60  # for a text, and for each of its characters
_MAX_MARKERS = 200


class _TextFormat(AnswerFormat):
    fields = (pa.field("result", pa.string()),)
    usual_tokens = FREE_TEXT_TOKENS

    def to_columns(self, texts: Sequence[str | None]) -> list[pa.Array]:
        return [pa.array(texts, pa.string())]

    def render_example(self, value: object) -> str:
        value = plain_scalar(value)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if problem := self._mismatch(text):
            raise JobError(f"the output {text[:80]!r} {problem}")
        return text

    def problem(self, text: str) -> str | None:
        mismatch = self._mismatch(text)
        return mismatch and f"the answer {text[:80]!r} {mismatch}"

    def _mismatch(self, text: str) -> str | None:
        return None


class FreeText(_TextFormat):
    def __init__(self) -> None:
        self._set_grammar("text", "start: /(?s:.*)/", "")
        self.form = {}
        self.shortest = (Closed("", _RESULT),)

    def describe(self) -> str:
        return ""

    def summarise(self, prefix: bytes) -> PrefixSummary | None:
        unfinished = split_last_character(prefix)[1]
        return PrefixSummary(unfinished, in_plain_text=not unfinished)

    def close(self, prefix: str) -> Closed | None:
        return Closed(prefix, _RESULT)


class Choices(_TextFormat):
    """Labels are written without quotes. The column is typed when they all have one type."""

    def __init__(self, choices: Sequence[object]) -> None:
        if isinstance(choices, str) or not 0 < len(choices) <= MAX_SCHEMA_VALUES:
            raise JobError(f"choices: give a list of 1 to {MAX_SCHEMA_VALUES:,} labels, such as [good, bad]")
        # In the keys of stored answers, NumPy's `float64` stands as text.
        is_keyed_as_text = any(isinstance(choice, np.float64) for choice in choices)
        given, choices = choices, list(map(plain_scalar, choices))
        self._values: dict[str | None, object] = {}
        for index, choice in enumerate(choices):
            text = _label(choice, index)
            if self._values.setdefault(text, choice) != choice:
                raise JobError(f"choices: two different labels are both written {text}. Remove one")
        self._texts = [text for text in self._values if text is not None]
        if sum(map(len, self._texts)) > MAX_SOURCE_BYTES:
            raise JobError(f"choices: more than the limit of {MAX_SOURCE_BYTES >> 20} MiB of text. Use fewer")
        arrow_type = _common_type([choice for choice in choices if choice is not None])
        as_text = {text: None if value is None else text for text, value in self._values.items()}
        if arrow_type == pa.string():
            self._values = dict(as_text)
        self.form = {"choices": list(given if is_keyed_as_text else self._values.values())}
        if arrow_type == pa.float64():
            self._values = {text: None if text == "null" else float(text) for text in self._texts}
        lark = f"start: T\nT: {' | '.join(map(literal, self._texts))}"
        self._set_grammar("choices", lark, repr(as_text if is_keyed_as_text else self._values))
        self.fields = (pa.field("result", arrow_type),)
        self.labels = tuple(dict.fromkeys(choice for choice in choices if isinstance(choice, str)))
        self.shortest = tuple(Closed(text, _RESULT) for text in sorted(self._texts, key=len)[:1000])
        self.usual_tokens = max(len(text.encode()) for text in self._texts) + 1

    @property
    def texts(self) -> Sequence[str]:
        """Each label as an answer writes it."""
        return self._texts

    def describe(self) -> str:
        return describe_choices(self._texts)

    def to_columns(self, texts: Sequence[str | None]) -> list[pa.Array]:
        return [pa.array([self._values.get(text) for text in texts], self.fields[0].type)]

    def parse(self, text: str) -> object:
        return self._values.get(text)

    def open_labels(self, prefix: bytes) -> OpenLabels | None:
        return among(self._texts, prefix)

    def close(self, prefix: str) -> Closed | None:
        text = min((text for text in self._texts if text.startswith(prefix)), key=len, default=None)
        return None if text is None else Closed(text, _RESULT)

    def _mismatch(self, text: str) -> str | None:
        return None if text in self._values else f"is not one of the choices: {', '.join(self._texts[:20])}"


class RegexText(_TextFormat):
    """The whole answer matches, in Python's dialect."""

    def __init__(self, source: str) -> None:
        try:
            pattern = parse_pattern(source, search=False, dialect="python")
            self._strings = Strings(pattern.required, pattern.forbidden)
            shortest = self._strings.complete()
            self._check, self._is_exact = backtracking(source), pattern.exact
            if not self._check and not pattern.exact:
                raise ValueError(f"its repeats and long texts pass the limit of {MAX_PATTERN_PARTS:,} parts")
        except ValueError as error:
            raise JobError(
                f"regex: {source[:80]!r} is not a regular expression that can be used: {error}"
            ) from error
        except TooIntricate as error:
            raise JobError(
                f"regex: no text of up to {MAX_SHORTEST:,} characters that matches {source[:80]!r} was found "
                f"within the limit of {MAX_PATTERN_STEPS:,} steps. Simplify it"
            ) from error
        if shortest is None:
            raise JobError(f"regex: no text can match {source[:80]!r}. Correct it")
        self._source = source
        self.form = {"regex": source}
        keyed = self._strings
        with suppress(ValueError):
            narrow = parse_pattern(source, search=False, dialect="python", for_key=True)
            keyed = Strings(narrow.required, narrow.forbidden)
        lark, keyed_lark = (f"start: T\nT: {each.terminal(as_json=False)}" for each in (self._strings, keyed))
        self._set_grammar("regex", lark, source, keyed_lark)
        self.shortest = (Closed(shortest, _RESULT),)
        self.usual_tokens = string_tokens(keyed, FREE_TEXT_TOKENS)

    def describe(self) -> str:
        return f"Answer only with text that matches this regular expression: {self._source}"

    def leeway(self, prefix: bytes) -> RegexLeeway | None:
        rule = f"text matching {self._source}"
        return None if is_choice(self._strings) else RegexLeeway(self._strings, rule, prefix[-1:].isdigit())

    def close(self, prefix: str) -> Closed | None:
        try:
            text = self._strings.complete(prefix)
        except TooIntricate:
            return None
        return None if text is None else Closed(text, _RESULT)

    def _mismatch(self, text: str) -> str | None:
        """The `regex` module judges. Where it is too slow, so does a tree that holds the whole pattern."""
        with suppress(TimeoutError):
            if self._check:
                found = self._check.fullmatch(text, timeout=MAX_CHECK_SECONDS, concurrent=False)
                return None if found else "does not match `regex`"
        if not self._is_exact:
            return f"takes `regex` longer than the limit of {MAX_CHECK_SECONDS:g} s to check. Simplify it"
        with suppress(TooIntricate):
            return None if text in self._strings else "does not match `regex`"
        return None


class LarkText(_TextFormat):
    """The whole answer follows a grammar in llguidance's Lark dialect, or in GBNF."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_BYTES:
            raise JobError(f"grammar: larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB. Simplify it")
        if source != source.encode(errors="ignore").decode():
            raise JobError("grammar: it holds half a surrogate pair, which is no character. Remove it")
        self._source, self._notation = source, "GBNF" if is_gbnf(source) else "Lark"
        self.form = {"grammar": source}
        lark = from_gbnf(source) if self._notation == "GBNF" else source
        parsed = LarkSource.read(lark)
        try:
            self._set_grammar("grammar", lark, source)
        except JobError as error:
            if lark is source:
                raise
            raise JobError(f"{error}. It is GBNF, and the place is in its conversion to Lark") from error
        rules = Rules(parsed)
        self._parser, self._uses_unicode_tables = Parser(rules.start), rules.uses_unicode_tables
        if self._parser.has_overlong_part:
            raise JobError(
                f"grammar: a part's shortest text is longer than the limit of {MAX_SHORTEST:,} characters. "
                "Lower its counts"
            )
        if (flat := parsed.as_one_terminal()) and not byte_matcher(flat).is_error():
            self.lark = flat
        elif rules.may_force_without_end:
            self.lark += NO_FORCING
        self._matcher = byte_matcher(self.lark + NO_FORCING)
        self._counts_tokens = parsed.counts_tokens
        markers = map(self._parser.shortest, list(dict.fromkeys(rules.terminals))[:_MAX_MARKERS])
        self._markers = [marker.encode() for marker in dict.fromkeys(markers) if 0 < len(marker) < 200]
        if (shortest := self.close("")) is None:
            raise JobError(
                "grammar: no short text was found that `start` matches. Check that each rule can end, that "
                "none needs a control token, and that no terminal also matches what must follow it, as in "
                '/a+/ "a". To end free text at a marker, put both in one terminal or in a [lazy] rule'
            )
        self.shortest = (shortest,)

    def describe(self) -> str:
        return f"Answer only with text that follows this {self._notation} grammar:\n{self._source.strip()}"

    def close(self, prefix: str) -> Closed | None:
        """With the tree's shortest ending if llguidance agrees, or else with one that a search finds."""
        ending = None
        with suppress(TooIntricate):
            ending = self._parser.ending(prefix, WorkLimit(_PARSE_STEPS + _PARSE_STEPS_EACH * len(prefix)))
        if (matcher := self._after(prefix)) is None:
            return Closed(prefix + ending, _RESULT) if self._counts_tokens and ending is not None else None
        if ending is None or not finishes(matcher, ending.encode()):
            is_patient = not prefix or "%json" in self.lark  # the tree lacks its endings, which may be long
            if (found := finish_bytes(matcher, self._markers, is_patient=is_patient)) is None:
                return None
            ending = found.decode(errors="replace")
        return Closed(prefix + ending, _RESULT)

    def _mismatch(self, text: str) -> str | None:
        """The tree judges what it can, and a matcher that starts afresh judges the rest."""
        follows = self._counts_tokens or ((matcher := self._after(text)) and matcher.is_accepting())
        if follows and (text.isascii() or not self._uses_unicode_tables):
            with suppress(TooIntricate):
                follows = self._parser.accepts(text, WorkLimit(_PARSE_STEPS + _PARSE_STEPS_EACH * len(text)))
        return None if follows else "does not follow `grammar`"

    def _after(self, text: str) -> LLMatcher | None:
        """Copies of a matcher share one lexer, which fails for good when it is full."""
        data = list(text.encode(errors="replace"))
        if (matcher := self._matcher.deep_copy()).consume_tokens(data):
            return matcher
        self._matcher = byte_matcher(self.lark + NO_FORCING)
        return matcher if (matcher := self._matcher.deep_copy()).consume_tokens(data) else None


def describe_choices(labels: Sequence[str]) -> str:
    if any("," in label for label in labels):
        return "\n- ".join(["Answer with exactly one of these:", *labels])
    return f"Answer with exactly one of these: {', '.join(labels)}"


def _label(choice: object, index: int) -> str:
    try:
        if (choice is None or isinstance(choice, str | int | float)) and choice != "":
            text = choice if isinstance(choice, str) else json.dumps(choice, allow_nan=False)
            return text.encode().decode()
    except ValueError:
        pass
    raise JobError(f"choices: item {index + 1} is {choice!r:.80}. Use text that is not empty, or a number")


def _common_type(values: Sequence[object]) -> pa.DataType:
    types = {type(value) for value in values}
    if types == {bool}:
        return pa.bool_()
    if any(isinstance(value, int) and not INT64[0] <= value <= INT64[1] for value in values):
        return pa.string()
    if types == {int}:
        return pa.int64()
    return pa.float64() if types in ({float}, {int, float}) else pa.string()
