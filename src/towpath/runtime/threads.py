"""A thread pool whose threads never keep the process alive."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from towpath.runtime.blocking import promise

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreads(ThreadPoolExecutor):
    """The standard pool joins its threads at exit, so one stuck handler would hang a shutdown, and
    it refuses work once the main thread has ended. It is the base only because asyncio insists.

    Threads are woken one at a time, each by the one before, so that quick work is done by a thread
    that is awake already. Waking them all would have them fight over the GIL.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._work: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._calls: SimpleQueue[bool] = SimpleQueue()  # False tells a thread to end
        self._is_calling = False
        self._idle: list[None] = []  # an item for each idle thread; far cheaper than a Semaphore

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            self._idle.pop()
        except IndexError:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        future: Future[T] = promise()
        self._work.append((future, partial(fn, *args, **kwargs)))
        self._call_a_thread()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Lets each thread end when it is next idle, and waits for none."""
        self._calls.put(False)

    def _call_a_thread(self) -> None:
        if self._work and not self._is_calling:
            self._is_calling = True
            self._calls.put(True)

    def _serve(self) -> None:
        goes_on = True
        while goes_on:
            goes_on = self._calls.get()
            self._is_calling = False
            if not goes_on:
                self._calls.put(False)
            while self._do_next():
                pass

    def _do_next(self) -> bool:
        try:
            future, function = self._work.popleft()
        except IndexError:
            return False
        self._call_a_thread()
        try:
            settle = partial(future.set_result, function())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        self._idle.append(None)  # first, so that whoever this wakes finds the thread free
        settle()
        return True


class Waker:
    """Wakes one loop's tasks when their threads are done, many with one system call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: deque[asyncio.Future[None]] = deque()
        self._is_waking = False

    def when_done(self, thread: Future[Any]) -> asyncio.Future[None]:
        done = self._loop.create_future()
        thread.add_done_callback(lambda _: self._add(done))
        return done

    def _add(self, done: asyncio.Future[None]) -> None:
        self._due.append(done)
        if not self._is_waking:
            self._is_waking = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_waking = False
        while self._due:
            if not (done := self._due.popleft()).done():
                done.set_result(None)
