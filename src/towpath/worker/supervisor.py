"""Keeps several worker processes running.

Each has a socket to the supervisor. Orders to stop go over that rather than as signals: a terminal
or a service manager signals every process, and a forwarded copy would count as the second one.
"""

import contextlib
import ctypes
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log

_VARIABLE = "TOWPATH_SUPERVISION"
_STARTED, _DRAIN, _HAND_BACK = b"s", b"d", b"h"
_PR_SET_PDEATHSIG = 1

_TICK = 0.05
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30
_STEADY = 30  # a worker that has run this long starts its backoff afresh
_FAILED_STARTS = 5
_KILL_AFTER = 10  # from the order to hand jobs back
_RESTART_DRAIN = 2


class Supervision:
    """A worker's end of the socket."""

    def __init__(self, number: int, link: socket.socket) -> None:
        self.number = number
        # Until there is a worker to stop, there are no jobs to hand back.
        self.on_stop: Callable[[bool], None] = lambda now: os._exit(0)
        self._link = link

    @classmethod
    def inherit(cls) -> Self | None:
        """If a supervisor started this process, ties its life to the supervisor's."""
        if not (setting := os.environ.pop(_VARIABLE, None)):
            return None
        number, descriptor = map(int, setting.split())
        os.set_inheritable(descriptor, False)
        if sys.platform == "linux":  # works even while a handler holds the GIL
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        supervision = cls(number, socket.socket(fileno=descriptor))
        threading.Thread(target=supervision._obey, name="towpath-orders", daemon=True).start()
        return supervision

    def report_started(self) -> None:
        with contextlib.suppress(OSError):
            self._link.send(_STARTED)

    def _obey(self) -> None:
        with contextlib.suppress(OSError):
            while order := self._link.recv(1):
                self.on_stop(order == _HAND_BACK)
        os._exit(1)


class WorkerProcess:
    """A `towpath worker` that does not outlive this process. `options` are Popen's."""

    def __init__(self, command: list[str], number: int = 0, **options: Any) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            variables = {**os.environ, _VARIABLE: f"{number} {theirs.fileno()}"}
            self.process = subprocess.Popen(
                command, env=variables, pass_fds=[theirs.fileno()], **options
            )
        self._link.setblocking(False)
        self.born = monotonic()
        self.started = False

    def poll(self) -> int | None:
        code = self.process.poll()
        with contextlib.suppress(OSError):
            self.started = self.started or self._link.recv(1) == _STARTED
        if code is not None:
            self._link.close()
        return code

    def order(self, order: bytes) -> None:
        with contextlib.suppress(OSError):
            self._link.send(order)


@dataclass
class _Slot:
    number: int
    child: WorkerProcess | None = None
    start_at: float = 0  # infinite once its burst is over
    deaths: int = 0
    failed_starts: int = 0


class Supervisor:
    """Runs `command`, which must be a worker's, `count` times. For the main thread."""

    def __init__(
        self, command: list[str], count: int, burst: bool, shutdown_timeout: float | None
    ) -> None:
        self._command = command
        self._count = count
        self._burst = burst
        self._shutdown_timeout = math.inf if shutdown_timeout is None else shutdown_timeout
        self._failed = False
        self.signals = 0

    def run(self) -> int:
        """Returns the exit code."""
        with self.hearing_signals():
            return self.run_until(lambda: False)

    @contextlib.contextmanager
    def hearing_signals(self) -> Iterator[None]:
        def hear(number: int, frame: object) -> None:
            self.signals += 1

        before = {number: signal.signal(number, hear) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run_until(self, outdated: Callable[[], bool]) -> int:
        slots = [_Slot(number) for number in range(self._count)]
        self._failed = False
        try:
            self._keep_running(slots, lambda: self.signals > 0 or outdated())
        finally:
            self._stop([slot.child for slot in slots if slot.child])
        return int(self._failed)

    def _keep_running(self, slots: list[_Slot], over: Callable[[], bool]) -> None:
        # One starts before the rest, so that a mistake in the set-up is reported once.
        proven = False
        while not over() and any(slot.start_at < math.inf for slot in slots):
            for slot in slots if proven else slots[:1]:
                if child := slot.child:
                    code = child.poll()
                    proven = proven or child.started
                    if child.started:
                        slot.failed_starts = 0
                    if code is not None and not self.signals:
                        self._bury(slot, child, code, proven)
                elif monotonic() >= slot.start_at:
                    slot.child = WorkerProcess(self._command, slot.number)
            left = [slot for slot in slots if slot.start_at < math.inf]
            hopeless = left and all(slot.failed_starts >= _FAILED_STARTS for slot in left)
            if hopeless or (slots[0].failed_starts and not proven):
                log.error("The workers cannot start")
                self._failed = True
                return
            time.sleep(_TICK)

    def _bury(self, slot: _Slot, child: WorkerProcess, code: int, restart: bool) -> None:
        slot.child = None
        if self._burst and child.started:
            if code == 0:
                slot.start_at = math.inf
                return
            self._failed = True  # the jobs that it held may outlast the burst
        now = monotonic()
        slot.failed_starts += not child.started
        slot.deaths = 1 if child.started and now - child.born > _STEADY else slot.deaths + 1
        wait = min(_FIRST_BACKOFF * 2 ** min(slot.deaths - 1, 10), _LONGEST_BACKOFF)
        slot.start_at = now + wait
        if restart:
            message = "Worker process %d %s. Another starts in %g s"
            log.warning(message, child.process.pid, _ending(code), wait)

    def _stop(self, children: list[WorkerProcess]) -> None:
        patience = self._shutdown_timeout
        if not self.signals and patience == math.inf:
            patience = _RESTART_DRAIN
        hand_back_at, kill_at = monotonic() + patience, math.inf
        for child in children:
            child.order(_DRAIN)
        while running := [child for child in children if child.poll() is None]:
            now = monotonic()
            if kill_at == math.inf and (self.signals > 1 or now >= hand_back_at):
                kill_at = now + _KILL_AFTER
                for child in running:
                    child.order(_HAND_BACK)
            elif now >= kill_at:
                for child in running:
                    child.process.kill()
            time.sleep(_TICK)
        for child in children:
            if child.started and (code := child.process.returncode):
                log.warning("Worker process %d %s", child.process.pid, _ending(code))
                self._failed = True


def _ending(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
