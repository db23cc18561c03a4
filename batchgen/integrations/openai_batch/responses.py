"""Joins each request to its answers, and writes the output file."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from batchgen.grammar.answer import ADJUSTED
from batchgen.io.disk import remove_leftovers, replacing, writing
from batchgen.io.sinks.file_sink import FileSink
from batchgen.pipeline.assembly import Tally

Row = Mapping[str, Any]

_MOST_SHOWN = 5
RESPONSES = pa.schema([("line", pa.large_string())])


class ResponseFile(FileSink):
    """Its rows are lines of JSON already."""

    def publish(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], metadata: dict[str, Any]) -> None:
        [path] = self.paths
        with writing(path):
            remove_leftovers(path)
            with replacing(path) as temporary, temporary.open("wb", buffering=1 << 20) as file:
                file.writelines(f"{row['line']}\n".encode() for row in _rows(batches))


def respond(
    entries: Iterable[pa.RecordBatch], answers: Iterable[pa.RecordBatch], model: str, file: str, tally: Tally
) -> Iterator[pa.RecordBatch]:
    created, remaining = int(time.time()), _rows(answers)
    for batch in entries:
        lines = []
        for entry in batch.to_pylist():
            own = list(islice(remaining, entry["choices"]))
            value, status, failure = _response(entry, own, model, created)
            lines.append(json.dumps(value))  # ASCII only, since many readers also split a line at U+2028
            tally.statuses[status] += 1
            if any(answer["new"] for answer in own):
                tally.new += 1
                tally.new_failed += bool(failure)
                if failure and len(tally.failures) < _MOST_SHOWN:
                    tally.failures.append(f"{file}, line {entry['line']}: {failure}")
        yield pa.record_batch([lines], schema=RESPONSES)


def _response(entry: Row, answers: Sequence[Row], model: str, created: int) -> tuple[Row, str, str | None]:
    """The line, its status, and the reason if it counts against `max_error_rate`."""
    line = entry["line"]
    name = hashlib.sha256(f"{line} {entry['custom_id']}".encode()).hexdigest()[:32]
    reasons = {answer["status"]: answer["error"] for answer in answers}
    if "error" in reasons:
        status, status_code = "error", 400 if entry["refusal"] else 500
        code, failure, param = json.loads(entry["refusal"] or "null") or ("no_answer", reasons["error"], None)
        kind = "invalid_request_error" if entry["refusal"] else "server_error"
        # Readers of OpenAI's files look in the body, and readers of vLLM's beside it.
        body = {"error": {"message": failure, "type": kind, "param": param, "code": code}}
        error = {"code": code, "message": failure, "param": param, "line": line}
    else:
        status, status_code = "truncated" if "truncated" in reasons else "ok", 200
        # Free text that ends at its budget is all the model's own. A closed schema has made-up fields.
        failure = None if entry["free_text"] else next(filter(None, map(_closing, answers)), None)
        body, error = _completion(f"chatcmpl-{name}", answers, model, created), None
    value = {
        "id": f"batch_req_{name}",
        "custom_id": json.loads(entry["custom_id"]),
        "response": {"status_code": status_code, "request_id": f"req_{name}", "body": body},
        "error": error,
    }
    return value, status, failure


def _closing(answer: Row) -> str | None:
    """Why it was closed at its budget, if it was."""
    reason: str | None = answer["error"]
    return None if reason is None or reason.startswith(ADJUSTED) else reason


def _completion(name: str, answers: Sequence[Row], model: str, created: int) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": answer["text"], "refusal": None},
            "logprobs": None,
            "finish_reason": "length" if _closing(answer) else "stop",
            **({"adjustment": answer["error"]} if answer["error"] and not _closing(answer) else {}),
        }
        for index, answer in enumerate(answers)
    ]
    prompt, written = answers[0]["prompt_tokens"], sum(answer["output_tokens"] for answer in answers)
    return {
        "id": name,
        "object": "chat.completion",
        "created": created,
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written},
    }


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    return (row for batch in batches for row in batch.to_pylist())
