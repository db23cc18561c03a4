"""Answers that are plain text: free, one of a list, or matching a regular expression or a Lark grammar."""

import json
import re
from collections.abc import Sequence

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.grammar.answer import Closed, OpenLabels, PrefixSummary, among, split_last_character
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.decoding.byte_search import finish_bytes
from batchgen.grammar.decoding.matchers import byte_matcher, check_size
from batchgen.grammar.json_answers.budget import FREE_TEXT_TOKENS, string_tokens
from batchgen.grammar.json_answers.lark import literal
from batchgen.grammar.limits import MAX_SCHEMA_VALUES, MAX_SOURCE_BYTES
from batchgen.grammar.regex.patterns import parse_pattern
from batchgen.grammar.schema.numbers import INT64
from batchgen.grammar.schema.strings import Strings, TooIntricate

_RESULT = ("result",)


class _TextFormat(AnswerFormat):
    fields = (pa.field("result", pa.string()),)
    usual_tokens = FREE_TEXT_TOKENS

    def to_columns(self, texts: Sequence[str | None]) -> list[pa.Array]:
        return [pa.array(texts, pa.string())]

    def render_example(self, value: object) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if problem := self._mismatch(text):
            raise JobError(f"the output {text[:80]!r} {problem}")
        return text

    def problem(self, text: str) -> str | None:
        return None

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
        self._values: dict[str | None, object] = {}
        for index, choice in enumerate(choices):
            text = _label(choice, index)
            if self._values.setdefault(text, choice) != choice:
                raise JobError(f"choices: two different labels are both written {text}. Remove one")
        self._texts = [text for text in self._values if text is not None]
        if sum(map(len, self._texts)) > MAX_SOURCE_BYTES:
            raise JobError(f"choices: more than the limit of {MAX_SOURCE_BYTES >> 20} MiB of text. Use fewer")
        arrow_type = _common_type([choice for choice in choices if choice is not None])
        if arrow_type == pa.string():
            self._values = {text: None if value is None else text for text, value in self._values.items()}
        elif arrow_type == pa.float64():
            self._values = {text: None if text == "null" else float(text) for text in self._texts}
        self._set_grammar(
            "choices", f"start: T\nT: {' | '.join(map(literal, self._texts))}", repr(self._values)
        )
        # A whole number among fractions is written as it was given.
        pairs = self._values.items()
        self.form = {"choices": [json.loads(str(text)) if isinstance(v, float) else v for text, v in pairs]}
        self.fields = (pa.field("result", arrow_type),)
        self.labels = tuple(dict.fromkeys(choice for choice in choices if isinstance(choice, str)))
        self.shortest = tuple(Closed(text, _RESULT) for text in sorted(self._texts, key=len)[:1000])
        self.usual_tokens = max(len(text.encode()) for text in self._texts) + 1

    def describe(self) -> str:
        if any("," in text for text in self._texts):
            return "\n- ".join(["Answer with exactly one of these:", *self._texts])
        return f"Answer with exactly one of these: {', '.join(self._texts)}"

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
            pattern = parse_pattern(source, search=False, unicode=True)
            self._check = None if pattern.exact else re.compile(source)
            self._strings = Strings(pattern.required, pattern.forbidden)
            shortest = self._strings.complete()
        except (ValueError, re.error) as error:
            raise JobError(
                f"regex: {source[:80]!r} is not a regular expression that can be used: {error}"
            ) from error
        except TooIntricate as error:
            raise JobError(
                f"regex: no short text was found that matches {source[:80]!r}. Simplify it"
            ) from error
        if shortest is None:
            raise JobError(f"regex: no text can match {source[:80]!r}. Correct it")
        self._source = source
        self.form = {"regex": source}
        self._set_grammar("regex", f"start: T\nT: {self._strings.terminal(as_json=False)}", source)
        self.shortest = (Closed(shortest, _RESULT),)
        self.usual_tokens = string_tokens(self._strings, FREE_TEXT_TOKENS)

    def describe(self) -> str:
        return f"Answer only with text that matches this regular expression: {self._source}"

    def close(self, prefix: str) -> Closed | None:
        try:
            text = self._strings.complete(prefix)
        except TooIntricate:
            return None
        return None if text is None else Closed(text, _RESULT)

    def problem(self, text: str) -> str | None:
        if self._check and not self._check.fullmatch(text):
            return f"the answer {text[:80]!r} does not match `regex`"
        return None

    def _mismatch(self, text: str) -> str | None:
        return None if text in self._strings and not self.problem(text) else "does not match `regex`"


class LarkText(_TextFormat):
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_BYTES:
            raise JobError(f"grammar: larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB. Simplify it")
        check_size(source)
        self._set_grammar("grammar", source, source)
        self.form = {"grammar": source}
        self._matcher = byte_matcher(source)
        if (shortest := self.close("")) is None:
            raise JobError(
                "grammar: no short text was found that `start` matches. Check that each rule can end, "
                "and that none needs a control token"
            )
        self.shortest = (shortest,)

    def describe(self) -> str:
        return f"Answer only with text that follows this Lark grammar:\n{self.lark.strip()}"

    def close(self, prefix: str) -> Closed | None:
        matcher = self._matcher.deep_copy()
        if not matcher.consume_tokens(list(prefix.encode())) or (rest := finish_bytes(matcher)) is None:
            return None
        return Closed(prefix + rest.decode(errors="replace"), _RESULT)

    def _mismatch(self, text: str) -> str | None:
        matcher = self._matcher.deep_copy()
        follows = matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()
        return None if follows else "does not follow `grammar`"


def _label(choice: object, index: int) -> str:
    try:
        if choice != "" and (choice is None or isinstance(choice, str | int | float)):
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
