"""Starts a Ray on this machine, or joins one, and leaves the process as it found it."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import node, ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.parameter import RayParams

from batchgen.cluster.allocation import Machine
from batchgen.engine.resources import core_limit
from batchgen.errors import BatchgenError, JobError

CONNECT_SECONDS = 10.0
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class _HeadNode(node.Node):
    """A head without the dashboard's process, which no option of `ray.init` leaves out.

    Even with usage reporting off, that process asks the metadata hosts of three clouds where it is.
    """

    def start_api_server(self, **options: object) -> None:
        pass


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray's one-machine mode. In the other, it learns its address from a socket aimed at a name server."""
    variable, was_enabled = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, ray_constants.ENABLE_RAY_CLUSTER
    before = os.environ.get(variable)
    # Ray's own processes read the variable. This one read it when Ray was imported.
    os.environ[variable], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled
        del os.environ[variable]
        os.environ.update({} if before is None else {variable: before})


@contextmanager
def ray_session(address: str | None, store_bytes: int) -> Iterator[bool]:
    """Yields whether the Ray is this run's own. One that the process is already connected to is used."""
    if ray.is_initialized():
        yield False
        return
    with ExitStack() as stack:
        if address is None or _reach(address) in _LOOPBACK:
            stack.enter_context(on_loopback())
        try:
            with _keeping_signals():
                target = address or stack.enter_context(_own_head(store_bytes))
                stack.callback(_shut_down)
                ray.init(target, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:
            doing = f"join the Ray cluster at `{address}`" if address else "start Ray"
            raise BatchgenError(f"cannot {doing}: {str(error).strip() or type(error).__name__}") from error
        yield address is None


@contextmanager
def _own_head(store_bytes: int) -> Iterator[str]:
    ensure_token_if_auth_enabled()
    settings = RayParams(
        num_cpus=1, object_store_memory=store_bytes, include_dashboard=False, no_monitor=True
    )
    head = _HeadNode(settings, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    try:
        yield head.address
    finally:
        head.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


def nodes(*, local: bool) -> list[Machine]:
    resources = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    return [
        Machine(_usable_cores() if local else int(each.get("CPU", 0)), int(each.get("GPU", 0)))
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
