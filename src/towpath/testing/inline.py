"""A worker that a test steps through one run at a time. It fires no cron and prunes nothing."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from towpath.api.core import Core
from towpath.handler.run import Context, Run
from towpath.model.policy import WorkerSettings
from towpath.runtime.blocking import result_of
from towpath.runtime.reactor import wait_for
from towpath.storage.calls import maintenance, manage, waits, work
from towpath.storage.transport import spending
from towpath.worker.fetching.exchange import Exchange
from towpath.worker.runner import Runner
from towpath.worker.worker import open_resources

T = TypeVar("T")


class InlineWorker:
    """A worker's own exchange and runner, without the loops that drive them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._database = context.database
        self._exchange = Exchange(context)
        self.runner = Runner(context, self._exchange.completer.add)
        self._next: Run | None = None  # claimed in the hope that it would join a batch
        self._begun: list[Run] = []  # those that stay in a wait are here while others run

    @property
    def has_runs(self) -> bool:
        return bool(self._begun)

    async def claim(self, skip_delays: bool, skip_timeouts: bool) -> list[Run]:
        """The next run, with those of the same batch task that come right after it. There is none
        if nothing can start, or if a run that stays in a wait has something to go on with.
        """
        first, self._next = self._next or await self._claim(skip_delays, skip_timeouts), None
        if first is None:
            return []
        runs, handler = [first], self._context.registry.handlers.get(first.claimed.type)
        while handler and handler.batching and len(runs) < handler.batching.size:
            run = await self._claim(False, False, is_first=False)
            if run is None or run.claimed.type != first.claimed.type:
                self._next = run
                break
            runs.append(run)
        return runs

    async def _claim(
        self, skip_delays: bool, skip_timeouts: bool, is_first: bool = True
    ) -> Run | None:
        context = self._context
        busy = len(context.held) - len(context.stays.away)
        context.settings = replace(context.settings, concurrency=busy + 1)
        swept = False
        next_wait = work.next_wait(self._context.settings.queues)
        time_out = waits.time_out_next(self._context.settings.queues)
        while True:
            # The end of a spend is sent late, and would move its line after the last look at it.
            await self._on_reactor(spending.flush(self._database))
            if await self._has_news():
                return None
            # Asked before the claim, so that a job which comes due in between is not missed.
            soonest, limited = (
                await self._database.call(next_wait) if skip_delays else (None, False)
            )
            fetched = await self._on_reactor(self._exchange.fetch(None, may_claim=True))
            if fetched is None:  # a run that stayed is about to take the slot
                return None
            reply, runs = fetched
            for queue in reply.backlogs:
                while await self._database.call(maintenance.advance(queue)):
                    pass
            if runs:
                return runs[0]
            if reply.more:
                continue
            if not swept:
                swept = True
                for step in (maintenance.expire(1000), maintenance.follow_up(1000)):
                    while await self._database.call(step):
                        pass
            elif limited:
                await self._database.call(work.forget_limits())
            elif soonest is not None:
                await self._database.call(manage.on_job("run_now", soonest))
            elif await self._has_news():
                return None
            elif not (
                (skip_delays and await self._hurry(["sleep", "quota", "lease"]))
                or (skip_timeouts and await self._database.call(time_out))
                or (skip_timeouts and await self._hurry(["event", "join"]))
            ):
                if self._begun and is_first:
                    await self._on_reactor(self._evict())
                return None

    async def _has_news(self) -> bool:
        return bool(self._begun) and (await self._on_reactor(self._context.stays.poll()))[0]

    async def _hurry(self, kinds: list[str]) -> bool:
        ids = [run.claimed.id for run in self._begun]
        return bool(ids) and await self._database.call(waits.hurry_waits(ids, kinds))

    async def _evict(self) -> None:
        """Nothing will answer the runs that stay. One that is busy or has a timer gets time."""
        self._context.stays.evict("finished")
        await wait_for(self._context.wake, 0.05)

    async def perform(self, runs: list[Run]) -> BaseException | None:
        """Goes on until these and all earlier runs have been recorded or only wait. Returns the
        first error, if any failed.
        """
        self._begun += runs
        if runs:
            self.runner.start_together(runs)
        try:
            await self._on_reactor(self._hand_in(self._begun, or_resting=True))
        except asyncio.CancelledError:
            for run in self._begun:
                self._database.reactor.soon(run.interrupt, "shutdown")
            raise
        ended = [run for run in self._begun if run.fate]
        self._begun = [run for run in self._begun if run not in ended]
        return next((error for run in ended if (error := _error_of(run)) is not None), None)

    async def hand_back(self, runs: list[Run]) -> None:
        """These, any other that it has claimed, and those that stay in a wait."""
        runs, self._next = [*runs, *filter(None, [self._next])], None
        for run in runs:
            run.interruption = "shutdown"
            self.runner.give_up(run)
        self._database.reactor.soon(self._context.stays.stop)
        await self._on_reactor(self._hand_in(runs + self._begun, or_resting=False))

    async def _hand_in(self, runs: list[Run], or_resting: bool) -> None:
        context = self._context
        while any(
            run in context.held and not (or_resting and context.stays.is_resting(run))
            for run in runs
        ):
            await wait_for(context.wake, 0.05)
            context.wake.clear()
            await self._exchange.fetch(None, may_claim=False)
            await context.stays.poll()

    async def _on_reactor(self, step: Coroutine[Any, Any, T]) -> T:
        return await result_of(self._database.reactor.submit(step))


def _error_of(run: Run) -> BaseException | None:
    if run.fate == "completed":  # also when it raised after committing its own completion
        return None
    if run.outcome and run.outcome.outcome == "timed_out":
        return TimeoutError(f"{run} passed its timeout of {run.claimed.timeout:g} s.")
    return run.error


@contextlib.asynccontextmanager
async def inline_worker(core: Core, settings: WorkerSettings) -> AsyncIterator[InlineWorker]:
    core.import_modules()
    registry = copy.copy(core.registry)
    # A child process would see none of the test's patches.
    registry.handlers = {
        type: replace(handler, executor=None) for type, handler in registry.handlers.items()
    }
    database = core.database
    context = Context(database, registry, core.policy, settings, asyncio.get_running_loop())
    async with contextlib.AsyncExitStack() as stack:
        context.resources = await open_resources(registry, stack)
        context.worker_id = await database.call(work.register_worker(None, context.spec()))
        stack.push_async_callback(database.call, work.stop_worker(context.worker_id))
        worker = InlineWorker(context)
        stack.callback(worker.runner.close)
        yield worker
