"""Writes batch files, runs them, and reads the results with the `openai` package's own types."""

import json

from openai.types import BatchError, ErrorObject
from openai.types.chat import ChatCompletion

from batchgen.integrations.openai_batch.run import BatchFiles, run_batch
from batchgen.pipeline.progress import Options
from batchgen.summary import Summary
from tests.support.jobs import batchgen
from tests.support.scripted import Replier, last_user_turn


def request(custom_id, text="hello", **body):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": text}], "temperature": 0} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


class Batch:
    """The scripted model says what the user said, as far as the format lets it."""

    def __init__(self, folder, model):
        self.input = folder / "in.jsonl"
        self.output = folder / "out" / "results.jsonl"
        self.model = str(model)
        self.engine = None

    def write(self, *requests):
        lines = (each if isinstance(each, str) else json.dumps(each) for each in requests)
        self.input.write_text("".join(f"{line}\n" for line in lines))
        return self

    def run(self, *settings, reply=last_user_turn, describe_schemas=False, **options):
        """With `reply=None`, the tiny model itself answers."""
        if reply is not None:
            self.engine = options["start_engine"] = Replier(reply)
        files = BatchFiles(str(self.input), str(self.output), self.model, settings, describe_schemas)
        return run_batch(files, Options(**options), Summary())

    def command(self, *arguments):
        return batchgen("openai-batch", self.input, self.output, *arguments)

    def lines(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def results(self):
        return [_parse(line) for line in self.lines()]

    def texts(self):
        return [result.choices[0].message.content for result in self.results()]


def _parse(line):
    assert set(line) == {"id", "custom_id", "response", "error"}
    response = line["response"]
    assert set(response) == {"status_code", "request_id", "body"}
    if line["error"] is None:
        assert response["status_code"] == 200
        return ChatCompletion.model_validate(response["body"], strict=True)
    assert response["status_code"] >= 400
    error = BatchError.model_validate(line["error"], strict=True)
    assert ErrorObject.model_validate(response["body"]["error"], strict=True).message == error.message
    return error
