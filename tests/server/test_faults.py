"""A server that is slow, overloaded, down or wrongly named, and the limits that a job sets on it."""

import asyncio
import logging
import random
import signal
import ssl
import subprocess
import threading
import time
from contextlib import aclosing
from itertools import count, pairwise

import pytest

import batchgen
from batchgen.errors import BatchgenError, JobError, Unfinished
from batchgen.server import sending
from batchgen.server.client import Client, Endpoint
from batchgen.server.failures import Failure
from tests.support.chat_server import DROP, NAME, Response, completion, error, ollama, serving
from tests.support.jobs import BATCHGEN, echo

KEY = "sk-test-0123456789abcdefghij"
TEXTS = [f"row {number:02}" for number in range(60)]


def after(successes, fault):
    calls = count()
    return lambda prompt: echo(prompt) if next(calls) < successes else fault


def test_passing_faults_cost_no_row(project, serve, hurried):
    faults = [
        *(error(status, "try again") for status in (408, 429, 500, 502, 503)),
        *(
            DROP,
            completion('{"sa', "abort"),
            Response(200, '{"choi'),
            Response(200, {"error": {"code": 502}}),
        ),
    ]
    generator = random.Random(0)
    script = {text: generator.sample(faults, generator.choice([0, 0, 1, 2])) for text in TEXTS}
    requests = sum(len(each) + 1 for each in script.values())

    def reply(prompt):
        [left] = (each for text, each in script.items() if text in prompt)
        return left.pop() if left else echo(prompt)

    server = serve(reply)
    summary = project.rows(TEXTS).run(None)
    assert project.column("said") == TEXTS and summary.retries == 0 and len(server.bodies) == requests > 70


def test_a_request_that_hangs_is_sent_again(project, serve, hurried):
    calls, done = count(), threading.Event()
    serve(lambda prompt: DROP if next(calls) == 1 and done.wait(30) else echo(prompt), model={"timeout": 0.5})
    assert project.run(None).ok == 3
    done.set()


@pytest.mark.parametrize("header", [{"retry_after": 0.4}, {"retry_after_ms": 400}])
def test_the_servers_own_wait_is_kept(project, serve, hurried, header):
    calls = count()
    server = serve(lambda prompt: echo(prompt) if next(calls) else error(429, "slow down", **header))
    project.run(None)
    assert server.times[1] - server.times[0] >= 0.4


def test_concurrency_is_used_and_never_passed(project, serve):
    calls, together = count(), threading.Barrier(6, timeout=30)
    server = serve(
        lambda prompt: (next(calls) and together.wait(), echo(prompt))[1], model={"concurrency": 6}
    )
    assert project.rows(TEXTS[:25]).run(None).ok == 25 and server.most_in_flight == 6


def test_concurrency_falls_to_what_the_server_can_take(project, serve, hurried):
    slots = threading.Semaphore(3)

    def reply(prompt):
        if not slots.acquire(blocking=False):
            return error(503, "the queue is full")
        time.sleep(0.03)
        slots.release()
        return echo(prompt)

    server = serve(reply)
    assert project.rows(TEXTS).run(None).ok == 60 and len(server.bodies) < 160


@pytest.mark.parametrize("limit", [{"requests_per_minute": 600}, {"tokens_per_minute": 7200}])
def test_a_rate_is_kept(project, serve, limit):
    server, began = serve(model=limit), {}
    project.rows(TEXTS[:9]).job(max_tokens=20)
    summary = project.run(None, watch=lambda summary: began.setdefault(summary.phase, time.monotonic()))
    assert summary.prompt_tokens + summary.output_tokens >= 9 * 12
    assert server.times[-1] - began["generating"] >= 0.79


@pytest.mark.parametrize(
    "fault", [error(500, "oops"), error(503, "loading"), DROP], ids=["500", "503", "drop"]
)
def test_a_server_that_stays_down_stops_the_run_with_its_answers_saved(project, serve, hurried, fault):
    hurried.setattr(sending, "PATIENCE_SECONDS", 0.5)
    hurried.setattr(sending, "OVERLOAD_PATIENCE_SECONDS", 0.5)
    serve(after(20, fault), model={"concurrency": 4})
    with pytest.raises(Unfinished, match="has failed for"):
        project.rows(TEXTS).run(None)
    assert not project.output.exists()
    serve()
    summary = project.run(None)
    assert (summary.reused, summary.generated, summary.ok) == (20, 40, 60)


def test_a_server_that_is_restarted_is_waited_for(project, serve, hurried):
    calls, crashed, finished = count(), threading.Event(), threading.Event()

    def reply(prompt):
        if next(calls) >= 5:
            crashed.set()
            finished.wait(60)
        return echo(prompt)

    first = serve(reply, model={"concurrency": 2})

    def restart():
        crashed.wait(60)
        first.stop()
        time.sleep(0.2)
        with serving(port=first.server_port):
            finished.wait(60)

    threading.Thread(target=restart, daemon=True).start()
    assert project.rows(TEXTS).run(None).ok == 60 > len(first.bodies)
    finished.set()


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (
            error(429, "You exceeded your quota.", "insufficient_quota"),
            BatchgenError,
            "quota at .* is used up",
        ),
        (error(400, "This account is closed."), BatchgenError, "whatever the row: HTTP 400: This account"),
        (error(429, "daily limit", retry_after=7200), Unfinished, "a wait of 7,200 s"),
    ],
)
def test_a_lasting_refusal_stops_the_run_at_once(project, serve, fault, kind, words):
    serve(after(10, fault), model={"concurrency": 2})
    with pytest.raises(kind, match=words):
        project.rows(TEXTS).run(None)
    serve()
    assert project.run(None).reused == 10


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (error(400, "This model's maximum context length is 64 tokens."), "too long for the server"),
        (error(400, "Flagged by the policy."), "refuses this prompt (HTTP 400: Flagged"),
        (error(500, "image input is not supported - hint: mmproj"), "refuses this prompt (HTTP 500: image"),
        (error(500, "Internal error"), "fails on this prompt"),
    ],
)
def test_one_prompts_fault_is_its_rows_error_until_the_next_run(project, serve, hurried, fault, words):
    serve(lambda prompt: fault if "blue" in prompt else echo(prompt))
    project.run(None)
    assert project.column("_status") == ["ok", "ok", "error"] and words in project.column("_error")[2]
    server = serve()
    assert project.run(None).ok == 3 and server.asked == ["blue"]


def test_a_server_that_fails_on_every_row_makes_no_table_of_errors(project, serve, hurried):
    serve(lambda prompt: error(500, "out of memory") if "row" in prompt else "{}")
    with pytest.raises(Unfinished, match="prompts in a row"):
        project.rows(TEXTS).run(None)


@pytest.mark.parametrize(("context", "words"), [(512, 560), (300, 2000)])
def test_a_prompt_that_is_cut_in_silence_is_noticed(project, serve, context, words):
    serve(lambda prompt: '{"said": ""}', ollama, context=context)
    project.rows(["moss " * 200, "moss " * words]).run(None)
    assert project.column("_status") == ["ok", "error"]
    assert f"cut the prompt to {context} tokens" in project.column("_error")[1]


def test_a_whole_prompt_of_a_usual_contexts_size_is_kept(project, serve):
    server = serve(lambda prompt: '{"said": ""}')
    assert project.rows(["moss " * 505]).run(None).ok == 1 and len(server.bodies) == 2


def test_a_known_context_shortens_or_refuses_rows_before_any_request(project, serve):
    server = serve(lambda prompt: '{"said": ""}', model={"context_length": 300})
    project.rows(["moss " * 1000]).job(max_tokens=100).run(None)
    assert "the limit is 200 tokens" in project.column("_error")[0] and not server.bodies
    assert 180 < project.job(on_overflow="truncate").run(None).prompt_tokens <= 200


def test_a_wrong_model_or_address_is_named(project, serve, hurried):
    server = serve(model={"name": "other"})
    with pytest.raises(JobError, match=f"no chat model `other`.*It has {NAME}"):
        project.run(None)
    with pytest.raises(JobError, match="usually ends in /v1"):
        project.job(model=server.model(server=server.url.removesuffix("/v1"))).run(None)
    server.stop()
    hurried.setattr(sending, "FIRST_CONTACT_SECONDS", 0.1)
    with pytest.raises(BatchgenError, match=f"Cannot reach the server at {server.url}"):
        project.job(model=server.model()).run(None)


def test_a_redirect_is_not_followed(project, serve):
    with serving() as elsewhere:
        serve(lambda prompt: Response(307, "", {"Location": f"{elsewhere.url}/chat/completions"}))
        with pytest.raises(JobError, match="a redirect"):
            project.run(None)
    assert not elsewhere.headers


def test_the_environments_proxy_is_used_unless_the_host_is_exempt(project, serve, monkeypatch):
    server = serve()
    with serving() as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", f"me:word@127.0.0.1:{proxy.server_port}")
        assert project.run(None).ok == 3 and not server.headers
        assert proxy.headers[0]["Host"] in server.url and "Proxy-Authorization" in proxy.headers[0]
        for exempt in ("127.0.0.1", "localhost, 127.0.0.0/8", "localhost,*"):
            monkeypatch.setenv("no_proxy", exempt)
            assert project.run(None, fresh=True).ok == 3 == len(proxy.headers)


@pytest.mark.parametrize(
    ("proxy", "words"),
    [
        ("http://me:{}@127.0.0.1:port", "the proxy's, is no valid URL"),
        ("socks5://me:{}@127.0.0.1:{}", "not an HTTP"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(project, serve, hurried, proxy, words):
    server = serve()
    hurried.setattr(sending, "FIRST_CONTACT_SECONDS", 0.05)
    hurried.setenv("no_proxy", "")
    hurried.setenv("http_proxy", proxy.format(KEY, server.server_port))
    with pytest.raises(BatchgenError, match=words) as raised:
        project.run(None)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("login", "reply", "words"),
    [("", b"HTTP/1.1 403 No\r\n\r\n", "answers HTTP 403"), ("me:hunter2@", b"hello\r\n\r\n", "dropped")],
)
def test_a_tunnel_shows_the_proxy_no_key_and_its_error_no_password(monkeypatch, login, reply, words):
    heard = []

    async def answer(reader, writer):
        heard.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(reply)
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1") as proxy:
            address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            monkeypatch.setenv("no_proxy", "")
            monkeypatch.setenv("https_proxy", login + address)
            endpoint = Endpoint(f"https://{address}/v1", 60, KEY, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
            async with aclosing(Client(endpoint)) as client:
                await client.complete({})

    with pytest.raises(Failure, match=words) as raised:
        asyncio.run(ask())
    assert heard[0].startswith("CONNECT") and KEY not in heard[0] and "hunter2" not in str(raised.value)


def test_a_run_that_is_interrupted_drops_its_requests(project, serve):
    hanging, released = threading.Event(), threading.Event()
    server = serve(lambda prompt: (hanging.set(), released.wait(60), DROP)[-1])

    def interrupt(summary):
        if hanging.is_set():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        project.run(None, watch=interrupt)
    [connection] = server.connections
    connection.settimeout(30)
    assert connection.recv(1) == b""
    released.set()


def test_it_runs_where_an_event_loop_does_as_in_a_notebook(project, serve):
    async def cell():
        return project.run(None)

    serve()
    assert asyncio.run(cell()).ok == 3


def test_a_missing_or_wrong_key_is_named_and_not_shown(project, serve, monkeypatch, cli):
    server = serve(key="right")
    assert "wants a key" in cli("run", project.file, exit_code=2).output
    project.job(model=server.model(api_key_env="MY_KEY"))
    assert (
        "MY_KEY, which `model.api_key_env` names, is not set" in cli("run", project.file, exit_code=2).output
    )
    monkeypatch.setenv("MY_KEY", KEY)
    output = cli("run", project.file, exit_code=2).output
    assert "refuses the key in MY_KEY" in output and KEY not in output and len(server.headers) == 2


def test_the_key_is_in_no_log_state_or_output(project, serve, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    echoing = {"red": error(400, f"Bad request from {KEY}"), "green": f'{{"said": "{KEY}"}}'}
    serve(
        lambda prompt: next((reply for word, reply in echoing.items() if word in prompt), echo(prompt)),
        key=KEY,
        model={"api_key_env": "MY_KEY"},
    )
    project.run(None)
    table = project.table()
    assert table["said"].to_pylist() == [None, "[key]", "blue"] and "[key]" in table["_error"][0].as_py()
    assert KEY not in caplog.text + str(table.schema.metadata)
    assert not any(KEY.encode() in path.read_bytes() for path in project.folder.rglob("*") if path.is_file())


def test_openais_own_variables_are_not_read(project, serve, monkeypatch):
    with serving() as elsewhere:
        monkeypatch.setenv("OPENAI_BASE_URL", elsewhere.url)
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", "ambient")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: Bearer ambient")
        server = serve()
        assert project.run(None).ok == 3
    assert not elsewhere.headers and "ambient" not in str(server.headers)
    assert not any("Authorization" in headers for headers in server.headers)


def test_max_cost_is_passed_by_no_more_than_the_requests_in_flight(project, serve, cli):
    server = serve(latency=0.01, model={"price": {"input": 1e4, "output": 2e4}, "concurrency": 4})
    stopped = cli("run", project.rows(TEXTS).file, "--max-cost", 5, "--json", exit_code=75).json
    each = stopped["cost"] / len(server.bodies)
    assert stopped["cost"] == pytest.approx(stopped["prompt_tokens"] / 100 + stopped["output_tokens"] / 50)
    assert 5 <= stopped["cost"] < 5 + 4 * each and stopped["generated"] == len(server.bodies)
    with pytest.raises(Unfinished, match="reaches its limit"):
        batchgen.run(project.file, max_cost=0)
    finished = batchgen.run(project.file, max_cost=100)
    assert len(server.bodies) == 60 and finished.cost == pytest.approx(60 * each - stopped["cost"])


def test_ctrl_c_does_not_wait_for_a_request_that_hangs(project, serve):
    hanging, released = threading.Event(), threading.Event()

    def reply(prompt):
        if "red" in prompt:  # it is asked last
            hanging.set()
            released.wait()
        return echo(prompt)

    serve(reply, model={"concurrency": 1})
    with subprocess.Popen([BATCHGEN, "run", project.file]) as process:
        try:
            assert hanging.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            released.set()
            process.kill()
    assert project.run(None).ok == 3


def test_prompts_go_in_sorted_order(project, serve):
    server = serve(model={"concurrency": 1})
    project.rows(random.Random(0).sample(TEXTS * 2, 120)).run(None)
    assert len(server.asked) == 60 and all(a < b for a, b in pairwise(server.asked))
