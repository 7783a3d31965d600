"""One definition of each operation serves both `await` and `.sync`.

An operation is a coroutine that waits only through `result_of`. Under `run_blocking` that blocks
the thread instead of suspending, so the coroutine runs straight through with no event loop.
"""

import asyncio
import functools
import inspect
import logging
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from towpath.errors import TowpathError
from towpath.runtime.platform import new_future, on_reactor

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")

# The operation that is being run straight through, and its thread. Not a thread's local, which
# greenlets share if gevent came late. Tasks and threads inherit a context, hence the two checks.
_blocked: ContextVar[tuple[Any, int] | None] = ContextVar("towpath_blocked", default=None)


def is_blocking() -> bool:
    blocked = _blocked.get()
    return blocked is not None and blocked[0].cr_running and blocked[1] == threading.get_ident()


def run_blocking(operation: Coroutine[Any, Any, T]) -> T:
    token = _blocked.set((running := _awaiting(operation), threading.get_ident()))
    try:
        running.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    finally:
        _blocked.reset(token)
    running.close()
    raise RuntimeError("A blocking call tried to wait on an event loop.")


async def _awaiting(operation: Coroutine[Any, Any, T]) -> T:
    """A wrapped or compiled coroutine may not say whether it is running. This one does."""
    return await operation


def as_not_blocking(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """For a call during which an event loop may run other work on this thread."""
    token = _blocked.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        _blocked.reset(token)


async def result_of(future: Future[T]) -> T:
    if not is_blocking():
        return await asyncio.wrap_future(future)
    if on_reactor() and not future.done():
        future.cancel()
        raise TowpathError(
            "A blocking call was made on towpath's own database thread, as from a finaliser or a "
            "callback, where it would wait for itself. Make it from another thread."
        )
    return future.result()


async def pause(seconds: float) -> None:
    if is_blocking():
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


def promise() -> Future[Any]:
    """A future that a waiter cannot cancel for the others."""
    future: Future[Any] = new_future()
    future.set_running_or_notify_cancel()
    return future


class Block(AbstractAsyncContextManager[Any]):
    """An `async with` block that blocking code can enter by `with`."""

    def __enter__(self) -> Self:
        run_blocking(self.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        run_blocking(self.__aexit__(kind, error, traceback))


class SyncBase(Generic[Owner]):
    """The base of each `.sync` object."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Owner) -> None:
        self._owner = owner


def blocking(
    method: Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[SyncBase[Any], P], T]:
    """The method of a SyncBase that runs its owner's `method` to the end."""

    def call(self: SyncBase[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        # By name, so that a subclass's override or a test's patch counts here too.
        result: T = run_blocking(getattr(self._owner, method.__name__)(*args, **kwargs))
        return result

    functools.update_wrapper(call, method, updated=())  # not the mark of a coroutine function
    return call


AWAIT_IT = "awaited, so it did nothing. Add `await`, or in blocking code go through `.sync`."
ENTER_IT = "entered, so it limited nothing. Put the work in an `async with` or a `with` block."


class Unused:
    """Logs an error if it is dropped while it still has a name."""

    def __init__(self, name: str, advice: str) -> None:
        self.name: str | None = name
        self._advice = advice

    def __del__(self) -> None:
        if self.name:
            logging.getLogger("towpath").error(
                "%s() was called but never %s", self.name, self._advice
            )


def must_await(
    method: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Logs an error for a call that is dropped. Python's own warning shows once, if at all."""

    async def started(witness: Unused, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        witness.name = None
        return await call()

    def call(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return started(Unused(method.__qualname__, AWAIT_IT), lambda: method(*args, **kwargs))

    started.__qualname__ = method.__qualname__
    functools.update_wrapper(call, method)
    # mock.patch and frameworks ask whether this is a coroutine function, and go by a mark.
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(call)
    else:
        # On 3.11 this flag of the code is the mark, and does not change how the function runs.
        code = call.__code__
        call.__code__ = code.replace(co_flags=code.co_flags | inspect.CO_COROUTINE)
    return call
