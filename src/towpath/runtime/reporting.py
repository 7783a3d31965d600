"""Keeps the application's log handlers and observers off the reactor, which renews leases.

They may be slow, may block on a full pipe, and may call the queue themselves.
"""

import atexit
import contextlib
import contextvars
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from towpath.runtime.blocking import promise
from towpath.runtime.clock import monotonic
from towpath.runtime.platform import Lock, new_queue, on_reactor, start_thread

_BEHIND = 1_000  # reports that wait, at which a worker lets them catch up
_FULL = 20_000  # at which a thread that is stuck is given no more
_STUCK = 1  # seconds over one report
_PATIENCE = 5  # for the last reports, when a worker stops or the process exits
_IDLE = 1  # before the thread ends


class Reporter:
    """Makes calls in order, on a thread of its own. Its methods are for any thread."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._begin()

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._lock = Lock()
        self._calls: SimpleQueue[Callable[[], object]] = new_queue()
        self._has_thread = False
        self._busy_since: float | None = None
        self._dropped = 0

    def post(self, call: Callable[[], object]) -> None:
        if self._pid != os.getpid():  # a fork has no thread, and what waits is its parent's
            self._begin()
        with self._lock:
            if self._calls.qsize() >= _FULL and self.is_stuck():
                self._dropped += 1
                return
            self._calls.put(call)
            had_thread, self._has_thread = self._has_thread, True
        if not had_thread:
            try:
                start_thread(self._serve, self._name)
            except RuntimeError:  # Python is shutting down, or has no more threads
                self._has_thread = False

    def is_behind(self) -> bool:
        return self._calls.qsize() >= _BEHIND

    def is_stuck(self, seconds: float = _STUCK) -> bool:
        return (since := self._busy_since) is not None and monotonic() - since > seconds

    def flush(self) -> None:
        """Waits a few seconds at most for what has been posted."""
        if self._pid != os.getpid() or self.is_stuck(_PATIENCE):
            return
        if self._has_thread:
            flushed = promise()
            self.post(partial(flushed.set_result, None))
            with contextlib.suppress(TimeoutError):
                flushed.result(_PATIENCE if self._has_thread else 0)
        with contextlib.suppress(Empty):
            while not self._has_thread:  # none could be started
                self._make(self._calls.get_nowait())

    def _serve(self) -> None:
        while True:
            try:
                self._make(self._calls.get(timeout=_IDLE))
            except Empty:
                with self._lock:
                    if self._calls.empty():
                        self._has_thread = False
                        return
            if self._dropped:
                with self._lock:
                    dropped, self._dropped = self._dropped, 0
                message = "%d reports were dropped while the thread %s was blocked"
                self._make(partial(log.warning, message, dropped, self._name))

    def _make(self, call: Callable[[], object]) -> None:
        self._busy_since = monotonic()
        try:
            call()
        except BaseException:
            with contextlib.suppress(BaseException):  # it may be the log that fails
                log.exception("A log handler or an observer failed")
        self._busy_since = None


records = Reporter("towpath-log")
observations = Reporter("towpath-observers")  # apart, so that metrics outlast a blocked log


def flush() -> None:
    observations.flush()
    records.flush()


class _Log(logging.LoggerAdapter[logging.Logger]):
    """The logger `towpath`, as all of towpath's modules use it."""

    def isEnabledFor(self, level: int) -> bool:
        logger = self.logger
        if _bystander.disabled:
            _bystander.disabled = logger.disabled = False
        if not on_reactor():
            return logger.isEnabledFor(level)
        # That may wait for the logging module's lock, which is held while handlers are set up.
        return not logger.disabled and self.manager.disable < level >= logger.getEffectiveLevel()

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if not self.isEnabledFor(level):
            return
        logger = self.logger
        if not on_reactor():
            logger.log(level, msg, *args, stacklevel=2, **options)
            return
        file, line, function, _ = logger.findCaller(stacklevel=2)
        error = options.get("exc_info")
        error = error if isinstance(error, BaseException) else error and sys.exception()
        if records.is_behind() and records.is_stuck():
            error = None  # it would keep its frames' memory for as long as the log is blocked
        exc_info = (type(error), error, error.__traceback__) if error else None
        at = time.time()

        def make_and_handle() -> None:  # even a record factory is the application's code
            extra = options.get("extra")
            record = logger.makeRecord(
                logger.name, level, file, line, msg, args, exc_info, function, extra
            )
            record.created, record.msecs = at, float(int(at % 1 * 1000))
            logger.handle(record)

        records.post(partial(contextvars.copy_context().run, make_and_handle))


log = _Log(logging.getLogger("towpath"))
# dictConfig and fileConfig by default disable every logger that exists and that they do not name,
# which would hide even a dead job. This logger is never used, so it is disabled only by such a
# call. If `towpath` alone is disabled, the program meant it.
_bystander = logging.getLogger("towpath-bystander")


def _divert(record: logging.LogRecord) -> bool:
    if on_reactor():
        records.post(partial(logging.getLogger(record.name).handle, record))
        return False
    return True


for _library in ("asyncio", "psycopg"):  # they log on the reactor too
    logging.getLogger(_library).filters.insert(0, _divert)
atexit.register(flush)
