"""Takes each run through its middleware to its executor, and then to the completer."""

import asyncio
import contextlib
import contextvars
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from towpath.errors import Fatal, InvalidInput, LeaseLost
from towpath.handler.batch import batch_key
from towpath.handler.calls import enclosing
from towpath.handler.job import (
    Job,
    finish_middleware,
    make_home,
    resume_middleware,
    running_job,
    watch_writes,
)
from towpath.handler.port import Execute
from towpath.handler.registry import Handler, hooks_behind
from towpath.handler.run import Context, Run
from towpath.handler.verdict import UNOPENED, Closing, Refused, RunOver, Unhandled
from towpath.model import sealed
from towpath.model.exceptions import behind_frozen
from towpath.runtime import reporting
from towpath.runtime.blocking import result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.runtime.threads import unwrap
from towpath.storage.calls import work
from towpath.storage.calls.journal import open_transactions
from towpath.worker import escapes, forks, log_tail, outcomes
from towpath.worker.batches import Gathering
from towpath.worker.executors.calling import Executor
from towpath.worker.executors.loop import Cancel, OnLoop
from towpath.worker.executors.threads import InThread, is_off_loop

if TYPE_CHECKING:
    from towpath.worker.executors.processes import InChild


_FETCHES = 4  # bulky bodies on their way at once, each of which is copied a few times


class Runner:
    """Lives on the handlers' loop. Every run that it is given reaches `complete` exactly once, from
    any thread, and only when its handler has really stopped.
    """

    def __init__(
        self,
        context: Context,
        complete: Callable[[Run], None],
        child_setup: Callable[[], Callable[[], object]] = lambda: tuple,
    ) -> None:
        self._child_setup = child_setup
        self._context = context
        self._registry = context.registry
        self._complete = complete
        self._on_loop = OnLoop()
        self._in_thread = InThread(context.registry, context.loop)
        self._in_child: InChild | None = None
        self._variables = contextvars.copy_context()
        self._variables.run(_leave_job)
        self._unhandled: set[str] = set()
        self._gatherings: dict[str, Gathering] = {}
        self._fetches = asyncio.Semaphore(_FETCHES)
        # A run's own task needs no containing, and so can go around the factory that does that.
        factory: Any = context.loop.get_task_factory()
        self._create_task = (
            partial(factory, context.loop) if factory else partial(asyncio.Task, loop=context.loop)
        )
        self._release_loop = escapes.contain_tasks(context.loop)
        log_tail.watch()
        watch_writes()

    def start(self, runs: list[Run]) -> None:
        create_task, variables = self._create_task, self._variables
        for run in runs:
            task = create_task(self.perform(run), context=variables.copy())
            run.task = None if run.outcome else task  # an eager one may have ended already

    def start_together(self, runs: list[Run]) -> None:
        """For `drain`, which gathers a batch itself, so that it waits for no clock."""
        type = runs[0].claimed.type
        handler = self._registry.handlers.get(type)
        gathering = self._gathering(type, handler) if handler and handler.batching else None
        if gathering:
            gathering.expect(runs)
        self.start(runs)
        if gathering:
            gathering.watch(runs)

    def give_up(self, run: Run) -> None:
        """Completes a run whose task will never go on, as its loop has ended."""
        self._finish_when_stopped(run, None, asyncio.CancelledError(), has_heard=False)

    def start_batches(self) -> None:
        """Those that are still gathering, when no more jobs will come."""
        for gathering in self._gatherings.values():
            gathering.start_all()

    def close(self) -> None:
        """It may block, on children that are exiting and on reports that wait."""
        self._release_loop()
        if self._in_child:
            self._in_child.close()
        self._in_thread.close()
        reporting.flush()

    async def perform(self, run: Run) -> None:
        run.started_at = monotonic()
        task = run.task = run.task or asyncio.current_task()
        assert task
        result = error = entered = None
        pid = forks.pid
        try:
            handler = self._handler(run)
            run.stop = cancel = Cancel(task, [run])
            if run.started_at > run.renewed_at + run.lease_duration:  # as after a freeze
                run.interruption = run.interruption or "lease_lost"
            if run.interruption:
                raise asyncio.CancelledError
            if run.claimed.payload is None:
                async with self._fetches:
                    await self._fetch_body(run)
            if run.claimed.cursor or run.claimed.payload == sealed.UNOPENED:
                await _check_sealed(run)
            job = _job(run)
            if not handler.executor:  # its text is no longer needed
                run.claimed.payload = ""
            entered = running_job.set(job)
            if run.claimed.hooks_behind:
                hooks_behind.set(run.claimed.hooks_behind)
            cancel.jobs = jobs = [job]
            if self._registry.around_run:
                result = await self._call_in_middleware(run, handler, job)
            elif handler.batching:
                result = await self._gathering(job.type, handler).join(run, job)
            else:
                [ending] = await self._executor(handler).execute(handler, jobs)
                result, error = ending.result, ending.error
            if run.pledges and error is None:
                await _require_committed(run)
        except BaseException as raised:  # SystemExit too: no handler may end the worker
            error = raised
        forks.exit_if_forked(pid, error)
        if not run.thread:
            run.stop = None
        if isinstance(error, asyncio.CancelledError) and not run.closing:
            # A callback's SystemExit may be why the loop is shutting down.
            escapes.fail_runs_that_exited(sys.exception())
            # If the loop is shutting down, the worker hears of it in this same turn of the loop.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
        self._finish_when_stopped(run, result, error)
        if entered:  # a job refers to its task, and that circle would be left to the collector
            with contextlib.suppress(ValueError):  # which may be what is closing this coroutine
                running_job.reset(entered)

    def _handler(self, run: Run) -> Handler:
        type = run.claimed.type
        if handler := self._registry.handlers.get(type):
            return handler
        is_news = type not in self._unhandled and type not in self._registry.declared
        if is_news and len(self._unhandled) < 1000:
            self._unhandled.add(type)
            log.warning(
                "This worker has no handler for %r, so such jobs are left for one that has. After "
                "%g s with no taker, they go to the DLQ.",
                type,
                self._context.policy.unhandled_timeout,
                extra=run.log_fields,
            )
        raise Unhandled

    async def _fetch_body(self, run: Run) -> None:
        body = await result_of(run.requests.execute(work.body(run.claimed.id), urgent=True))
        if body is None:
            raise LeaseLost(f"{run} no longer exists.")
        run.claimed.payload, run.claimed.cursor = body

    async def _call_in_middleware(self, run: Run, handler: Handler, job: Job) -> Any:
        hooks = sorted(self._registry.around_run, key=lambda hook: not hook.is_async)
        make_home(job, run.task)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(finish_middleware, job, run.task)
            for hook in hooks:
                if not is_off_loop(hook, handler):
                    await hook.enter_async(stack, job)
            stack.callback(resume_middleware, job, run.task)
            if handler.batching:
                return await self._gathering(job.type, handler).join(run, job)
            return unwrap((await self._executor(handler).execute(handler, [job]))[0])
        return None  # middleware swallowed the handler's exception

    def _executor(self, handler: Handler) -> Executor:
        if not handler.executor:
            return self._on_loop if handler.is_async else self._in_thread
        if self._in_child is None:
            from towpath.worker.executors.processes import InChild

            self._in_child = InChild(self._in_thread, self._context.settings, self._child_setup())
        return self._in_child

    def _gathering(self, type: str, handler: Handler) -> Gathering:
        gathering = self._gatherings.get(type)
        if gathering is None or gathering.handler is not handler:
            gathering = Gathering(self._context, handler, self._executor(handler), self._variables)
            self._gatherings[type] = gathering
        return gathering

    def _finish_when_stopped(
        self, run: Run, result: object, error: BaseException | None, has_heard: bool = True
    ) -> None:
        """A task may be cancelled while a thread goes on. Its run keeps its slot until that
        returns.
        """
        is_cut_off = run.thread is not None and not (has_heard and run.thread[0].done())
        if is_cut_off or run.other_threads:
            self._in_thread.submit(self._finish_late, run, result, error, is_cut_off)
        else:
            self._finish(run, result, error)

    def _finish_late(
        self, run: Run, result: object, error: BaseException | None, is_cut_off: bool
    ) -> None:
        wait([*run.other_threads, *([run.thread[0]] if run.thread else [])])
        if run.thread and is_cut_off:
            late = run.thread[0].result()[run.thread[1]]
            result, error = late.result, error if inspect.isawaitable(late.result) else late.error
        self._finish(run, result, error)

    def _finish(self, run: Run, result: object, error: BaseException | None) -> None:
        run.duration = monotonic() - (run.started_at or monotonic())
        run.has_ended, run.stop = True, None
        try:
            run.outcome = outcomes.decide(
                run, result, None if error is None else behind_frozen(error)
            )
        except BaseException as problem:  # encoding a result can fail, or run the user's code
            run.interruption = None  # the handler had finished, so this is no hand-back
            run.outcome = outcomes.decide(run, None, problem)
        run.task = None
        self._complete(run)


async def _check_sealed(run: Run) -> None:
    job = run.claimed
    if sealed.UNOPENED in (job.payload, job.cursor):
        run.close(UNOPENED)
        raise RunOver
    if run.context.database.settings.cipher and job.runs and job.cursor:
        asked = replace(work.body(job.id), stays_sealed=True)
        body = await result_of(run.requests.execute(asked, urgent=True))
        if body and body[1] and body[1].startswith(sealed.MARK):
            run.sealed_cursor = body[1]


async def _require_committed(run: Run) -> None:
    asking = Execute(open_transactions(list(run.pledges)))
    if not run.closing and (still_open := await run.call(asking)):
        refusal = Refused(
            f"The handler returned before the transaction of {run.pledges[still_open[0]]} had "
            "committed, so the job would complete without it. Commit before returning."
        )
        run.close(Closing("failed", error=refusal))


def _leave_job() -> None:
    """A worker may be started inside a handler, as `eager` does. Its jobs are no part of that."""
    enclosing.set(())
    hooks_behind.set(None)
    batch_key.set(None)


def _job(run: Run) -> Job:
    try:
        return Job(run.claimed, run)
    except InvalidInput as error:
        raise Fatal(str(error)) from None
