"""Runs handlers: on the event loop, in a thread, or in a child process."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from towpath.errors import Fatal, InvalidInput, LeaseLost, TowpathError
from towpath.handler.batch import BatchFunction
from towpath.handler.job import Job, cancel_open_blocks, running_job
from towpath.handler.registry import Handler, Hook
from towpath.handler.run import Context, Run
from towpath.handler.verdict import Unhandled
from towpath.runtime import reporting
from towpath.runtime.threads import DaemonThreads, Waker
from towpath.storage.calls import work
from towpath.worker import calling, log_tail, outcomes
from towpath.worker.batches import Gathering
from towpath.worker.calling import Ending
from towpath.worker.liveness import escapes, forks

if TYPE_CHECKING:
    from towpath.worker.isolation.processes import Processes

log = logging.getLogger("towpath")

_FETCHES = 4  # bulky bodies on their way at once, each of which is copied a few times


class Runner:
    """Lives on the handlers' loop. Every run that it is given reaches `hand_in` exactly once, from
    any thread, and only when its handler has really stopped.
    """

    def __init__(
        self,
        context: Context,
        hand_in: Callable[[Run], None],
        child_setup: Callable[[], Callable[[], object]] = lambda: tuple,
    ) -> None:
        self._child_setup = child_setup
        self._context = context
        self._registry = context.registry
        self._hand_in = hand_in
        self._threads = DaemonThreads("towpath-handler")
        self._waker = Waker(context.loop)
        self._processes: Processes | None = None
        self._variables = contextvars.copy_context()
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

    def start(self, runs: list[Run]) -> None:
        create_task, variables = self._create_task, self._variables
        for run in runs:
            run.task = create_task(self.perform(run), context=variables.copy())

    def start_together(self, runs: list[Run]) -> None:
        """For `drain`, which gathers a batch itself, so that it waits for no clock."""
        self.start(runs)
        type = runs[0].claimed.type
        if (handler := self._registry.handlers.get(type)) and handler.batching:
            self._gathering(type, handler).expect(runs)

    def give_up(self, run: Run) -> None:
        """Hands in a run whose task will never go on, as its loop has ended."""
        if run.thread:
            self._finish_later(run, run.thread, asyncio.CancelledError())
        else:
            self._finish(run, None, asyncio.CancelledError())

    def start_batches(self) -> None:
        """Those that are still gathering, when no more jobs will come."""
        for gathering in self._gatherings.values():
            gathering.start()

    def close(self) -> None:
        """It may block, on children that are exiting and on reports that wait."""
        self._release_loop()
        self._threads.shutdown()
        if self._processes:
            self._processes.close()
        reporting.flush()

    async def perform(self, run: Run) -> None:
        run.started_at = time.monotonic()
        job = result = error = None
        pid = forks.pid
        try:
            handler = self._handler(run)
            run.stop = run.task.cancel if run.task else None
            if run.started_at > run.renewed_at + run.lease_duration:  # as after a freeze
                run.interruption = run.interruption or "lease_lost"
            if run.interruption:
                raise asyncio.CancelledError
            if run.claimed.payload is None:
                async with self._fetches:
                    await self._fetch_body(run)
            job = _job(run)
            if not handler.executor:  # its text is no longer needed
                run.claimed.payload = ""
            running_job.set(job)
            if self._registry.around_run:
                result = await self._call_in_middleware(run, handler, job)
            else:
                result = await self._call(run, handler, job)
        except BaseException as raised:  # SystemExit too: no handler may end the worker
            error = raised
        forks.exit_if_forked(pid, error)
        run.stop = None
        if job:
            with contextlib.suppress(asyncio.CancelledError):
                await cancel_open_blocks(job)
        if isinstance(error, asyncio.CancelledError):
            escapes.blame_exit(sys.exception())  # which may be why the loop is shutting down
            # If the loop is shutting down, the worker hears of it in this same turn of the loop.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
        if run.thread and not run.thread.done():
            self._finish_later(run, run.thread, error)
        else:
            self._finish(run, result, error)

    def _handler(self, run: Run) -> Handler:
        type = run.claimed.type
        if handler := self._registry.handlers.get(type):
            return handler
        if type not in self._unhandled and len(self._unhandled) < 1000:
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
        while True:
            try:
                body = await self._context.database.call(work.body(run.claimed.id), urgent=True)
            except TowpathError:
                await asyncio.sleep(0.5)  # until the lease lapses, which costs no attempt
                continue
            if body is None:
                raise LeaseLost(f"{run} no longer exists.")
            run.claimed.payload, run.claimed.cursor = body
            return

    async def _call_in_middleware(self, run: Run, handler: Handler, job: Job) -> Any:
        hooks = sorted(self._registry.around_run, key=lambda hook: not hook.is_async)
        async with contextlib.AsyncExitStack() as stack:
            for hook in hooks:
                if not _is_off_loop(hook, handler):
                    await hook.enter_async(stack, job)
            return await self._call(run, handler, job)
        return None  # middleware swallowed the handler's exception

    async def _call(self, run: Run, handler: Handler, job: Job) -> Any:
        if handler.batching:
            return await self._gathering(job.type, handler).join(run, job)
        if not handler.executor:  # a child's timeout starts when the child has
            if run.claimed.timeout:
                run.start_timeout()
            if handler.is_async:
                return await handler.function(job)
        stop, run.stop = run.stop, None  # cancelling the task would stop nothing
        variables = contextvars.copy_context()
        if handler.executor or self._registry.around_run:
            call = self._off_loop(handler)
            thread = self._threads.submit(variables.run, lambda: call([job])[0])
        else:
            thread = self._threads.submit(variables.run, calling.attempt, handler.function, job)
        run.thread = thread
        await self._waker.when_done(thread)
        result, error = thread.result()
        if error is not None:
            raise error
        run.stop = stop
        # A lambda or a decorator can hide an async function.
        return await result if inspect.isawaitable(result) else result

    def _gathering(self, type: str, handler: Handler) -> Gathering:
        def call_in_thread(jobs: list[Job]) -> Future[list[Ending]]:
            variables = calling.batch_variables(jobs)
            return self._threads.submit(variables.run, self._off_loop(handler), jobs)

        gathering = self._gatherings.get(type)
        if gathering is None or gathering.handler is not handler:
            gathering = self._gatherings[type] = Gathering(self._context, handler, call_in_thread)
        return gathering

    def _off_loop(self, handler: Handler) -> Callable[[list[Job]], list[Ending]]:
        """What a thread does for a job or a batch: call the handler, or watch a child do so."""
        hooks = [hook for hook in self._registry.around_run if _is_off_loop(hook, handler)]
        call = partial(self._call_here, handler)
        if handler.executor:
            from towpath.worker.isolation.processes import Processes, runs_in_child

            if self._processes is None:
                self._processes = Processes(self._context.settings, self._child_setup())
            processes, theirs = self._processes, [*filter(runs_in_child, hooks)]
            hooks = [hook for hook in hooks if hook not in theirs]
            call = partial(_call_in_child, processes, handler, theirs)
        return partial(calling.in_middleware, hooks, call=call)

    def _call_here(self, handler: Handler, jobs: list[Job]) -> list[Ending]:
        if not handler.batching:
            return [calling.attempt(handler.function, jobs[0])]
        whole = calling.batch_variables(jobs).run(calling.attempt, self._call_batch, handler, jobs)
        return calling.share_out(whole, len(jobs))

    def _call_batch(self, handler: Handler, jobs: list[Job]) -> Any:
        function = cast(BatchFunction, handler.function)
        results = function([function.load(job.payload) for job in jobs])
        if inspect.iscoroutine(results):  # a decorator has hidden an async function
            return asyncio.run_coroutine_threadsafe(results, self._context.loop).result()
        return results

    def _finish_later(self, run: Run, thread: Future[Any], error: BaseException | None) -> None:
        """The task was cancelled from outside, but its slot stays held until the thread returns."""

        def finish(_: object) -> None:
            result, raised = thread.result()
            self._finish(run, result, error if inspect.isawaitable(result) else raised)

        # Not here if it is done, which may be the reactor: a result's encoding is the user's code.
        self._threads.submit(thread.add_done_callback, finish)

    def _finish(self, run: Run, result: object, error: BaseException | None) -> None:
        run.duration = time.monotonic() - (run.started_at or time.monotonic())
        try:
            run.outcome = outcomes.decide(run, result, error)
        except BaseException as problem:  # encoding a result can fail, or run the user's code
            run.interruption = None  # the handler had finished, so this is no hand-back
            run.outcome = outcomes.decide(run, None, problem)
        run.task = None
        self._hand_in(run)


def _is_off_loop(hook: Hook, handler: Handler) -> bool:
    return hook.is_generator if handler.executor else not (hook.is_async or handler.is_async)


def _call_in_child(
    processes: "Processes", handler: Handler, hooks: list[Hook], jobs: list[Job]
) -> list[Ending]:
    runs = [cast(Run, job._link) for job in jobs]
    endings, error = calling.attempt(processes.call, handler, hooks, runs)
    return cast(list[Ending], endings) or [Ending(error=error)] * len(jobs)


def _job(run: Run) -> Job:
    try:
        return Job(run.claimed, run)
    except InvalidInput as error:
        raise Fatal(str(error)) from None
