"""Keeps what a handler starts on the event loop from ending that loop, or else counts it against
the job.

asyncio lets SystemExit and KeyboardInterrupt out of any task or callback, past whoever awaits it.
"""

import asyncio
import contextvars
import traceback
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from towpath.errors import TowpathError
from towpath.handler import awaiting
from towpath.handler.batch import jobs_in
from towpath.handler.job import new_task_of, running_job
from towpath.handler.run import Run
from towpath.handler.tasks import Node
from towpath.runtime.reporting import log

T = TypeVar("T")


_EXITS = (SystemExit, KeyboardInterrupt)


class TaskExit(BaseException):
    """Stands for an exit in a handler's task. Like the exit, it passes `except Exception`."""


class _Contained(Coroutine[Any, Any, T]):
    """Not an `async def` around it, which would hide the coroutine from debuggers and anyio, and
    leave it unawaited if its task were cancelled before it began.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T], node: Node | None) -> None:
        self.__wrapped__ = self._coroutine = coroutine
        self._node = node

    def send(self, value: Any) -> Any:
        return self._move(self._coroutine.send, value)

    def throw(self, *exception: Any) -> Any:
        return self._move(self._coroutine.throw, *exception)

    def _move(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        if node := self._node:
            node.moves()
        try:
            awaited = resume(*arguments)
        except _EXITS as error:
            raise _in_place_of(error) from error
        if node:
            node.tree.blocks(node, awaited)
        return awaited

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)


def _in_place_of(error: BaseException) -> TaskExit:
    return TaskExit(f"a task that the handler started raised {error!r}")


def contain_tasks(loop: asyncio.AbstractEventLoop) -> Callable[[], None]:
    """Wraps the tasks that handlers start, and no others. That also shows each to its run, which
    has to know when they have stopped moving. Returns what undoes it.
    """
    before: Any = loop.get_task_factory()

    def create(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        node = None
        if jobs_in() and asyncio.iscoroutine(coroutine):
            node = new_task_of(running_job.get(None), loop)
            coroutine = _Contained(coroutine, node)
        task = (
            before(loop, coroutine, **options)
            if before
            else asyncio.Task(coroutine, loop=loop, **options)
        )
        if node and node.task is None:
            node.tree.adopt(task, node)
        return task

    def undo() -> None:
        if not loop.is_closed() and loop.get_task_factory() is create:
            loop.set_task_factory(before)

    loop.set_task_factory(create)
    return undo


class WorkerTask(asyncio.Task[T]):
    """Notices a handler that cancels it, as one does that cancels all tasks to clean up."""

    def cancel(self, msg: Any = None) -> bool:
        _fail_runs(None, TowpathError("the handler cancelled the task of its own worker"))
        return super().cancel(msg)


def fail_runs_that_exited(error: BaseException | None) -> list[Run]:
    """Finds the runs whose callback raised it, and has it fail them."""
    if isinstance(error, _EXITS) and (variables := awaiting.context_of_callback(error)) is not None:
        return _fail_runs(variables, error)
    return []


def _is_from_uvloop_callback(error: BaseException) -> bool:
    """uvloop's frames do not say whose callback it was. A signal's handler is the program's own."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return "uvloop.loop.Handle._run" in names and not any("signal" in name for name in names)


def _fail_runs(variables: contextvars.Context | None, error: BaseException) -> list[Run]:
    runs = [job._port for job in jobs_in(variables) if isinstance(job._port, Run)]
    for run in runs:
        run.fault = run.fault or error
    return runs


def run_to_end(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None]) -> None:
    """For a loop that is the worker's own. It goes on if a handler stops it or exits through it."""
    task = WorkerTask(work, loop=loop)
    task.add_done_callback(lambda _: loop.stop())
    while not task.done():
        try:
            loop.run_forever()
        except _EXITS as error:
            if not (runs := fail_runs_that_exited(error)) and not _is_from_uvloop_callback(error):
                raise
            message = "%s left a callback on the event loop that raised %r. The worker goes on."
            log.warning(message, runs[0] if runs else "A handler", error)
            for run in runs:
                if run.task and not run.thread:
                    run.task.cancel()
    loop.call_soon(loop.stop)  # so that no order to stop is left for whoever runs it next
    loop.run_forever()
    task.result()
