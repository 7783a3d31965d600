"""Sees what a task awaits. This is the one module that reads asyncio's private parts.

In doubt, it says that a task is busy, and the run then stays in place instead of parking.
"""

import asyncio
import collections
import concurrent.futures
import contextvars
import gc
import math
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_WAIT = asyncio.wait.__code__
_GROUP_EXIT = asyncio.TaskGroup.__aexit__.__code__
_WAIT_FOR = asyncio.wait_for.__code__
_ACQUIRES = (asyncio.Semaphore.acquire.__code__, asyncio.Lock.acquire.__code__)
_PRIMITIVES = ("asyncio.locks", "asyncio.queues")
_HOLDERS = (types.MethodType, types.AsyncGeneratorType, types.GeneratorType)
_CONTAINERS = (tuple, dict, collections.deque)
_MOST_OBJECTS = 500  # that a search for a timer looks at


class Awaited(NamedTuple):
    futures: list[asyncio.Future[Any]]  # whatever it is blocked on; none if it can run
    has_timer: bool  # an asyncio timeout is pending around that
    is_on_primitive: bool  # a semaphore, a lock, an event or a queue


def blocked_on(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    waiter: asyncio.Future[Any] | None = getattr(task, "_fut_waiter", None)
    return waiter if waiter is not None and not waiter.done() else None


def was_blocked_on(task: asyncio.Task[Any], finished: asyncio.Future[Any]) -> bool:
    return getattr(task, "_fut_waiter", None) is finished


def is_runnable(task: asyncio.Task[Any]) -> bool:
    return not task.done() and blocked_on(task) is None


def awaited_by(task: asyncio.Task[Any]) -> Awaited:
    if (waiter := blocked_on(task)) is None:
        return Awaited([], False, False)
    futures, has_timer, is_on_primitive = [waiter], False, False
    for coroutine, frame in _stack(task):
        if frame.f_code is _WAIT:
            futures = list(frame.f_locals["fs"])
            has_timer |= frame.f_locals["timeout"] is not None
        elif frame.f_code is _WAIT_FOR:
            has_timer |= frame.f_locals["timeout"] is not None
            if isinstance(inner := frame.f_locals["fut"], asyncio.Future):
                futures = [inner]
        elif frame.f_code is _GROUP_EXIT:
            futures = list(frame.f_locals["self"]._tasks)
        elif frame.f_globals.get("__name__") in _PRIMITIVES:
            is_on_primitive = True
        elif not has_timer and not str(frame.f_globals.get("__name__")).startswith(
            "towpath.handler"
        ):
            has_timer = _holds_timer(coroutine, task)
    return Awaited([*_pending(futures)], has_timer, is_on_primitive)


def is_at_lock(task: asyncio.Task[Any]) -> bool:
    """Whether it, or each task that it awaits, is blocked on a semaphore or a lock."""
    if any(frame.f_code in _ACQUIRES for _, frame in _stack(task)):
        return True
    futures = awaited_by(task).futures
    return bool(futures) and all(isinstance(f, asyncio.Task) and is_at_lock(f) for f in futures)


def _stack(task: asyncio.Task[Any]) -> Iterator[tuple[Any, types.FrameType]]:
    inner: Any = task.get_coro()
    while inner is not None:
        inner = getattr(inner, "__wrapped__", inner)
        if frame := getattr(inner, "cr_frame", None):
            yield inner, frame
            inner = inner.cr_await
        elif frame := getattr(inner, "ag_frame", None):
            yield inner, frame
            inner = inner.ag_await
        elif frame := getattr(inner, "gi_frame", None):
            yield inner, frame
            inner = inner.gi_yieldfrom
        elif type(inner).__name__.startswith(("async_generator_", "coroutine_wrapper")):
            inner = next(iter(gc.get_referents(inner)), None)
        else:
            return


def _pending(futures: list[asyncio.Future[Any]]) -> Iterator[asyncio.Future[Any]]:
    """With the members of each `gather`, and what each `shield` covers, in its place."""
    for future in futures:
        if members := getattr(future, "_children", None) or _shielded_by(future):
            yield from _pending(members)
        elif not future.done():
            yield future


def _shielded_by(future: asyncio.Future[Any]) -> list[asyncio.Future[Any]]:
    return [
        held
        for held in _held_by_callbacks(future, "asyncio.tasks", "shield.<locals>._outer")
        if isinstance(held, asyncio.Future) and not held.done()
    ]


def _held_by_callbacks(future: asyncio.Future[Any], module: str, name: str) -> Iterator[object]:
    for callback, _ in getattr(future, "_callbacks", None) or ():
        cells = getattr(callback, "__closure__", None)
        if cells and callback.__module__ == module and callback.__qualname__.startswith(name):
            yield from gc.get_referents(*cells)


def is_handling(task: asyncio.Task[Any], error: BaseException) -> bool:
    """Whether it is suspended in an `except`, a `finally` or a block's exit, with this error."""
    return any(each is error for inner, _ in _stack(task) for each in gc.get_referents(inner))


def _holds_timer(coroutine: object, task: asyncio.Task[Any]) -> bool:
    """A `with` block keeps its manager on the frame's stack, where only the collector shows it. The
    search goes on through managers, since a helper or an ExitStack may have entered the timeout.
    """
    pending = [each for each in gc.get_referents(coroutine) if _may_hold_timer(each)]
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if _is_pending_timer(each, task):
            return True
        pending += [
            held
            for held in gc.get_referents(each)
            if _may_hold_timer(held) or (type(held) in _CONTAINERS and len(held) < 50)
        ]
    return False


def _may_hold_timer(value: object) -> bool:
    kind = type(value)
    return kind in _HOLDERS or hasattr(kind, "__aexit__") or hasattr(kind, "__exit__")


def _is_pending_timer(value: Any, task: asyncio.Task[Any]) -> bool:
    if type(value) is asyncio.Timeout:
        return vars(value)["_task"] is task and vars(value)["_timeout_handler"] is not None
    if type(value).__module__.partition(".")[0] in ("anyio", "async_timeout"):
        return getattr(value, "deadline", None) not in (None, math.inf)
    return False


def has_failed(task: asyncio.Task[Any]) -> bool:
    """Unlike `task.exception()`, this leaves an error that nobody looks at to be logged."""
    return task.cancelled() or getattr(task, "_exception", None) is not None


def was_looked_at(task: asyncio.Task[Any]) -> bool:
    """Whether anybody may know how this finished task ended."""
    return not getattr(task, "_log_traceback", False)


def group_of(callback: Callable[..., object]) -> tuple[object, asyncio.Task[Any]] | None:
    """The TaskGroup whose callback this is, and the task that has entered it."""
    group = getattr(callback, "__self__", None)
    return (group, vars(group)["_parent_task"]) if isinstance(group, asyncio.TaskGroup) else None


def threads_behind(task: asyncio.Task[Any]) -> Iterator[concurrent.futures.Future[Any]]:
    """The work in a pool's threads that the task awaits, as through `asyncio.to_thread`."""
    for future in awaited_by(task).futures:
        for held in _held_by_callbacks(future, "asyncio.futures", "_chain_future."):
            if isinstance(held, concurrent.futures.Future):
                yield held


def context_of_callback(error: BaseException) -> contextvars.Context | None:
    """The context variables of the event loop's callback that raised this error, if one did."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(handle := frame.f_locals.get("self"), asyncio.Handle):
            context: contextvars.Context | None = getattr(handle, "_context", None)
            return context
    return None
