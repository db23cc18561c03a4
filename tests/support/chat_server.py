"""A scripted chat server on loopback. It enforces no schema, but refuses what each real one does."""

import json
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from batchgen.engine.pages import common_length
from tests.support.jobs import echo

NAME = "scripted-model"
DROP = object()  # a fault: the connection is closed with no reply


@dataclass
class Response:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def error(status, message, code=None, **headers):
    named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return Response(status, {"error": {"message": message, "code": code}}, named)


def completion(text, finish_reason="stop", usage=None, logprobs=None, **message):
    message = {"role": "assistant", "content": text, **message}
    choice = {"message": message, "finish_reason": finish_reason, "logprobs": logprobs}
    return Response(200, {"model": NAME, "choices": [choice], "usage": usage})


def tokens(text):
    return re.findall(r" ?\w{1,8}|\s+|.", text, re.S)


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "<image>") for part in content)


def schema_of(body):
    return body.get("response_format", {}).get("json_schema", {}).get("schema")


def subschemas(schema):
    yield schema
    inner = [
        *schema.get("properties", {}).values(),
        *schema.get("$defs", {}).values(),
        *schema.get("anyOf", ()),
    ]
    for each in [*inner, schema.get("items"), schema.get("additionalProperties")]:
        yield from subschemas(each) if isinstance(each, dict) else ()


def openai(body):
    if "max_tokens" in body:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if "structured_outputs" in body:
        return error(400, "Unrecognized request argument supplied: structured_outputs")
    if not (schema := schema_of(body)):
        return None
    if schema.get("type") != "object":
        return error(400, "Invalid schema for response_format 'answer': it must be of type object.")
    for each in subschemas(schema) if body["response_format"]["json_schema"]["strict"] else ():
        is_closed = each.get("additionalProperties") is False and each["required"] == list(each["properties"])
        if (
            each.keys() & {"allOf", "not", "if", "oneOf", "prefixItems", "uniqueItems"}
            or not each.keys() & {"type", "anyOf", "$ref"}
            or (each.get("type") == "object" and not is_closed)
            or len(each.get("enum", ())) > 1000
        ):
            return error(400, "Invalid schema for response_format 'answer'.")
    return None


def vllm(body):
    for each in subschemas(schema_of(body) or {}):
        if each.keys() & {"multipleOf", "uniqueItems", "contains"}:
            return error(400, "The provided JSON schema contains features not supported by xgrammar.")
    return None


def llama_cpp(body):
    if any("{0,5000}" in each.get("pattern", "") for each in subschemas(schema_of(body) or {})):
        return error(500, "JSON schema conversion failed: too many repetitions")
    return None


def ollama(body):
    body.pop("max_completion_tokens", None)


DIALECTS = [openai, vllm, llama_cpp, ollama]


class ChatServer(ThreadingHTTPServer):
    """`reply` gets the messages in ChatML, as a `Replier`'s does, and gives text, a `Response` or `DROP`."""

    request_queue_size = 256

    def __init__(self, reply=echo, dialect=vllm, *, key=None, latency=0.0, context=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.reply, self.dialect, self.key, self.latency = reply, dialect, key, latency
        self.context = context  # a longer prompt is cut in silence
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies, self.headers, self.times, self.refused = [], [], [], 0
        self.in_flight = self.most_in_flight = 0
        self.connections = []
        self._cached = []
        self._lock = threading.Lock()

    def model(self, **keys):
        return {"name": NAME, "server": self.url, **keys}

    @property
    def asked(self):
        return [text_of(body["messages"][-1]) for body in self.bodies]

    def stop(self):
        self.shutdown()
        self.socket.close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        pass  # a client that has left

    def respond(self, path, headers, body):
        self.headers.append(headers)
        if self.key and headers.get("Authorization") != f"Bearer {self.key}":
            return error(401, f"Incorrect API key provided: {headers.get('Authorization')}")
        if path == "/v1/models":
            return Response(200, {"data": [{"id": NAME}]})
        if path != "/v1/chat/completions":
            return error(404, "Not Found")
        if body["model"] != NAME:
            return error(404, "That model does not exist.")
        with self._lock:
            if refusal := self.dialect(body):
                self.refused += 1
                return refusal
            self.bodies.append(body)
            self.times.append(time.monotonic())
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return self._complete(body)
        finally:
            with self._lock:
                self.in_flight -= 1

    def _complete(self, body):
        turns = (f"<|im_start|>{each['role']}\n{text_of(each)}<|im_end|>\n" for each in body["messages"])
        if not isinstance(text := self.reply("".join(turns)), str):
            return text
        time.sleep(self.latency)
        prompt = [token for each in body["messages"] for token in (each["role"], *tokens(text_of(each)))]
        with self._lock:
            cached = max((common_length(prompt, each) for each in self._cached), default=0)
            self._cached = [*self._cached[-63:], prompt]
        written, budget = tokens(text), body.get("max_tokens") or body.get("max_completion_tokens")
        usage = {
            "prompt_tokens": len(prompt[: self.context]),
            "completion_tokens": len(written[:budget]),
            "prompt_tokens_details": {"cached_tokens": min(cached, self.context or cached)},
        }
        return completion("".join(written[:budget]), "length" if written[budget:] else "stop", usage)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = self.server.respond(urlsplit(self.path).path, dict(self.headers), json.loads(data or "{}"))
        if response is DROP:
            self.close_connection = True
            return
        data = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_response(response.status)
        own = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (own | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(*arguments, **options):
    server = ChatServer(*arguments, **options)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.stop()
