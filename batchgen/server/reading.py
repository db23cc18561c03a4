"""Makes a valid answer of the text that a server wrote, or says why there is none."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa

from batchgen.grammar import Answer, AnswerFormat
from batchgen.grammar.answer import Cells, Closed
from batchgen.grammar.json_answers.json_format import JsonFormat, as_written
from batchgen.grammar.json_answers.partial import whole_characters
from batchgen.grammar.json_answers.quotes.mending import respaced
from batchgen.grammar.text_formats import Choices, FreeText
from batchgen.server.schemas import WRAPPER, null_for_absent, restored
from batchgen.text.digits import SpelledFloat

_THOUGHT = re.compile(r"\s*<think>.*?(</think>\s*|\Z)", re.S)
_FENCE = re.compile(r"\s*```(?:json)?\s*(.*?)(?:```\s*)?", re.S)
_OPEN_WRAPPER = re.compile(rf'\s*\{{\s*"{WRAPPER}"\s*:\s*')
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_SPACE_OR_NULL = re.compile(rf'({_STRING})(\s*:\s*null\s*,?)?|(".*)|\s+', re.S)
_LAST_COMMA = re.compile(rf'({_STRING}|".*)|,(?=\}})', re.S)
_MOST_CLOSINGS = 4


def read_answer(form: AnswerFormat, text: str, *, wrapped: bool, cut_at: int | None) -> Answer:
    """`wrapped` says that an object was asked for around the answer. `cut_at` is the budget that ran out."""
    text = text[thought.end() :] if (thought := _THOUGHT.match(text)) else text
    if cut_at and not text.strip():
        problem = f"the model spent all {cut_at:,} tokens before it began to answer. Raise `max_tokens`"
        return Answer("error", None, problem)
    if (wrapped or isinstance(form, JsonFormat)) and (fenced := _FENCE.fullmatch(text)):
        text = fenced[1]
    try:
        if cut_at and not isinstance(form, JsonFormat | Choices) and not (wrapped and _is_json(text)):
            raise ValueError("the answer did not end")
        return Answer("ok", _whole(form, text, wrapped))
    except ValueError as error:
        if cut_at and (closed := _close(form, text, wrapped)):
            reason = f"the answer was closed at the budget of {cut_at} tokens"
            return Answer("truncated", closed.text, reason, closed.filled)
        at_budget = f", at the budget of {cut_at:,} tokens" if cut_at else ""
        return Answer("error", None, f"{error}{at_budget}", retryable=True)


def with_exact_quotes(form: JsonFormat, answer: Answer, cells: Cells) -> Answer:
    """Mends their white space, and the one that the budget cut. A quote that is still wrong is retried."""
    if answer.text is None:
        return answer
    before = json.loads(answer.text, parse_float=SpelledFloat)
    after = respaced(form.root.shapes, before, cells)
    closed = Closed(answer.text if after == before else as_written(after), answer.filled)
    whole = form.mend(closed, cells) if answer.status == "truncated" else None
    text = whole.text if whole and set(whole.filled) <= set(answer.filled) else closed.text
    return answer if text == answer.text or form.problem(text) else replace(answer, text=text)


def _whole(form: AnswerFormat, text: str, wrapped: bool) -> str:
    """Raises ValueError, with the reason."""
    if isinstance(form, JsonFormat):
        return _json_answer(form, _unwrapped(_parse(text)) if wrapped else _parse(text))
    if wrapped and _OPEN_WRAPPER.match(text):
        value = _unwrapped(_parse(text))
        text = value if isinstance(value, str) else json.dumps(value)
    text = text.encode(errors="replace").decode()
    if form.problem(text) and (problem := form.problem(text := text.strip())):
        raise ValueError(problem)
    return text


def _json_answer(form: JsonFormat, value: Any) -> str:
    try:
        text = form.spell(restored(form.root, value))
        text.encode()  # an escape may have been half of a character
        if not (problem := form.problem(text)):
            form.check_columns(text)
            return text
    except (ValueError, TypeError, ArithmeticError, RecursionError, pa.ArrowException) as error:
        problem = f"the answer does not fit its column: {error!s:.200}"
    raise ValueError(problem)


def _parse(text: str) -> Any:
    def fraction(spelling: str) -> float:
        return refuse(spelling) if abs(number := SpelledFloat(spelling)) == float("inf") else number

    def refuse(spelling: str) -> NoReturn:
        raise ValueError(f"{spelling:.20} is not a finite number")

    try:
        return json.loads(text, parse_float=fraction, parse_constant=refuse, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the answer {text[:80]!r} is not JSON: {error}") from None


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(_parse(text), dict)
    return False


def _unwrapped(value: Any) -> Any:
    """A server may have ignored the schema, and the model have answered as the prompt says."""
    return value[WRAPPER] if isinstance(value, dict) and list(value) == [WRAPPER] else value


def _close(form: AnswerFormat, text: str, wrapped: bool) -> Closed | None:
    if opening := _OPEN_WRAPPER.match(text) if wrapped else None:
        text = text[opening.end() :]
    if isinstance(form, JsonFormat):
        return _close_json(form, text)
    with suppress(ValueError):
        text = _parse(whole_characters(text) + '"') if opening else text
        text = text.encode(errors="replace").decode()
        closed = form.close(text if isinstance(form, FreeText) else text.lstrip())
        return closed if closed and not form.problem(closed.text) else None
    return None


def _close_json(form: JsonFormat, text: str) -> Closed | None:
    """Closing expects the grammar's own spelling. Where a last value is wrong, it is given up."""
    absent = {json.dumps(name, ensure_ascii=False) for name in null_for_absent(form.root)}

    def compact(found: re.Match[str]) -> str:
        if found[2]:
            return "" if found[1] in absent else found[1] + "".join(found[2].split())
        return found[1] or found[3] or ""

    prefix = _LAST_COMMA.sub(lambda found: found[1] or "", _SPACE_OR_NULL.sub(compact, text))
    for _ in range(_MOST_CLOSINGS):
        with suppress(ValueError, IndexError, RecursionError):  # nothing made the text JSON
            if prefix and (closed := form.close(prefix)):
                return Closed(_json_answer(form, _parse(closed.text)), closed.filled)
        prefix = prefix[: prefix.rfind(",", 0, -1) + 1]
    return None
