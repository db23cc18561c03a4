"""Joins each request to its answers, and writes the output file."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from batchgen.io.disk import remove_leftovers, replacing, writing

Row = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Response:
    line: int
    value: dict[str, Any]
    status: Literal["ok", "truncated", "error"]
    failure: str | None  # the reason, when it counts against `max_error_rate`
    new: bool  # not answered from the state


def respond(
    entries: Iterable[pa.RecordBatch], answers: Iterable[pa.RecordBatch], model: str
) -> Iterator[Response]:
    created, remaining = int(time.time()), _rows(answers)
    for entry in _rows(entries):
        yield _response(entry, list(islice(remaining, entry["choices"])), model, created)


def publish(path: Path, responses: Iterable[Response]) -> None:
    """Replaces the file in one step. The caller holds its lock."""
    with writing(path):
        remove_leftovers(path)
        with replacing(path) as temporary, temporary.open("wb", buffering=1 << 20) as file:
            for response in responses:
                # ASCII only, since many readers would also split a line at U+2028.
                file.write(f"{json.dumps(response.value)}\n".encode())


def _response(entry: Row, answers: Sequence[Row], model: str, created: int) -> Response:
    line = entry["line"]
    name = hashlib.sha256(f"{line} {entry['custom_id']}".encode()).hexdigest()[:32]
    reasons = {answer["status"]: answer["error"] for answer in answers}
    status: Literal["ok", "truncated", "error"]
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
        failure = None if entry["free_text"] else reasons.get("truncated")
        body, error = _completion(f"chatcmpl-{name}", answers, model, created), None
    value = {
        "id": f"batch_req_{name}",
        "custom_id": json.loads(entry["custom_id"]),
        "response": {"status_code": status_code, "request_id": f"req_{name}", "body": body},
        "error": error,
    }
    return Response(line, value, status, failure, any(answer["new"] for answer in answers))


def _completion(name: str, answers: Sequence[Row], model: str, created: int) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": answer["text"], "refusal": None},
            "logprobs": None,
            "finish_reason": "stop" if answer["status"] == "ok" else "length",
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
