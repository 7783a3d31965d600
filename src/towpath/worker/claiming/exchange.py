"""The round trip that hands in finished runs and claims new ones."""

from collections.abc import Sequence

from towpath.handler.run import Context, Run
from towpath.runtime.clock import monotonic
from towpath.storage.calls import work
from towpath.storage.calls.wire import Exchanged, Outcome
from towpath.storage.failures import ConnectionLost, TooSlow
from towpath.storage.transport.outage import BatchSize
from towpath.storage.transport.pool import Pool
from towpath.worker.claiming.floors import Floors
from towpath.worker.claiming.outbox import Batch, Outbox, outcome_of
from towpath.worker.claiming.rota import Rota, Visit


class Exchange:
    """Lives on the reactor. A worker's Claimer drives it, and so does `drain`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._database = context.database
        self.timeout = min(max(context.settings.lease / 3, 5), 10)
        self._size = BatchSize(1000)
        # Many slots are filled in thirds, so that one is being claimed, one runs and one is being
        # handed in. For a few, the extra round trips would cost more than that gains.
        self._largest_claim = max(-(-context.settings.concurrency // 3), 50)
        self._floors = Floors()
        self._round = 0
        self._reply_was_lost = False
        self.outbox = Outbox(context, full_at=self._largest_claim)
        self.rota: Rota | None = None  # given by whoever hears hints, once the queues are many
        self.wanted = 0  # by the latest trip
        self.claim_in_flight = False

    async def trade(self, pool: Pool | None, may_claim: bool) -> tuple[Exchanged, list[Run]] | None:
        """Returns the reply and the new runs, or None if there was nothing to ask."""
        try:
            orphans = await self._find_orphans(pool) if self._reply_was_lost else []
            batch = self.outbox.take(self._size.size)
            context, stays = self._context, self._context.stays
            freed = len(batch.runs) - (
                len(stays.away.intersection(batch.runs)) if stays.away else 0
            )
            free = context.room() + freed - len(stays.returning)
            self.wanted = max(min(free, self._size.size, self._largest_claim), 0) * may_claim
            context.claiming = max(self.wanted - freed, 0)
            if not (batch.runs or self.wanted or orphans):
                return None
            sent_at, self.claim_in_flight = monotonic(), self.wanted > 0
            reply = await self._send(pool, batch, orphans, self.wanted)
        except Exception as error:
            self._size.failed()
            self._reply_was_lost |= isinstance(error, ConnectionLost | TooSlow)
            raise
        finally:
            self.claim_in_flight = False
            self._context.claiming = 0
        self._size.succeeded()
        self._reply_was_lost = False
        runs = [Run(self._context, job, reply.token or 0, sent_at) for job in reply.jobs or ()]
        self._context.held.update(runs)
        self._round += bool(runs)
        self._floors.count(reply)
        self.outbox.close(batch, reply)
        return reply, runs

    async def hand_in(self, pool: Pool) -> Exchanged | None:
        """Claims nothing, so it may run beside `trade` and claims stay in order."""
        if not (batch := self.outbox.take(self._size.size)).runs:
            return None
        self.outbox.close(batch, reply := await self._send(pool, batch))
        return reply

    async def raise_floors(self, pool: Pool) -> None:
        if self._floors.survey_is_due():
            surveyed = await self._database.execute(self._floors.survey(), pool, self.timeout)
            self._floors.adopt(surveyed)

    async def poll(self, pool: Pool) -> None:
        """Brings the rota up to date, if there is one and it is time."""
        if not (self.rota and self.rota.poll_is_due()):
            return
        context = self._context
        poll = work.poll(context.worker_id, context.settings.queues, self._floors.bookmark())
        with self.rota.polling() as heads:
            heads += await self._database.execute(poll, pool, self.timeout)

    async def _send(
        self, pool: Pool | None, batch: Batch, orphans: Sequence[Outcome] = (), want: int = 0
    ) -> Exchanged:
        rota, visit = self.rota, None
        if rota:
            finished = list({run.claimed.queue: None for run in batch.runs})
            visit = rota.next_visit(finished) if want else Visit(finished)
        exchange = work.exchange(
            self._context.worker_id,
            visit.queues if visit else self._context.settings.queues,
            want=want,
            lease=self._context.settings.lease,
            completed=[*map(outcome_of, batch.completed)],
            others=[*map(outcome_of, batch.others), *orphans],
            round=self._round,
            bookmark=self._floors.bookmark(visit.queues if visit else None),
            by_rota=visit is not None,
            bar=visit.bar if visit else None,
        )
        try:
            reply = await self._database.execute(exchange, pool, self.timeout)
        except Exception:
            self.outbox.put_back(batch)
            if rota:
                rota.hurry_poll()  # for the hints that this has used up
            raise
        if rota and visit:
            if want:
                rota.visited(visit, reply)
            else:
                rota.hint(visit.queues)
        return reply

    async def _find_orphans(self, pool: Pool | None) -> list[Outcome]:
        """A claim may have committed though its reply was lost. Its jobs go back at no cost."""
        # Before asking, since `hand_in` may close some of them while the answer is on its way.
        known = {(run.claimed.id, run.token) for run in self._context.held}
        runs_of = work.runs_of(self._context.worker_id)
        leased = await self._database.execute(runs_of, pool, self.timeout)
        return [Outcome(*run, "released") for run in leased if run not in known]
