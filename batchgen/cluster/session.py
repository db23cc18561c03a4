"""Starts a Ray on this machine, or joins one, and leaves the process as it found it."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import node, ray_constants

from batchgen.cluster.allocation import Node
from batchgen.engine.resources import core_limit
from batchgen.errors import BatchgenError, JobError

CONNECT_SECONDS = 10.0
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@contextmanager
def on_loopback() -> Iterator[None]:
    """A Ray that starts in this block listens on loopback, and contacts nothing beyond it.

    Left alone, Ray learns its address from a socket aimed at a public name server. And with the dashboard
    and usage reporting both off, it still starts a process whose one module asks the metadata hosts of
    three clouds where it is. No option leaves that process out.
    """
    variables = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with (
        patch.dict(os.environ, variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def ray_session(address: str | None, store_bytes: int) -> Iterator[bool]:
    """Yields whether the Ray is this run's own. One that the process is already connected to is used."""
    if ray.is_initialized():
        yield False
        return
    with ExitStack() as stack:
        if address is None or _reach(address) in _LOOPBACK:
            stack.enter_context(on_loopback())
        stack.callback(_shut_down)
        local = {"num_cpus": 1, "object_store_memory": store_bytes, "include_dashboard": False}
        try:
            with _keeping_signals():
                ray.init(
                    address or "local",
                    logging_level=logging.CRITICAL,
                    log_to_driver=False,
                    **({} if address else local),  # type: ignore[arg-type]
                )
        except Exception as error:
            doing = f"join the Ray cluster at `{address}`" if address else "start Ray"
            raise BatchgenError(f"cannot {doing}: {str(error).strip() or type(error).__name__}") from error
        yield address is None


def nodes(*, local: bool) -> list[Node]:
    resources = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    return [
        Node(_usable_cores() if local else int(each.get("CPU", 0)), int(each.get("GPU", 0)))
        for each in resources
    ]


def _usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    physical = psutil.cpu_count(logical=False)
    return min(filter(None, (allowed, physical, core_limit(), os.cpu_count())), default=1)


def _reach(address: str) -> str | None:
    """The address's host, once it has answered. Ray would go on trying a wrong one for minutes."""
    if address == "auto":
        return None
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise JobError(f"`cluster.address` should be `auto` or a host and port, not `{address}`.")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise BatchgenError(
            f"cannot reach a Ray cluster at {address}: {error.strerror or error}. "
            "Check `cluster.address`, or remove it to start Ray on this machine."
        ) from error
    return host


def _shut_down() -> None:
    with _keeping_signals():
        ray.shutdown()


@contextmanager
def _keeping_signals() -> Iterator[None]:
    """Ray takes SIGTERM for itself, and would exit without saving."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
