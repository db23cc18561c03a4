"""Rows a second through a scripted server that answers after a fixed wait, against what concurrency allows.

python -m benchmarks.server --concurrency 32 64 200

The server is a process of its own on loopback. The time is the run's `run_seconds`, from reading the input
to writing the output.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import batchgen

NAME = "scripted"
FIELDS = {"venue": {"type": "string"}, "kind": {"enum": ["pub", "cafe"]}, "liked": {"type": "boolean"}}
ANSWER = {"venue": "The Old Oak", "kind": "pub", "liked": True}


def serve(listener: socket.socket, latency: float) -> None:
    choice = {"message": {"role": "assistant", "content": json.dumps(ANSWER)}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 120, "completion_tokens": 20}
    body = json.dumps({"model": NAME, "choices": [choice], "usage": usage}).encode()
    reply = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while length := re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")):
                await reader.readexactly(int(length[1]))
                await asyncio.sleep(latency)
                writer.write(reply + body)
        writer.close()

    async def forever() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=2048)).serve_forever()

    asyncio.run(forever())


def measure(url: str, concurrency: int, latency: float, seconds: float) -> dict[str, Any]:
    allowed = concurrency / latency
    rows = round(allowed * seconds)
    texts = [f"Visit {number}: " + "we sat by the fire and liked the ale. " * 4 for number in range(rows)]
    with tempfile.TemporaryDirectory() as name:
        pq.write_table(pa.table({"text": texts}), Path(name) / "in.parquet")
        started = time.process_time()
        summary = batchgen.run(
            {
                "model": {"name": NAME, "server": url, "concurrency": concurrency},
                "input": f"{name}/in.parquet",
                "prompt": "{{ text }}",
                "schema": {"type": "object", "properties": FIELDS, "required": list(FIELDS)},
                "output": f"{name}/out.parquet",
            }
        )
    speed = summary.ok / summary.run_seconds
    return {
        "concurrency": concurrency,
        "rows": rows,
        "rows_per_second": round(speed, 1),
        "share_of_allowed": round(speed / allowed, 3),
        "cpu_ms_per_row": round((time.process_time() - started) * 1000 / rows, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[32, 64, 200])
    parser.add_argument("--latency", type=float, default=0.2, help="in seconds")
    parser.add_argument("--seconds", type=float, default=15, help="each run's length at the allowed speed")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("spawn")
        server = context.Process(target=serve, args=(listener, arguments.latency), daemon=True)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        measure(url, 1, arguments.latency, arguments.latency)  # until the server has started
        for concurrency in arguments.concurrency:
            print(json.dumps(measure(url, concurrency, arguments.latency, arguments.seconds)), flush=True)


if __name__ == "__main__":
    main()
