"""Runs async handlers on the worker's event loop, where a cancellation stops them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from towpath.handler import awaiting
from towpath.handler.job import Job
from towpath.handler.registry import Handler
from towpath.handler.run import Run
from towpath.runtime.threads import Ending
from towpath.worker.executors import calling


class OnLoop:
    async def execute(self, handler: Handler, jobs: list[Job]) -> list[Ending]:
        for run in calling.runs_of(jobs):
            run.begin()
        if not handler.batching:  # its run's own task is stopped by the Cancel that it has already
            return [await calling.call_awaited(jobs, partial(handler.function, jobs[0]))]
        whole = await call_stoppably(jobs, calling.bind(handler.function, True, jobs))
        return calling.share_out(whole, jobs)


async def call_stoppably(jobs: list[Job], call: Callable[[], Awaitable[Any]]) -> Ending:
    task, runs = asyncio.current_task(), calling.runs_of(jobs)
    assert task
    stop = Cancel(task, runs)
    stop.jobs = jobs
    for run in runs:
        run.stop = stop
    stop()  # in case a reason came just before
    return await calling.call_awaited(jobs, call)


class Cancel:
    """The `stop` of runs that a task serves. It cancels the task once at most."""

    __slots__ = ("_is_done", "_runs", "_task", "jobs")

    def __init__(self, task: asyncio.Task[Any], runs: list[Run]) -> None:
        self._task, self._runs, self._is_done = task, runs, False
        self.jobs: list[Job] | None = None

    def __call__(self) -> None:
        if not self._is_done and calling.must_stop(self._runs):
            self._is_done = True
            self._runs[0].context.on_loop(self._cancel)

    def _cancel(self) -> None:
        if self._runs[0].stop is not self:  # the call has ended, or has moved to a thread
            return
        tasks = [self._task]
        for job in self.jobs or ():
            if job._flow and job._flow.tasks:
                tasks += job._flow.tasks.live
        # Nothing can stop these, so their runs keep their slots until they have ended.
        threads = [thread for task in tasks for thread in awaiting.threads_behind(task)]
        for run in self._runs:
            run.other_threads = threads
        # `cancelling` alone proves nothing: before Python 3.13, a failed TaskGroup leaves it set.
        if not (self._runs[0].context.is_loop_ending and self._task.cancelling()):
            self._task.cancel()
