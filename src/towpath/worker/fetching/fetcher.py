"""The loop that keeps a worker's slots full."""

import asyncio
from collections.abc import Iterator

from towpath.handler.run import Context
from towpath.runtime.reactor import wait_for
from towpath.runtime.reporting import log
from towpath.storage.calls import work
from towpath.storage.calls.wire import Exchanged
from towpath.storage.transport.outage import Outage
from towpath.storage.transport.pool import Pool
from towpath.worker.dispatcher import Dispatcher
from towpath.worker.fetching.cooldown import FetchCooldown
from towpath.worker.fetching.exchange import Exchange
from towpath.worker.fetching.selector import QueueSelector

NAME = "Fetching jobs"
_BURST_LOOKAHEAD = 2  # seconds, so that a burst waits for quick retries and contended leases
# Producers that commit together send one notification (sql/produce/notifications.sql). While some
# are still committing, the worker fetches again after each of these pauses.
_REFETCH_PAUSES = (0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)
_OVERFLOW_REST = 60  # seconds after a failure, which may have held its runs up until a timeout


class Fetcher:
    """Lives on the reactor."""

    def __init__(
        self,
        context: Context,
        outage: Outage,
        exchange: Exchange,
        dispatcher: Dispatcher,
        backlog_found: asyncio.Event,
    ) -> None:
        self._context = context
        self._settings = context.settings
        self._database = context.database
        self._outage = outage
        self._exchange = exchange
        self._dispatcher = dispatcher
        self._backlog_found = backlog_found
        self._refetch_pauses: Iterator[float] = iter(())
        self._notified: set[str] = set()  # queues, since a fetch last found nobody committing
        self.cooldown = FetchCooldown(context, self._fetch_soon, exchange.timeout)

    def notify(self, queue: str | None) -> None:
        """There may be work in that queue, or with None, in any."""
        # With a selector, a fetch skips most queues, so it cannot vouch for them to other workers.
        if queue is None or self._exchange.selector:
            self._fetch_soon(queue)
        else:
            self.cooldown.notified(queue)

    def _fetch_soon(self, queue: str | None) -> None:
        if selector := self._exchange.selector:
            if queue is None:
                selector.hurry_poll()
            else:
                selector.notify([queue])
                self._notified.add(queue)
        self._refetch_pauses = iter(_REFETCH_PAUSES)
        self._context.wake.set()

    async def run(self) -> None:
        context = self._context
        with self._database.own_pool() as pool:
            while True:
                context.wake.clear()
                try:
                    pause = await self._step(pool)
                except Exception as error:
                    context.runs_closed.set()
                    await asyncio.sleep(self._outage.failed(NAME, error))
                    continue
                self._outage.succeeded(NAME)
                context.runs_closed.set()
                if pause > 0:
                    await wait_for(context.wake, pause)

    async def complete_overflow(self) -> None:
        """A fast path: when a whole batch of runs has finished while `run` was busy, this completes
        them on a second connection. Where it fails, `run` takes over, and reports any outage.

        With it, the `drain` benchmark is 1.2 times as fast on two idle cores.
        """
        with self._database.own_pool() as pool:
            while True:
                await self._exchange.completer.until_full()
                try:
                    # Connect first, so that no run waits for a server that is slow to accept.
                    pool.give_back(await pool.take(self._exchange.timeout))
                    if (reply := await self._exchange.complete(pool)) and reply.backlogs:
                        self._backlog_found.set()
                except Exception as error:
                    log.debug("Completing runs on a second connection failed. %s", error)
                    self._context.wake.set()
                    await asyncio.sleep(_OVERFLOW_REST)
                self._context.wake.set()

    async def _step(self, pool: Pool) -> float:
        """Returns how long there is nothing more to do."""
        exchange = self._exchange
        await self.cooldown.renotify(pool)
        if exchange.completer or self._context.room() > 0:
            await exchange.poll(pool)
        if not (fetched := await exchange.fetch(pool, self._dispatcher.may_claim())):
            return self._settings.polling_interval
        reply, runs = fetched
        if runs:
            self._dispatcher.accept(runs)
            self.cooldown.found_work()
        if reply.backlogs:
            self._backlog_found.set()
        if reply.many_queues and not exchange.selector:
            exchange.selector = QueueSelector(self._settings.polling_interval)
        await exchange.raise_floors(pool)
        wants_more = runs and len(runs) == exchange.wanted and self._context.room() > 0
        if reply.more or exchange.completer or wants_more:
            return 0
        if not runs and self._is_all_quiet(reply):
            await self.cooldown.found_nothing(pool)
        return await self._idle(pool, reply)

    def _is_all_quiet(self, reply: Exchanged) -> bool:
        """Whether other workers can safely skip a fetch, and wait for their next poll."""
        if reply.due_in is not None and reply.due_in < self._settings.polling_interval:
            return False
        is_changing = reply.committing or reply.many_queues or self._context.wake.is_set()
        return self._exchange.wanted > 0 and not is_changing

    async def _end_burst(self, pool: Pool) -> None:
        context = self._context
        has_work = work.has_work(self._settings.queues, _BURST_LOOKAHEAD)
        if await self._database.execute(has_work, pool, self._exchange.timeout):
            return
        if not context.held:
            context.stop(None)
        elif not (await context.stays.poll())[0]:
            context.stays.evict("crowded")

    async def _idle(self, pool: Pool, reply: Exchanged) -> float:
        context = self._context
        if (
            self._settings.burst
            and self._exchange.wanted
            and all(map(context.stays.is_resting, context.held))
        ):
            await self._end_burst(pool)
        selector = self._exchange.selector
        longest = selector.idle_for() if selector else self._settings.polling_interval
        if reply.committing and (soon := next(self._refetch_pauses, None)):
            longest = min(longest, soon)
            if selector:
                selector.notify(self._notified)
        elif self._exchange.wanted and not self._context.wake.is_set():
            self._notified.clear()
        if reply.due_in is None:
            return longest
        # An overdue job is locked by another process, so fetching again at once would only spin.
        due_in = max(reply.due_in, 0) + (0.001 if reply.due_in > -0.01 else 0.02)
        return min(due_in, longest)
