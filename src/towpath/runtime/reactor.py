"""The thread that owns a queue's database traffic.

Callers on any thread or event loop hand it work. No handler runs here, so none can hold up a
heartbeat by blocking its own loop.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from towpath.errors import DatabaseUnavailable
from towpath.runtime.blocking import promise
from towpath.runtime.platform import (
    Lock,
    ReactorLoop,
    new_future,
    new_queue,
    refuse_eventlet,
    start_thread,
)

P = ParamSpec("P")
T = TypeVar("T")


class Closed(DatabaseUnavailable):
    """Unlike an outage, this is not worth waiting out."""


def closed() -> DatabaseUnavailable:
    return Closed("The queue was closed while this call was under way.")


class _ThreadForEach(ThreadPoolExecutor):
    """Starts a daemon thread for each blocking part of connecting: DNS, files and password
    functions. It subclasses ThreadPoolExecutor only because asyncio accepts no other executor.
    """

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future: Future[T] = promise()
        start_thread(run, "towpath-lookup")
        return future


class Reactor:
    def __init__(self) -> None:
        refuse_eventlet()
        self.loop: asyncio.AbstractEventLoop
        self._lock = Lock()  # re-entrant, since a finaliser may call stop() at any point
        self._accepting = True
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopped: Future[None] = promise()
        # The thread makes its own loop, since gevent ties a socket to the thread that made it.
        made: SimpleQueue[OSError | None] = new_queue()
        start_thread(lambda: self._serve(made), "towpath-database")
        if error := made.get():
            raise error

    def soon(self, callback: Callable[..., object], *arguments: object) -> bool:
        """Runs `callback` on the reactor. Returns False, and does not, if that has stopped."""
        with self._lock:
            if self._accepting:
                # An empty context, so that the caller's variables do not live on here.
                self.loop.call_soon_threadsafe(callback, *arguments, context=contextvars.Context())
            return self._accepting

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Work that has begun goes on to its end even if its caller is cancelled, so that no
        connection is left in the middle of a call.
        """
        future: Future[T] = new_future()
        if not self.soon(self._begin, work, future):
            work.close()
            future.set_exception(closed())
        return future

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """From the reactor itself: starts a task and keeps it from being collected."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self) -> Future[None]:
        """Cancels what is still running, and ends the thread."""
        with self._lock:
            if self._accepting:
                self._accepting = False
                self.loop.call_soon_threadsafe(self.loop.stop)
        stopped: Future[None] = promise()  # a new one, as gevent may have come since the start
        self._stopped.add_done_callback(lambda _: stopped.set_result(None))
        return stopped

    def _begin(self, work: Coroutine[Any, Any, T], future: Future[T]) -> None:
        def finish(task: asyncio.Task[T]) -> None:
            if error := closed() if task.cancelled() else task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())

        if future.set_running_or_notify_cancel():
            self.spawn(work).add_done_callback(finish)
        else:
            work.close()

    def _serve(self, made: "SimpleQueue[OSError | None]") -> None:
        try:
            self.loop = ReactorLoop()
        except OSError as error:  # no descriptors are left
            made.put(error)
            return
        self.loop.set_default_executor(_ThreadForEach())
        made.put(None)
        try:
            self.loop.run_forever()
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.close()
        finally:
            self._stopped.set_result(None)


async def wait_for(event: asyncio.Event, timeout: float | None) -> None:
    """Until the event is set or the time is up. The caller clears it, before it looks for work."""
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await event.wait()
