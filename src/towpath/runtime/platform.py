"""Threads that are the system's own even under gevent, and what Windows lacks.

gevent turns threads into greenlets, before or after this is imported. The reactor must not be one:
asyncio marks a whole system thread as running its loop, so Django would refuse every query, and a
busy request would hold up the renewal of leases.
"""

import _thread
import asyncio
import atexit
import collections
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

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


def on_reactor() -> bool:
    return isinstance(asyncio._get_running_loop(), ReactorLoop)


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


def new_future() -> Future[Any]:
    """One that any thread may settle, and any thread or greenlet wait for."""
    return _GeventFuture() if _under_gevent() else Future()


class _GeventFuture(Future[T]):
    """On gevent's own locks, a greenlet that only another thread can wake counts as deadlocked."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = threading.Condition(Lock())

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            loop = sys.modules["gevent"].get_hub().loop
            settled = sys.modules["gevent.event"].Event()
            self.add_done_callback(lambda _: loop.run_callback_threadsafe(settled.set))
            with loop.async_() as something_to_wait_for:
                something_to_wait_for.start(lambda: None)
                if not settled.wait(timeout):
                    raise TimeoutError
        return super().result()


def require_posix(what: str) -> None:
    if not hasattr(os, "register_at_fork"):
        raise ConfigurationError(
            f"{what} needs Linux or macOS, or WSL on Windows. On this system towpath can only "
            "enqueue and look at jobs, in a database that TOWPATH_DATABASE_URL names."
        )
