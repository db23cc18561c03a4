"""The merge rules: lists are joined without repeats, and any other field takes its most confident value."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchgen.grammar import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat, as_written
from batchgen.grammar.schema.sites import pointer_to
from batchgen.text.digits import SpelledFloat

Entry = dict[str, Any]  # an answer, as the worksheet gives it
Span = dict[str, Any]


class _Value(NamedTuple):
    """One field of an answer."""

    value: Any
    confidence: float | None
    filled: bool  # by the engine, at `max_tokens`
    spans: list[Span]  # with paths that start from the field


def merge_values(form: AnswerFormat, entries: Sequence[Entry], spans_key: str) -> Entry:
    """The `text`, `confidence`, `filled` and spans of one answer for all of `entries`."""
    is_json = isinstance(form, JsonFormat)
    parsed = [json.loads(e["text"], parse_float=SpelledFloat) if is_json else e["text"] for e in entries]
    is_record = form.is_record and any(isinstance(value, dict) for value in parsed)
    names = [field.name for field in form.fields]
    fields: dict[str | None, list[_Value]] = {name: [] for name in names} if is_record else {}
    for entry, answer in zip(entries, parsed, strict=True):
        chances = dict(zip(names, entry["confidence"] or (), strict=False))
        for name, value in (answer or {}).items() if is_record else [(None, answer)]:
            column = names[0] if name is None else name
            spans = _under(entry.get(spans_key) or [], _pointer(name))
            own = _Value(value, chances.get(column), column in entry["filled"], spans)
            fields.setdefault(name, []).append(own)
    merged = {name: _merged(values) for name, values in fields.items() if values}
    whole = {name: each.value for name, each in merged.items()} if is_record else merged[None].value
    columns = [merged.get(name if is_record else None) for name in names]
    return {
        "text": as_written(whole) if is_json else whole,
        "confidence": [each.confidence if each else None for each in columns],
        "filled": [name for name, each in zip(names, columns, strict=True) if each and each.filled],
        spans_key: [span for name, each in merged.items() for span in _moved(each.spans, _pointer(name))],
    }


def _merged(values: Sequence[_Value]) -> _Value:
    """A value that the model wrote goes before one that was filled in, and an earlier before an equal one."""
    given = [each for each in values if each.value is not None] or values
    if not all(isinstance(each.value, list) for each in given):
        return max(
            given, key=lambda each: (not _is_empty(each.value), not each.filled, each.confidence or 0.0)
        )
    items: dict[str, Any] = {}
    spans = list[Span]()
    for each in given:
        for number, item in enumerate(each.value):
            if (key := json.dumps(item, sort_keys=True)) not in items:
                spans += _moved(_under(each.spans, f"/{number}"), f"/{len(items)}")
                items[key] = item
    least = min((each.confidence for each in given if each.confidence is not None), default=None)
    return _Value(list(items.values()), least, any(each.filled for each in given), spans)


def _is_empty(value: Any) -> bool:
    """An object of nulls and empty lists says no more than null."""
    return all(map(_is_empty, value.values())) if isinstance(value, dict) else value in (None, [])


def _pointer(name: str | None) -> str:
    return "" if name is None else pointer_to([name])


def _under(spans: Sequence[Span], pointer: str) -> list[Span]:
    own = (span for span in spans if f"{span['path']}/".startswith(f"{pointer}/"))
    return [span | {"path": span["path"].removeprefix(pointer)} for span in own]


def _moved(spans: Sequence[Span], pointer: str) -> list[Span]:
    return [span | {"path": pointer + span["path"]} for span in spans]
