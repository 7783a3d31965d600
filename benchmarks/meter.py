"""Counts connections and round trips, as a proxy in front of the benchmark's own server."""

import contextlib
import socket
import tempfile
import threading
import time
from collections.abc import Iterator

from psycopg.conninfo import conninfo_to_dict

from benchmarks.trial import Trial, url_for


class Meter:
    def __init__(self, url: str) -> None:
        self.url = url
        self.round_trips = 0
        self.claims = 0  # and hand-ins, which are the same call
        self.busy_seconds = 0.0  # from each request to the end of its reply
        self._asked_at: dict[socket.socket, float] = {}
        self._lock = threading.Lock()

    @property
    def connections(self) -> int:
        return len(self._asked_at)

    def accept(self, listener: socket.socket, address: str) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.socket(socket.AF_UNIX)
                server.connect(address)
                for relay in (self._requests, self._replies):
                    threading.Thread(target=relay, args=(client, server), daemon=True).start()

    def _requests(self, client: socket.socket, server: socket.socket) -> None:
        with client, server, contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                self._asked_at[client] = time.monotonic()
                with self._lock:
                    self.claims += data.count(b"_call_exchange_")
                server.sendall(data)
        self._asked_at.pop(client, None)

    def _replies(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError), server.makefile("rb") as stream:
            while header := stream.read(5):
                body = stream.read(int.from_bytes(header[1:]) - 4)
                if header.startswith(b"Z"):  # ReadyForQuery, which ends each round trip
                    now = time.monotonic()
                    with self._lock:
                        self.round_trips += 1
                        self.busy_seconds += now - self._asked_at.get(client, now)
                client.sendall(header + body)


@contextlib.contextmanager
def metered(trial: Trial) -> Iterator[Meter]:
    given = conninfo_to_dict(trial.url)
    name = f".s.PGSQL.{given['port']}"
    # Not under TMPDIR, which can be too long for a socket's path.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{folder}/{name}")
        listener.listen()
        meter = Meter(url_for(trial.url, trial.name, host=folder))
        address = f"{given['host']}/{name}"
        threading.Thread(target=meter.accept, args=(listener, address), daemon=True).start()
        try:
            yield meter
        finally:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
