"""The round trip that completes finished runs and claims new ones."""

from collections.abc import Sequence

from towpath.handler.run import Context, Run
from towpath.runtime.clock import monotonic
from towpath.storage.calls import work
from towpath.storage.calls.wire import Exchanged, Outcome
from towpath.storage.failures import ConnectionLost, TooSlow
from towpath.storage.transport.outage import BatchSize
from towpath.storage.transport.pool import Pool
from towpath.worker.completer import Batch, Completer, outcome_of
from towpath.worker.fetching.floors import Floors
from towpath.worker.fetching.selector import Choice, QueueSelector


class Exchange:
    """Lives on the reactor. A worker's Fetcher drives it, and so does `drain`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._database = context.database
        self.timeout = min(max(context.settings.lease / 3, 5), 10)
        self._size = BatchSize(1000)
        # Many slots are filled in thirds, so that one third is being fetched, one runs and one is
        # being completed. For a few slots, the extra round trips would cost more than that gains.
        self._largest_fetch = max(-(-context.settings.concurrency // 3), 50)
        self._floors = Floors()
        self._round = 0
        self._reply_was_lost = False
        self.completer = Completer(context, full_at=self._largest_fetch)
        self.selector: QueueSelector | None = None  # the Fetcher sets it once the queues are many
        self.wanted = 0  # how many jobs the latest fetch asked for
        self.claim_in_flight = False

    async def fetch(self, pool: Pool | None, may_claim: bool) -> tuple[Exchanged, list[Run]] | None:
        """Returns the reply and the new runs, or None if there was nothing to ask."""
        try:
            orphans = await self._find_orphans(pool) if self._reply_was_lost else []
            batch = self.completer.take(self._size.size)
            context, stays = self._context, self._context.stays
            freed = len(batch.runs) - len(stays.away.intersection(batch.runs))
            free = context.room() + freed - len(stays.returning)
            most = min(self._size.size, self._largest_fetch)
            self.wanted = max(min(free, most), 0) if may_claim else 0
            context.claiming = max(self.wanted - freed, 0)
            # A line moves in exchanges, even if runs that wait in it have all of the slots.
            if not (batch.runs or self.wanted or orphans or (may_claim and stays.has_lines())):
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
        self.completer.close(batch, reply)
        return reply, runs

    async def complete(self, pool: Pool) -> Exchanged | None:
        """Fetches nothing, so it may run beside `fetch`, and jobs still start in order."""
        if not (batch := self.completer.take(self._size.size)).runs:
            return None
        self.completer.close(batch, reply := await self._send(pool, batch, (), 0))
        return reply

    async def raise_floors(self, pool: Pool) -> None:
        if self._floors.survey_is_due():
            surveyed = await self._database.execute(self._floors.survey(), pool, self.timeout)
            self._floors.adopt(surveyed)

    async def poll(self, pool: Pool) -> None:
        """Brings the selector up to date, if there is one and it is time."""
        if not (self.selector and self.selector.poll_is_due()):
            return
        context = self._context
        poll = work.poll(context.worker_id, context.settings.queues, self._floors.bookmark())
        with self.selector.polling() as upcoming:
            upcoming += await self._database.execute(poll, pool, self.timeout)

    async def _send(
        self, pool: Pool | None, batch: Batch, orphans: Sequence[Outcome], want: int
    ) -> Exchanged:
        selector, choice = self.selector, None
        if selector:
            finished = list({run.claimed.queue: None for run in batch.runs})
            choice = selector.choose(finished) if want else Choice(finished)
        exchange = work.exchange(
            self._context.worker_id,
            choice.queues if choice else self._context.settings.queues,
            want=want,
            lease=self._context.settings.lease,
            completed=[*map(outcome_of, batch.completed)],
            others=[*map(outcome_of, batch.others), *orphans],
            round=self._round,
            bookmark=self._floors.bookmark(choice.queues if choice else None),
            by_selector=choice is not None,
            cutoff=choice.cutoff if choice else None,
        )
        try:
            reply = await self._database.execute(exchange, pool, self.timeout)
        except Exception:
            self.completer.put_back(batch)
            if selector:
                selector.hurry_poll()  # for the notifications that this fetch has used up
            raise
        if selector and choice:
            if want:
                selector.update(choice, reply)
            else:
                selector.notify(choice.queues)
        return reply

    async def _find_orphans(self, pool: Pool | None) -> list[Outcome]:
        """A claim may have committed though its reply was lost. Its jobs go back at no cost."""
        # Noted before asking, since `complete` may close some while the answer is on its way.
        known = {(run.claimed.id, run.token) for run in self._context.held}
        runs_of = work.runs_of(self._context.worker_id)
        leased = await self._database.execute(runs_of, pool, self.timeout)
        return [Outcome(*run, "released") for run in leased if run not in known]
