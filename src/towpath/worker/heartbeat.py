"""Renews a worker's leases, and interrupts the handlers whose leases it could not keep."""

import asyncio
import math
from collections.abc import Iterable

from towpath.handler.run import Context, Run
from towpath.runtime.clock import monotonic
from towpath.runtime.reactor import wait_for
from towpath.runtime.reporting import log
from towpath.storage.calls import work
from towpath.storage.calls.wire import WorkerSpec
from towpath.storage.transport.outage import Outage

NAME = "Renewing leases"


class Heartbeat:
    """Lives on the reactor, with a connection of its own that nothing else can keep busy."""

    def __init__(self, context: Context, outage: Outage, spec: WorkerSpec) -> None:
        self._context = context
        self._database = context.database
        self._outage = outage
        self._spec = spec
        self._usual = context.settings.heartbeat_interval
        self._beats = 0
        self._hurried = True  # the first beat gets its connection before any job is claimed
        self._looks_at = math.inf
        self.is_renewing = False
        self._was_unknown = False
        self._plan_beat = asyncio.Event()
        self._plan_lapse = asyncio.Event()
        self.quarantine_stored: set[Run] = set()

    def hurry(self) -> None:
        self._hurried = True
        self._plan_beat.set()

    def expect(self, runs: list[Run]) -> None:
        """Before they start. They are of one claim, whose reply may have been long on its way."""
        now = monotonic()
        is_late = now - runs[0].renewed_at > (self._context.settings.lease - self._usual) / 4
        if is_late or any(run.claimed.lease_duration for run in runs):
            self._interrupt_lapsed(runs, now)
            self._plan_beat.set()
            self._plan_lapse.set()

    async def renew(self) -> None:
        last = monotonic()
        with self._database.own_pool(first=True) as self._pool:
            while True:
                self._plan_beat.clear()
                due_at = min([last + self._usual, *map(self._renewal_due, self._context.held)])
                if not self._hurried and due_at > monotonic():
                    await wait_for(self._plan_beat, due_at - monotonic())
                    continue
                self._hurried, last = False, monotonic()
                try:
                    is_accepted = await self._beat(last)
                except Exception as error:
                    self._hurried, self.is_renewing = True, False
                    await asyncio.sleep(min(self._outage.failed(NAME, error), self._pace() / 2))
                else:
                    self._outage.succeeded(NAME)
                    if is_accepted and not self.is_renewing:
                        self.is_renewing = True
                        self._context.wake.set()

    async def watch(self) -> None:
        """Needs no database, so a lane's cap holds even when this worker is cut off."""
        try:
            while True:
                self._plan_lapse.clear()
                now = monotonic()
                self._looks_at = min(self._interrupt_lapsed(self._context.held, now), now + 1)
                await wait_for(self._plan_lapse, self._looks_at - now)
        finally:
            self._looks_at = math.inf

    def is_stuck(self) -> bool:
        """For any thread: whether the reactor is long overdue, and so renews nothing."""
        return monotonic() - self._looks_at > min(max(self._context.settings.lease / 2, 1), 10)

    def _interrupt_lapsed(self, runs: Iterable[Run], now: float) -> float:
        """Returns when to look again, which is soon enough for a run claimed meanwhile."""
        next_at = now + self._usual / 2
        for run in runs:
            if (lapses_at := self.lapses_at(run)) > now:
                next_at = min(next_at, lapses_at)
            elif run.interrupt("lease_lost"):
                message = "%s could not renew its lease in time, and is interrupted"
                log.warning(message, run, extra=run.log_fields)
        return next_at

    def lapses_at(self, run: Run) -> float:
        # A little early, so that the handler has stopped by the time another can start.
        slack = run.lease_duration - self._interval(run)
        return run.renewed_at + run.lease_duration - min(slack / 6, 1)

    def _interval(self, run: Run) -> float:
        own = run.claimed.lease_duration
        return min(self._usual, own / 3) if own else self._usual

    def _pace(self) -> float:
        return min(map(self._interval, self._context.held), default=self._usual)

    def _renewal_due(self, run: Run) -> float:
        return run.renewed_at + self._interval(run)

    async def _beat(self, sent_at: float) -> bool:
        runs = list(self._context.held)
        quarantined = {run for run in runs if run.quarantined}
        self._beats += 1
        beat = work.heartbeat(
            self._context.worker_id,
            self._beats,
            [run.claimed.id for run in runs],
            [run.token for run in runs],
            [run.claimed.id for run in quarantined],
        )
        timeout = min(max(self._pace(), 2), 5)
        reply = await self._database.execute(beat, self._pool, timeout)
        if reply is None:
            self.is_renewing = False  # a job claimed under this id might never be renewed
            await self._register_again(timeout)
            return False
        self._was_unknown = False
        self.quarantine_stored = quarantined
        for run in runs:
            run.renewed_at = sent_at
        for place in reply.cancelled:
            runs[place - 1].interrupt("cancelled")
        for place in reply.lost:
            if (run := runs[place - 1]).interrupt("lease_lost"):
                log.warning("%s has lost its lease, and is interrupted", run, extra=run.log_fields)
        return True

    async def _register_again(self, timeout: float) -> None:
        """A failover has lost this worker's row. If its beats are refused even with the row back,
        the new primary has given its id to another, and it needs a new one.
        """
        worker_id = None if self._was_unknown else self._context.worker_id
        register = work.register_worker(worker_id, self._spec)
        self._context.worker_id = await self._database.execute(register, self._pool, timeout)
        self._was_unknown, self._hurried = worker_id is not None, True
