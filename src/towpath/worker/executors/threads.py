"""Runs plain handlers in threads, which nothing can stop."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from functools import partial

from towpath.handler.job import Job
from towpath.handler.registry import Handler, Hook, Registry
from towpath.runtime.threads import DaemonThreads, Ending
from towpath.worker.executors import calling, loop


def is_off_loop(hook: Hook, handler: Handler) -> bool:
    """Whether this middleware runs beside the handler in its thread or child, not on the loop."""
    return hook.is_generator if handler.executor else not (hook.is_async or handler.is_async)


class InThread:
    def __init__(self, registry: Registry, event_loop: asyncio.AbstractEventLoop) -> None:
        self._registry = registry
        self._loop = event_loop
        self._threads = DaemonThreads("towpath-handler")

    def close(self) -> None:
        self._threads.shutdown()

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        self._threads.submit(function, *arguments)

    def hooks_of(self, handler: Handler) -> list[Hook]:
        return [hook for hook in self._registry.around_run if is_off_loop(hook, handler)]

    async def execute(self, handler: Handler, jobs: list[Job]) -> list[Ending]:
        runs = calling.runs_of(jobs)
        stop = partial(calling.must_stop, runs)  # all that can be done is to tell each of them
        for run in runs:
            run.stop = stop
            run.begin()
        stop()
        endings = await self.run(self.hooks_of(handler), jobs, partial(self._call, handler))
        if inspect.isawaitable(hidden := endings[0].result) and not handler.batching:
            runs[0].thread = None  # a lambda or a decorator has hidden an async function
            return [await loop.call_stoppably(jobs, lambda: hidden)]
        return endings

    async def run(
        self, hooks: list[Hook], jobs: list[Job], call: Callable[[list[Job]], list[Ending]]
    ) -> list[Ending]:
        variables = contextvars.copy_context()
        thread = self._threads.submit(variables.run, calling.in_middleware, hooks, jobs, call)
        for place, run in enumerate(calling.runs_of(jobs)):
            run.thread = thread, place
        return await asyncio.wrap_future(thread)

    def _call(self, handler: Handler, jobs: list[Job]) -> list[Ending]:
        if not handler.batching:
            return [calling.call_blocking(jobs, partial(handler.function, jobs[0]))]
        call = calling.bind(handler.function, True, jobs)
        variables = calling.batch_variables(jobs)
        whole = variables.run(calling.call_blocking, jobs, call)
        if inspect.isawaitable(hidden := whole.result):
            awaited = calling.call_awaited(jobs, lambda: hidden)
            whole = variables.run(asyncio.run_coroutine_threadsafe, awaited, self._loop).result()
        return calling.share_out(whole, jobs)
