"""One call that a handler is in, and the blocks and steps around it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from towpath.storage.calls.journal import Entry
from towpath.storage.calls.waits import Line


class Call:
    """A step, a wait, a place in a line, or anything else that blocks until the run lets it on."""

    # Defaults live on the class, since most calls never change them.
    entry: Entry
    wake: "asyncio.Future[None] | Future[None] | None" = None  # while it blocks
    condition: Callable[[], bool] | None = None  # for waking it, unless that is its answer's turn
    outlasts_run = False  # it blocks even once the run is over
    error: BaseException | None = None  # what its step raised in this run
    handling: BaseException | None = None  # the exception that its caller is handling
    owes_cancel = False  # it was cancelled before it could know whether it may be
    blocks_loop = False  # it is a blocking call, made on an event loop's thread
    lines: tuple[Line, ...] = ()
    is_called = False  # its turn in one of those lines has come
    has_told = False  # those lines know that its run has not parked
    pin: str | None = None  # why the run must not park in it
    is_cut_off = False
    is_second = False  # of its name, which is in order only if the first was rolled back
    failures: tuple[Entry, ...] = ()  # of the calls that its step's function made

    def __init__(self, task: asyncio.Task[Any] | None) -> None:
        self.task = task  # None if it is not on the run's own event loop
        self.thread = threading.current_thread()
        self.around = enclosing.get()

    @property
    def step(self) -> "Call | None":
        """The step whose function made this call."""
        for each in reversed(self.around):
            if isinstance(each, Call) and each.wake is None and each.entry.turn is None:
                return each
        return None


class Scope:
    """The block of a named lease or a spend, in a job."""

    is_open = False
    lease: str | None = None  # its name, for a lease
    task: asyncio.Task[Any] | None = None

    def open(self) -> None:
        self.is_open = True
        enclosing.set((*enclosing.get(), self))

    def close(self) -> None:
        self.is_open = False
        enclosing.set(tuple(each for each in enclosing.get() if each is not self))

    async def before_step(self) -> None:
        """A step inside it is about to run."""

    def after_step(self) -> None:
        """A step inside it has an outcome to store."""


enclosing: ContextVar[tuple[Call | Scope, ...]] = ContextVar("towpath.enclosing", default=())


def wake(call: Call) -> None:
    if call.wake is not None and not call.wake.done():
        call.wake.set_result(None)


def current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
