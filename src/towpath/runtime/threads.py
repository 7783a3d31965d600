"""Threads that never keep the process alive, and waking an event loop from them."""

import asyncio
import contextlib
import contextvars
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from msgspec import Struct

from towpath.runtime.blocking import promise, result_of

P = ParamSpec("P")
T = TypeVar("T")


class Ending(Struct, frozen=True):
    """A value, since an asyncio future cannot carry a StopIteration or a SystemExit."""

    result: Any = None
    error: BaseException | None = None


def unwrap(ending: Ending) -> Any:
    if ending.error is not None:
        raise ending.error
    return ending.result


thread_setups: list[Callable[[], object]] = []  # called as each thread of `in_thread` begins
thread_cleanups: list[Callable[[], object]] = []  # and as it ends


def in_thread(function: Callable[[], Any]) -> Future[Ending]:
    """A thread of its own, so that what the function keeps for its thread ends with it."""
    future: Future[Ending] = promise()

    def run() -> None:
        try:
            for setup in thread_setups:
                setup()
            ending = Ending(function())
        except BaseException as error:
            ending = Ending(error=error)
        try:
            for cleanup in thread_cleanups:
                cleanup()
        finally:
            future.set_result(ending)

    variables = contextvars.copy_context()
    threading.Thread(target=variables.run, args=(run,), name="towpath-step", daemon=True).start()
    return future


async def outlast(thread: Future[Ending]) -> Any:
    """Its result. A cancellation of the caller is raised only once the thread has ended."""
    cancel = None
    while not thread.done():
        try:
            await result_of(thread)
        except asyncio.CancelledError as error:
            cancel = error
    if cancel:
        raise cancel
    return unwrap(thread.result())


_Work = tuple[Future[Any], Callable[[], Any]]


class DaemonThreads:
    """ThreadPoolExecutor joins its threads at exit, so one stuck handler would hang a shutdown, and
    it refuses work once the main thread has ended. This pool does neither.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._work: SimpleQueue[_Work | None] = SimpleQueue()  # None tells a thread to end
        self._is_shut_down = False
        self._idle: list[None] = []  # an item for each idle thread; far cheaper than a Semaphore

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = promise()
        work = future, partial(fn, *args, **kwargs)
        try:
            self._idle.pop()
        except IndexError:
            threading.Thread(
                target=self._serve, args=([work],), name=self._name, daemon=True
            ).start()
        else:
            self._work.put(work)
        return future

    def shutdown(self) -> None:
        """Lets each thread end when it is next idle, and waits for none."""
        self._is_shut_down = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop()
                self._work.put(None)

    def _serve(self, first: list[_Work]) -> None:
        self._do(first.pop())  # so that this frame does not keep the work's memory
        while self._do(self._work.get()):
            pass

    def _do(self, work: _Work | None) -> bool:
        if work is None:
            return False
        future, function = work
        try:
            settle = partial(future.set_result, function())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        self._idle.append(None)  # first, so that whoever this wakes finds the thread free
        settle()
        if self._is_shut_down:
            self.shutdown()
        return True


class Waker:
    """Calls back on one loop from other threads, with one system call for many callbacks. That
    makes stored steps 1.16 times as fast (`scripts/benchmark steps`).
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: deque[Callable[[], object]] = deque()
        self._is_waking = False

    def soon(self, callback: Callable[[], object]) -> None:
        self._due.append(callback)
        if not self._is_waking:
            self._is_waking = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._wake, context=contextvars.Context())

    def _wake(self) -> None:
        self._is_waking = False
        try:
            while self._due:
                self._due.popleft()()
        finally:
            if self._due:  # one has raised, which must not strand the others
                self.soon(tuple)


def waker_of(loop: asyncio.AbstractEventLoop) -> Waker:
    """The one that this loop's other callers are using, or else a new one."""
    return _wakers.get(id(loop)) or _wakers.setdefault(id(loop), Waker(loop))


_wakers: "weakref.WeakValueDictionary[int, Waker]" = weakref.WeakValueDictionary()
