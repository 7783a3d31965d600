"""Threads that are the system's own even under gevent, and what Windows lacks.

gevent turns threads into greenlets, before or after this is imported. The reactor must not be one:
asyncio marks a whole system thread as running its loop, so Django would refuse every query, and a
busy request would hold up the renewal of leases.
"""

import _thread
import asyncio
import atexit
import collections
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partialmethod
from typing import TYPE_CHECKING, Any, TypeVar

from towpath.errors import ConfigurationError
from towpath.runtime import clock

T = TypeVar("T")

# gevent leaves this one alone. Hold it only over code that does not wait.
Lock = _thread.RLock


# greenlet crashes if Python ends a thread during a switch, and destroying a hub makes one.
# So the exit waits for that, and lets none begin. By process id, since a fork may find it held.
_destroying_hub: collections.defaultdict[int, _thread.RLock] = collections.defaultdict(Lock)
atexit.register(lambda: _destroying_hub[os.getpid()].acquire(timeout=5))


class ReactorLoop(clock.Loop):
    """Marks its thread as a reactor's."""


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def on_reactor() -> bool:
    return isinstance(running_loop(), ReactorLoop)


def _under_gevent() -> bool:
    return "gevent.monkey" in sys.modules and sys.modules["gevent.monkey"].is_anything_patched()


def refuse_eventlet() -> None:
    patcher = sys.modules.get("eventlet.patcher")
    if patcher and patcher.is_monkey_patched("thread"):
        raise ConfigurationError(
            "towpath cannot open connections of its own under eventlet's patched threads. Use "
            "gevent, or enqueue with connection= on a Queue(migrate=False)."
        )


def can_wait_on_sockets() -> bool:
    """Whether a caller's own thread or loop can. Windows' loop cannot, and greenlets must not."""
    return sys.platform != "win32" and not _under_gevent()


def start_thread(target: Callable[[], object], name: str) -> None:
    """A thread of the system, which does not keep the process alive."""
    if not _under_gevent():
        threading.Thread(target=target, name=name, daemon=True).start()
        return

    def run() -> None:
        try:
            target()
        finally:
            with _destroying_hub[os.getpid()]:
                sys.modules["gevent"].get_hub().destroy()  # each has one, with descriptors

    sys.modules["gevent.monkey"].get_original("_thread", "start_new_thread")(run, ())


def new_queue() -> "queue.SimpleQueue[Any]":
    """One for the system's threads. gevent replaces the class with one for greenlets."""
    made: queue.SimpleQueue[Any] = (
        sys.modules["gevent.monkey"].get_original("queue", "SimpleQueue")()
        if _under_gevent()
        else queue.SimpleQueue()
    )
    return made


def new_future() -> Future[Any]:
    """One that any thread may settle, and any thread or greenlet wait for."""
    return _GeventFuture() if _under_gevent() else Future()


class _GeventFuture(Future[T]):
    """A Future's own lock is gevent's here, and gevent reports a deadlock when a greenlet waits for
    a lock that another thread holds. So each method takes a lock of the system first, and the
    inner one is never contended. Callbacks are kept apart, to run outside both.
    """

    def __init__(self) -> None:
        super().__init__()
        self._outer_lock = Lock()
        self._callbacks_due: list[Callable[[Future[T]], object]] = []

    def _locked(self, method: Callable[..., Any], *arguments: Any) -> Any:
        callbacks = []
        with self._outer_lock:
            answer = method(self, *arguments)
            if Future.done(self):
                callbacks, self._callbacks_due = self._callbacks_due, []
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                logging.getLogger("concurrent.futures").exception("A future's callback failed")
        return answer

    if not TYPE_CHECKING:
        done = partialmethod(_locked, Future.done)
        cancel = partialmethod(_locked, Future.cancel)
        cancelled = partialmethod(_locked, Future.cancelled)
        set_running_or_notify_cancel = partialmethod(_locked, Future.set_running_or_notify_cancel)
        set_result = partialmethod(_locked, Future.set_result)
        set_exception = partialmethod(_locked, Future.set_exception)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        self._locked(lambda _: self._callbacks_due.append(fn))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        error: BaseException | None = self._locked(Future.exception)
        return error

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        value: T = self._locked(Future.result)
        return value

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            loop = sys.modules["gevent"].get_hub().loop
            settled = sys.modules["gevent.event"].Event()
            self.add_done_callback(lambda _: loop.run_callback_threadsafe(settled.set))
            with loop.async_() as something_to_wait_for:
                something_to_wait_for.start(lambda: None)
                if not settled.wait(timeout):
                    raise TimeoutError


def require_posix(what: str) -> None:
    if not hasattr(os, "register_at_fork"):
        raise ConfigurationError(
            f"{what} needs Linux or macOS, or WSL on Windows. On this system towpath can only "
            "enqueue and look at jobs, in a database that TOWPATH_DATABASE_URL names."
        )
