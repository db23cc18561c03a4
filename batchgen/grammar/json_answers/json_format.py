"""Answers that are JSON documents valid under a schema."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import Any

import jsonschema_rs
import pyarrow as pa

from batchgen.errors import JobError
from batchgen.grammar.adjustments import Adjustment
from batchgen.grammar.answer import Cells, Closed, OpenLabels, PrefixSummary, Span, Veto
from batchgen.grammar.answer_format import AnswerFormat
from batchgen.grammar.decoding.row_rule import RowRules
from batchgen.grammar.decoding.vocabulary import Vocabulary
from batchgen.grammar.json_answers.budget import usual_tokens
from batchgen.grammar.json_answers.closing import close_json
from batchgen.grammar.json_answers.columns import Columns
from batchgen.grammar.json_answers.description import describe_schema
from batchgen.grammar.json_answers.filler import settle
from batchgen.grammar.json_answers.lark import write_lark
from batchgen.grammar.json_answers.leeway import JsonLeeway, json_leeway
from batchgen.grammar.json_answers.open_labels import open_json_labels
from batchgen.grammar.json_answers.partial import Partial, is_too_deep, read_partial
from batchgen.grammar.json_answers.prefixes import summarise_json
from batchgen.grammar.json_answers.quotes.mending import NothingToQuote, mended
from batchgen.grammar.json_answers.quotes.rule import QuoteRules
from batchgen.grammar.json_answers.quotes.spans import find_spans, misquote, quoted_columns
from batchgen.grammar.json_answers.unique import repeat_veto, unique_arrays, without_repeats
from batchgen.grammar.limits import MAX_ANSWER_DEPTH
from batchgen.grammar.regex.spelling import Dialect
from batchgen.grammar.schema.document import SchemaDocument
from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.reader import read_schema
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    SchemaNode,
    reachable,
    shape_admits,
    to_json,
)
from batchgen.grammar.schema.strings import TooIntricate
from batchgen.text.digits import SpelledFloat


class JsonFormat(AnswerFormat):
    def __init__(self, schema: object, dialect: Dialect = "javascript") -> None:
        """`dialect` is that of the schema's patterns."""
        document = SchemaDocument(schema, dialect)
        self._root = root = read_schema(document)
        self._validator = document.validator(document.root)
        settle(root)
        self._columns = Columns(root)
        keyed = _for_key(document) or root
        lark = write_lark(root)
        self._set_grammar(
            "schema", lark, to_json(document.source), lark if keyed is root else write_lark(keyed)
        )
        self.json_schema = document.source
        self.form = {"schema": document.source, "dialect": dialect}
        self.warnings = document.warnings() + self._columns.warnings
        self.fields, self.is_record = self._columns.fields, self._columns.is_record
        self.labels = _labels(root)
        self.quoted = quoted_columns(root)
        self._unique = unique_arrays(root)
        self.has_vetoes = any(shape.unique_labels for shape in self._unique)
        self.usual_tokens = usual_tokens(keyed)
        self.shortest = (Closed(root.shortest or "", tuple(field.name for field in self.fields)),)

    @property
    def root(self) -> SchemaNode:
        return self._root

    def describe(self) -> str:
        return describe_schema(self._root)

    def render_example(self, value: object) -> str:
        try:
            value = json.loads(json.dumps(value, default=_as_json, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise JobError(f"the output cannot be written as JSON: {error}") from error
        if problem := self.problem(to_json(value)):
            raise JobError(problem.replace("the answer", "the output", 1))
        return to_json(_in_order(self._root, value, ""))

    def check_fields(self, text: str) -> None:
        """Raises JobError if a record with only some of its fields has a value that no answer could."""
        for error in self._validator.iter_errors(json.loads(text)):
            if error.instance_path:
                raise JobError(f"{'/'.join(map(str, error.instance_path))}: {error.message[:200]}")
        try:
            self.to_columns([text])
        except (ValueError, TypeError, ArithmeticError, pa.ArrowException) as error:
            raise JobError(f"it does not fit its column: {error}") from error

    def check_columns(self, text: str) -> None:
        """Raises what Arrow does for a valid answer that no column holds, such as a huge integer."""
        self._columns.arrays([text])

    def spell(self, value: object) -> str:
        """As the grammar writes it, with all the digits of each `SpelledFloat`."""
        return as_written(value)

    def replace_fields(self, text: str, fields: str) -> str:
        """A record with other values in some fields. A null leaves out a field that cannot be null."""
        record, given = (json.loads(each, parse_float=SpelledFloat) or {} for each in (text, fields))
        replaced = as_written(record | given)
        if self.problem(replaced):
            return as_written({k: v for k, v in (record | given).items() if v is not None or k not in given})
        return replaced

    def parse(self, text: str) -> object:
        return json.loads(text)

    def to_columns(self, texts: Sequence[str | None]) -> list[pa.Array]:
        return self._columns.arrays(texts)

    def row_rules(self, vocabulary: Vocabulary) -> RowRules | None:
        return QuoteRules(self._root, vocabulary, self.mend) if self.quoted else None

    def row_problem(self, text: str, cells: Cells, *, whole_words: bool = True) -> str | None:
        return misquote(self._root, text, cells, whole=whole_words)

    def mend(self, closed: Closed, cells: Cells) -> Closed | None:
        before = json.loads(closed.text, parse_float=SpelledFloat)
        try:
            after = mended(self._root.shapes, before, cells)
        except NothingToQuote:
            return None
        if after == before:
            return closed
        names = [field.name for field in self.fields]
        if self.is_record:
            names = [name for name in names if name in closed.filled or before.get(name) != after.get(name)]
        return Closed(as_written(after), tuple(names))

    def spans(self, text: str, cells: Cells) -> list[Span]:
        return find_spans(self._root, text, cells)

    def summarise(self, prefix: bytes) -> PrefixSummary | None:
        return summarise_json(self._root, prefix)

    def open_labels(self, prefix: bytes) -> OpenLabels | None:
        return open_json_labels(self._root, prefix)

    def veto(self, prefix: bytes) -> Veto | None:
        return repeat_veto(self._root, prefix)

    def leeway(self, prefix: bytes) -> JsonLeeway | None:
        return json_leeway(self._root, prefix)

    def close(self, prefix: str) -> Closed | None:
        partial = read_partial(prefix)
        text = close_json(self._root, partial)
        if text is None:
            return None
        tidy, repeats = self.tidy(text)
        changed = {*self._filled(partial, text), *(each.path[0] for each in repeats if each.path)}
        return Closed(tidy, tuple(field.name for field in self.fields if field.name in changed))

    def tidy(self, text: str) -> tuple[str, tuple[Adjustment, ...]]:
        if self._unique and not is_too_deep(text) and not self._validator.is_valid(json.loads(text)):
            repeats: list[Adjustment] = []
            with suppress(TooIntricate):
                value = without_repeats(self._root, json.loads(text, parse_float=SpelledFloat), (), repeats)
                return as_written(value), tuple(repeats)
        return text, ()

    def problem(self, text: str) -> str | None:
        if is_too_deep(text):
            return f"the answer is nested deeper than the limit of {MAX_ANSWER_DEPTH}"
        try:
            value = json.loads(text)
            self._validator.validate(value)
            self._columns.check(self._columns.parse(text) if self._columns.has_decimals else value)
        except jsonschema_rs.ValidationError as error:
            where = "".join(f"/{step}" for step in error.instance_path)
            rule = "#" + "".join(f"/{step}" for step in error.schema_path)
            return f"the answer fails the schema's {rule}{where and ' at '}{where}: {error.message[:200]}"
        except (ValueError, ArithmeticError) as error:
            return f"the answer does not fit its column: {error}"
        return None

    def _filled(self, partial: Partial, closed: str) -> tuple[str, ...]:
        """The fields that the model had neither finished nor passed over."""
        names = [field.name for field in self.fields]
        if not self._columns.is_record or not partial.frames:
            return tuple(names)
        frame = partial.frames[0]
        written = [json.loads(key) for key in frame.keys]
        finished = written[: len(frame.items)]
        value = json.loads(closed)
        reached = max((names.index(name) for name in written if name in names), default=0)
        return tuple(
            name
            for index, name in enumerate(names)
            if name not in finished and (index >= reached or name in value)
        )


def _for_key(document: SchemaDocument) -> SchemaNode | None:
    """The reading that the keys of stored answers are made from, where it can be another one."""
    if document.root.patterns.known:
        with suppress(JobError):
            root = read_schema(SchemaDocument(document.source, document.root.patterns.dialect, for_key=True))
            settle(root)
            return root
    return None


def as_written(value: Any) -> str:
    """JSON in which each number keeps all its digits."""
    if isinstance(value, list):
        return "[" + ", ".join(map(as_written, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(name)}: {as_written(item)}" for name, item in value.items()) + "}"
    return value.text if isinstance(value, SpelledFloat) else to_json(value)


def _labels(root: SchemaNode) -> tuple[str, ...]:
    """The strings that the model has to choose among. A lone constant is no choice."""
    lists = (shape.texts for node in reachable(root) for shape in node.shapes if isinstance(shape, Constants))
    texts = dict.fromkeys(text for texts in lists if len(texts) > 1 for text in texts)
    return tuple(json.loads(text) for text in texts if text.startswith('"'))


def _as_json(value: Any) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return float(value)
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


def _in_order(node: SchemaNode | None, value: Any, where: str) -> Any:
    """A valid value with its keys in the schema's order, and its whole numbers as the grammar has them."""
    shapes = sorted(node.shapes if node else (), key=lambda shape: not shape_admits(shape, value))
    for shape in shapes:
        if isinstance(shape, Array) and isinstance(value, list):
            return [
                _in_order(shape.item(index), item, f"{where}/{index}") for index, item in enumerate(value)
            ]
        if isinstance(shape, Object) and isinstance(value, dict):
            listed = [each.name for each in shape.properties if each.name in value]
            for name in value:
                if shape.member(name) is None:
                    raise JobError(
                        f"the output has {where}/{name}, which the schema does not list. Remove it"
                    )
            return {
                name: _in_order(shape.member(name), value[name], f"{where}/{name}")
                for name in dict.fromkeys([*listed, *value])
            }
        if isinstance(value, float) and isinstance(shape, Numbers) and shape.integer and value.is_integer():
            return int(value)
        if shape_admits(shape, value):
            break
    return value
