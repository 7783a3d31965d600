"""Gathers the runs of a batch task, which a worker holds anyway, and calls it once for them.

Each run keeps its own task, middleware, lease and outcome. Only the call is shared.
"""

import asyncio
import contextvars
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any

from towpath.handler.batch import BatchFunction
from towpath.handler.job import Job
from towpath.handler.registry import Handler
from towpath.handler.run import Context, Run
from towpath.runtime.blocking import promise
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.runtime.threads import Ending
from towpath.worker.executors.calling import Executor, batch_variables

_REFILL = 0.25  # for a claim to fill the slots that a batch has freed


@dataclass(eq=False)
class _Member:
    run: Run
    job: Job
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)
    joined_at: float = field(default_factory=monotonic)
    ending: Future[Ending] = field(default_factory=promise)
    frames: TracebackType | None = None  # of its error, as the function left it


class Gathering:
    """The runs of one batch task. It lives on the handlers' loop."""

    def __init__(self, context: Context, handler: Handler, executor: Executor) -> None:
        assert handler.batching
        assert isinstance(handler.function, BatchFunction)
        self.handler = handler
        self._function = handler.function
        self._context = context
        self._executor = executor
        self._size, self._wait = handler.batching.size, handler.batching.wait
        self._waiting: dict[_Member, None] = {}  # in order of arrival
        self._timer: asyncio.TimerHandle | None = None
        self._calls: set[object] = set()
        self._refilled_by = 0.0
        self._warned = False
        self._expected: set[Run] | None = None

    async def join(self, run: Run, job: Job) -> Any:
        """Returns this job's result, or raises its error, once its batch has run."""
        self._function.load(job.payload)  # so that an item which does not fit fails alone
        member = _Member(run, job)
        self._waiting[member] = None
        self._warn_if_cramped(run)
        self._no_longer_expect(run)
        ending = asyncio.wrap_future(member.ending)
        while not ending.done():
            try:
                await asyncio.shield(ending)
            except asyncio.CancelledError:
                # Once the call has begun, the run's slot is held until that has really stopped.
                if member in self._waiting or run.thread:
                    self._waiting.pop(member, None)
                    raise
        result, error = ending.result()
        if error is not None:
            # Jobs may share one exception, which would otherwise gather all of their frames.
            raise BaseException.with_traceback(error, member.frames)
        return result

    def expect(self, runs: list[Run]) -> None:
        """The next batch is these, which have yet to begin, less any that end before they join."""
        self._expected, self._warned = set(runs), True

    def watch(self, runs: list[Run]) -> None:
        """The same runs, once they have their tasks."""
        for run in runs:
            if run.task:
                run.task.add_done_callback(partial(self._no_longer_expect, run))
            else:
                self._no_longer_expect(run)

    def _no_longer_expect(self, run: Run, *_: object) -> None:
        if self._expected:
            self._expected.discard(run)
        self._consider()

    def _consider(self) -> None:
        """Starts a batch if it is time, and otherwise looks again when it may be."""
        if not self._waiting:
            return
        context = self._context
        is_full = len(self._waiting) >= min(self._size, context.settings.concurrency)
        if self._expected is not None:
            is_full = not self._expected
        if is_full or context.stopping.is_set() or next(iter(self._waiting)).run.quarantined:
            self.start()
        elif self._timer is None:
            self._timer = context.loop.call_later(self._wait, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if not self._waiting:
            return
        now, first = monotonic(), next(iter(self._waiting))
        due_at = first.joined_at + self._wait
        # With every slot taken, the rest of this batch cannot be claimed until another has ended.
        # Starting now would split a backlog into batches that are never full.
        if now < due_at + self._context.settings.lease:
            due_at = max(due_at, now + _REFILL if self._is_crowded() else self._refilled_by)
        if due_at > now + 0.001:
            self._timer = self._context.loop.call_later(due_at - now, self._on_timer)
        else:
            self.start()

    def _is_crowded(self) -> bool:
        return bool(self._calls) and self._context.room() <= 0

    def start(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, {}, None
        members = []
        for member in waiting:
            member.run.stop = None
            if member.run.interruption:
                member.ending.set_result(Ending(error=asyncio.CancelledError()))
            else:
                members.append(member)
        if members:
            members[0].variables.copy().run(self._start_task, members)

    def _start_task(self, members: list[_Member]) -> None:
        def end(_: object) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            endings = task.result() if error is None else [Ending(error=error)] * len(members)
            for member, ending in zip(members, endings, strict=True):
                member.frames = None if ending.error is None else ending.error.__traceback__
            for member, ending in zip(members, endings, strict=True):
                member.ending.set_result(ending)
            self._ended(task)

        jobs = [each.job for each in members]
        call = self._executor.execute(self.handler, jobs)
        task = self._context.loop.create_task(call, context=batch_variables(jobs))
        self._calls.add(task)
        task.add_done_callback(end)

    def _ended(self, call: object) -> None:
        if self._is_crowded():
            self._refilled_by = monotonic() + _REFILL
        self._calls.discard(call)

    def _warn_if_cramped(self, run: Run) -> None:
        slots = self._context.settings.concurrency
        if slots < self._size and not self._warned:
            self._warned = True
            log.warning(
                "%r has batches of %d, but this worker's concurrency is %d, so none will be larger "
                "than that. Each job of a batch takes a slot: raise the concurrency to %d or more.",
                *(run.claimed.type, self._size, slots, self._size),
            )
