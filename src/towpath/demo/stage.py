"""A throwaway database with worker processes, of which nothing is left afterwards."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psycopg

import towpath
from towpath import Queue, TowpathError
from towpath.embedded import throwaway
from towpath.worker.supervisor import WorkerProcess

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class DemoFailed(TowpathError):
    """The database does not show what should have happened."""


class Stage:
    def __init__(self, url: str, queue: Queue, log: IO[bytes]) -> None:
        self.queue = queue
        self._url = url
        self._log = log
        self._workers: dict[int, WorkerProcess] = {}

    def start_worker(self, *flags: str) -> None:
        command = [sys.executable, "-m", "towpath", "worker", "towpath.demo.app:queue"]
        command += ["--database-url", self._url, "--log-level", "error", *flags]
        worker = WorkerProcess(
            command,
            cwd=Path(towpath.__file__).parent.parent,  # no file of the user's gets imported
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self._workers[worker.process.pid] = worker

    def kill_worker(self, pid: int) -> None:
        worker = self._workers.pop(pid)
        worker.process.kill()
        worker.process.wait()
        worker.poll()

    def kill_workers(self) -> None:
        for pid in list(self._workers):
            self.kill_worker(pid)

    def check_workers(self) -> None:
        if any(worker.poll() is not None for worker in self._workers.values()):
            size = os.fstat(self._log.fileno()).st_size
            said = os.pread(self._log.fileno(), 3000, max(size - 3000, 0)).decode(errors="replace")
            raise DemoFailed(f"A worker has exited by itself. The workers' log ends:\n{said}")

    def add_address(self, customer: str) -> None:
        with psycopg.connect(self._url) as connection:
            row = [customer, f"billing@{customer}.example"]
            connection.execute("INSERT INTO address VALUES (%s, %s)", row)


@contextlib.contextmanager
def open_stage() -> Iterator[Stage]:
    def ignore_signals() -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)

    def interrupt(number: int, frame: object) -> None:
        ignore_signals()  # a second one must not cut the tidying short
        raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for number in _SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        url = stack.enter_context(throwaway())
        queue = stack.enter_context(Queue(url))
        stage = Stage(url, queue, stack.enter_context(tempfile.TemporaryFile()))
        stack.callback(stage.kill_workers)
        stack.callback(ignore_signals)
        queue.sync.migrate()
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE address (customer text PRIMARY KEY, email text)")
        yield stage
