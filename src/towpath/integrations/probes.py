"""Liveness and readiness probes for a worker, over HTTP, with the standard library alone."""

import contextlib
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.errors import ConfigurationError, TowpathError
from towpath.model import checks
from towpath.runtime.reporting import log
from towpath.storage.calls import read

__all__ = ["serve"]


_DATABASE_TIMEOUT = 2

_Reply = tuple[int, str, bytes]  # status, content type, body


@contextlib.contextmanager
def serve(
    queue: Queue, *, host: str = "127.0.0.1", port: int, metrics: bool = False
) -> Iterator[int]:
    """Serves /livez and /readyz, and with `metrics` /metrics, from threads of its own.

    Yields the port, which the system chooses if `port` is 0.
    """
    routes = {"/livez": lambda: _liveness(queue), "/readyz": lambda: _readiness(queue)}
    if checks.flag("metrics", metrics):
        routes["/metrics"] = _exposition(queue)
    address = checks.name("host", host), checks.integer("port", port, 0, 65535)
    try:
        server = _Server(address, routes)
    except (OSError, TypeError) as error:  # TypeError is for a host name that cannot be encoded
        raise ConfigurationError(
            f"Cannot serve probes on {host!r}, port {port}: {error}. Choose another host or port."
        ) from None
    with server:
        threading.Thread(
            target=server.serve_forever, args=(0.1,), name="towpath-probes", daemon=True
        ).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _text(status: int, text: str) -> _Reply:
    return status, "text/plain; charset=utf-8", f"{text}\n".encode()


def _liveness(queue: Queue) -> _Reply:
    """A restart does not mend a database, so an outage does not count here."""
    worker = core_of(queue).worker
    if worker and not worker.is_alive():
        return _text(503, "the worker has stopped")
    if worker and worker.is_stuck():
        return _text(503, "the thread that renews leases is stuck")
    if worker and core_of(queue).database.locked_out:  # a restart can bring new credentials
        return _text(503, "the worker can no longer log in to the database")
    return _text(200, "ok")


def _readiness(queue: Queue) -> _Reply:
    worker = core_of(queue).worker
    if not (worker and worker.is_alive()):
        return _text(503, "no worker is running")
    if not worker.is_ready():
        return _text(503, "the worker is starting, stopping or waiting for the database")
    try:
        # A worker whose slots are all busy would not notice an outage before its next heartbeat.
        core_of(queue).call_within(read.now(), _DATABASE_TIMEOUT)
    except TowpathError:
        return _text(503, "the database is out of reach")
    return _text(200, "ok")


def _exposition(queue: Queue) -> Callable[[], _Reply]:
    from towpath.integrations.prometheus import instrument

    registry = instrument(queue)  # first, as it explains a missing extra

    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    return lambda: (200, CONTENT_TYPE_LATEST, generate_latest(registry))


class _Server(socketserver.ThreadingTCPServer):
    """Not HTTPServer, whose reverse DNS look-up can hold up a start for seconds."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: tuple[str, int], routes: dict[str, Callable[[], _Reply]]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.routes = routes
        super().__init__(address, _Request)

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), OSError):  # a monitor that gave up is no news
            log.exception("A probe failed")


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10  # a client that says nothing must not keep its thread

    def do_GET(self) -> None:
        routes = self.server.routes
        route = routes.get(self.path.partition("?")[0])
        status, content_type, body = route() if route else _text(404, f"try {', '.join(routes)}")
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "towpath"

    def log_message(self, format: str, *args: Any) -> None:
        """A probe every few seconds would drown the worker's own log."""
