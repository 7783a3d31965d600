"""The loop that keeps a worker's slots full."""

import asyncio
import logging
from collections.abc import Iterator

from towpath.handler.run import Context
from towpath.runtime.reactor import wait_for
from towpath.storage.calls import work
from towpath.storage.calls.wire import Exchanged
from towpath.storage.transport.outage import Outage
from towpath.storage.transport.pool import Pool
from towpath.worker.claiming.exchange import Exchange
from towpath.worker.claiming.lookout import Lookout
from towpath.worker.claiming.rota import Rota
from towpath.worker.dispatcher import Dispatcher

log = logging.getLogger("towpath")

NAME = "Claiming jobs"
_BURST_LOOKAHEAD = 2  # so that a burst sees quick retries and lease contention through
_SECOND_LOOKS = (0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)  # see sql/produce/hints.sql
_OVERFLOW_REST = 60  # after a failure, which may have held its runs up until a timeout


class Claimer:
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
        self._second_looks: Iterator[float] = iter(())
        self._hinted: set[str] = set()  # since an exchange last found nobody committing
        self.lookout = Lookout(context, self._look, exchange.timeout)

    def hint(self, queue: str | None) -> None:
        """There may be work in that queue, or with None, in any."""
        if queue is None or self._exchange.rota:  # a rota leaves some queues unvisited
            self._look(queue)
        else:
            self.lookout.hinted(queue)

    def _look(self, queue: str | None) -> None:
        if rota := self._exchange.rota:
            if queue is None:
                rota.hurry_poll()
            else:
                rota.hint([queue])
                self._hinted.add(queue)
        self._second_looks = iter(_SECOND_LOOKS)
        self._context.wake.set()

    async def run(self) -> None:
        context = self._context
        with self._database.own_pool() as pool:
            while True:
                context.wake.clear()
                try:
                    pause = await self._step(pool)
                except Exception as error:
                    context.settled.set()
                    await asyncio.sleep(self._outage.failed(NAME, error))
                    continue
                self._outage.succeeded(NAME)
                context.settled.set()
                if pause > 0:
                    await wait_for(context.wake, pause)

    async def hand_in_overflow(self) -> None:
        """Uses a second connection when a whole batch of runs has finished while `run` was busy.

        It only saves time: where it fails, `run` takes over, and is the one to report an outage.
        """
        with self._database.own_pool() as pool:
            while True:
                await self._exchange.outbox.until_full()
                try:
                    # First, so that no run waits for a connection that the server is slow to give.
                    pool.give_back(await pool.take(self._exchange.timeout))
                    if (reply := await self._exchange.hand_in(pool)) and reply.backlogs:
                        self._backlog_found.set()
                except Exception as error:
                    log.debug("Handing in on a second connection failed. %s", error)
                    self._context.wake.set()
                    await asyncio.sleep(_OVERFLOW_REST)
                self._context.wake.set()

    async def _step(self, pool: Pool) -> float:
        """Returns how long there is nothing more to do."""
        exchange = self._exchange
        await self.lookout.repeat_dropped(pool)
        if exchange.outbox or self._context.room() > 0:
            await exchange.poll(pool)
        if not (traded := await exchange.trade(pool, self._dispatcher.may_claim())):
            return self._settings.polling_interval
        reply, runs = traded
        if runs:
            self._dispatcher.accept(runs)
            self.lookout.found_work()
        if reply.backlogs:
            self._backlog_found.set()
        if reply.many_queues and not exchange.rota:
            exchange.rota = Rota(self._settings.polling_interval)
        await exchange.raise_floors(pool)
        if reply.more or exchange.outbox or (runs and len(runs) == exchange.wanted):
            return 0
        if not runs and self._is_all_quiet(reply):
            await self.lookout.found_nothing(pool)
        return await self._idle(pool, reply)

    def _is_all_quiet(self, reply: Exchanged) -> bool:
        """Whether another worker would learn nothing from a look that its next poll will not."""
        if reply.due_in is not None and reply.due_in < self._settings.polling_interval:
            return False
        is_in_flux = reply.committing or reply.many_queues or self._context.wake.is_set()
        return self._exchange.wanted > 0 and not is_in_flux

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
        rota = self._exchange.rota
        longest = rota.idle_for() if rota else self._settings.polling_interval
        if reply.committing and (soon := next(self._second_looks, None)):
            longest = min(longest, soon)
            if rota:
                rota.hint(self._hinted)
        elif self._exchange.wanted and not self._context.wake.is_set():
            self._hinted.clear()
        if reply.due_in is None:
            return longest
        # Something overdue is in another's hands, so looking again at once would only spin.
        due_in = max(reply.due_in, 0) + (0.001 if reply.due_in > -0.01 else 0.02)
        return min(due_in, longest)
