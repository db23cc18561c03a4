"""Puts labels in the place of the model's answers, before either becomes columns."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from batchgen.grammar import AnswerFormat
from batchgen.grammar.json_answers.json_format import JsonFormat

LABEL, STUDENT, MODEL = "label", "student", "model"  # the values of `_source`


def merge_labels(answers: pa.RecordBatch, formats: Sequence[AnswerFormat]) -> pa.RecordBatch:
    """`answers` has an entry for each format in turn. One that is `ok` with no text is labelled whole."""
    if answers["label"].null_count == answers.num_rows:
        return answers
    slots = answers.to_pylist()
    for number, slot in enumerate(slots):
        answer_format = formats[number % len(formats)]
        if slot["label"] is not None and slot["status"] == "ok" and slot["text"] is None:
            slot |= {"text": slot["label"], "error": None, "confidence": [1.0] * len(answer_format.fields)}
        elif slot["label"] is not None and isinstance(answer_format, JsonFormat):
            slot |= _merged(slot, answer_format)
    return pa.RecordBatch.from_pylist(slots, answers.schema)


def _merged(slot: dict[str, Any], answer_format: JsonFormat) -> dict[str, Any]:
    """Some fields are labelled. They stand even where the model has no answer, or one that clashes."""
    labelled, names = json.loads(slot["label"]), [field.name for field in answer_format.fields]
    chances = slot["confidence"] or [None] * len(names)
    if slot["text"] is not None:
        text = answer_format.replace_fields(slot["text"], slot["label"])
        if not (problem := answer_format.problem(text) or answer_format.objection(text)):
            filled = [name for name in slot["filled"] if name not in labelled]
            mended = {"status": "ok", "error": None} if slot["filled"] and not filled else {}
            chances = [1.0 if name in labelled else each for name, each in zip(names, chances, strict=True)]
            return {"text": text, "filled": filled, "confidence": chances, **mended}
        slot = slot | {"status": "error", "error": f"with the labelled fields, {problem}"}
    chances = [1.0 if name in labelled else None for name in names]
    return slot | {"text": slot["label"], "filled": [], "confidence": chances}
