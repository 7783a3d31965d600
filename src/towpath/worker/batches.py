"""Gathers the runs of a batch task, which a worker holds anyway, and calls it once for them.

Each run keeps its own task, middleware, lease and outcome. Only the call is shared.
"""

import asyncio
import contextvars
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any

from towpath.errors import Fatal
from towpath.handler.batch import BatchFunction, batch_key
from towpath.handler.job import Job
from towpath.handler.registry import Handler, hooks_behind
from towpath.handler.run import Context, Run
from towpath.model import checks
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

    def __init__(
        self, context: Context, handler: Handler, executor: Executor, variables: contextvars.Context
    ) -> None:
        """`variables` are those that each run begins with."""
        assert handler.batching
        assert isinstance(handler.function, BatchFunction)
        self.handler = handler
        self._function = handler.function
        self._context = context
        self._executor = executor
        self._size, self._wait = handler.batching.size, handler.batching.wait
        self._key_function = handler.batching.key
        self._variables = variables
        self._waiting: dict[Hashable, dict[_Member, None]] = {}  # by key, in order of arrival
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}
        self._calls: set[object] = set()
        self._refilled_by = 0.0
        self._warned = False
        self._expected: set[Run] | None = None

    async def join(self, run: Run, job: Job) -> Any:
        """Returns this job's result, or raises its error, once its batch has run."""
        key = self._key_of(
            self._function.load(job.payload)
        )  # an item that does not fit fails alone
        member = _Member(run, job)
        self._waiting.setdefault(key, {})[member] = None
        self._warn_if_cramped(run)
        if self._expected is None:
            self._consider(key)
        self._no_longer_expect(run)
        ending = asyncio.wrap_future(member.ending)
        while not ending.done():
            try:
                await asyncio.shield(ending)
            except asyncio.CancelledError:
                # Once the call has begun, the run's slot is held until that has really stopped.
                if member in (waiting := self._waiting.get(key, {})) or run.thread:
                    if member in waiting:  # or its run would wait for a call that never comes
                        del waiting[member]
                        member.ending.set_result(Ending())
                    raise
        if (error := ending.result().error) is not None:
            # Jobs may share one exception, which would otherwise gather all of their frames.
            raise BaseException.with_traceback(error, member.frames)
        return ending.result().result

    def _key_of(self, item: object) -> Hashable:
        key = self._key_function(item) if self._key_function else None
        try:
            hash(key)
        except TypeError:
            raise Fatal(
                f"The key of a batch task's item is {checks.show(key)}, which cannot be hashed. "
                "Return a string, a number or a tuple of those."
            ) from None
        return key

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
        if self._expected is not None:
            self._expected.discard(run)
            for key in list(self._waiting):
                self._consider(key)

    def _consider(self, key: Hashable) -> None:
        """Starts a batch if it is time, and otherwise looks again when it may be."""
        context, waiting = self._context, self._waiting[key]
        is_full = len(waiting) >= min(self._size, context.settings.concurrency)
        if self._expected is not None:
            is_full = not self._expected
        if (
            is_full
            or context.stopping.is_set()
            or not waiting
            or next(iter(waiting)).run.quarantined
        ):
            self._start(key)
        elif key not in self._timers:
            self._timers[key] = context.loop.call_later(self._wait, self._on_timer, key)

    def _on_timer(self, key: Hashable) -> None:
        now, first = monotonic(), next(iter(self._waiting[key]), None)
        due_at = first.joined_at + self._wait if first else now
        # With every slot taken, the rest of this batch cannot be claimed until another has ended.
        # Starting now would split a backlog into batches that are never full.
        if first and now < due_at + self._context.settings.lease:
            due_at = max(due_at, now + _REFILL if self._is_crowded() else self._refilled_by)
        if due_at > now + 0.001:
            self._timers[key] = self._context.loop.call_later(due_at - now, self._on_timer, key)
        else:
            self._start(key)

    def _is_crowded(self) -> bool:
        return bool(self._calls) and self._context.room() <= 0

    def start_all(self) -> None:
        for key in list(self._waiting):
            self._start(key)

    def _start(self, key: Hashable) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        members = []
        for member in self._waiting.pop(key):
            member.run.stop = None
            if member.run.interruption:
                member.ending.set_result(Ending(error=asyncio.CancelledError()))
            else:
                members.append(member)
        if members:
            # With no key its jobs may be of different tenants, so it runs as none of them.
            variables = self._variables if key is None else members[0].variables
            variables.copy().run(self._start_task, key, members)

    def _start_task(self, key: Hashable, members: list[_Member]) -> None:
        def end(_: object) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            endings = task.result() if error is None else [Ending(error=error)] * len(members)
            for member, ending in zip(members, endings, strict=True):
                member.frames = None if ending.error is None else ending.error.__traceback__
            for member, ending in zip(members, endings, strict=True):
                member.ending.set_result(ending)
            self._ended(task)

        batch_key.set(key)
        hooks = {hook for each in members for hook in each.run.claimed.hooks_behind or ()}
        hooks_behind.set(sorted(hooks) or None)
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
