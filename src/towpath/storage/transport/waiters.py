"""One poll for everyone in a process who waits for a job to end, or follows one.

A notification for each ending would cost every job a global lock at commit.
"""

import asyncio
import copy
from concurrent.futures import Future
from dataclasses import dataclass

from towpath.runtime.clock import monotonic
from towpath.runtime.platform import new_future
from towpath.runtime.reactor import closed, wait_for
from towpath.storage.calls import waiting
from towpath.storage.transport.database import Database

_LARGEST_POLL = 1000
# Powers of two, so that the looks of all waiters fall on the same few instants.
_INTERVALS = [2.0**power for power in range(-8, 0)]
_FOLLOWING = 2.0**-5  # the shortest for a follower, which asks again as soon as it has had news


@dataclass(frozen=True, slots=True)
class _Waiter:
    job_id: int
    since: float
    until: float
    reply: Future[bytes]
    seen: waiting.Seen | None

    def next_look(self, now: float) -> float:
        """The longer it has waited, the less often."""
        wanted = max((now - self.since) / 8, _FOLLOWING if self.seen else 0)
        interval = next((each for each in _INTERVALS if each >= wanted), _INTERVALS[-1])
        look = _round_up(now, interval)
        return look if look <= self.until else _round_up(self.until, _INTERVALS[0])


def _round_up(instant: float, interval: float) -> float:
    return (instant // interval + 1) * interval


class Waiters:
    """`add` is for any thread or loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_time: dict[float, list[_Waiter]] = {}
        self._arrived = asyncio.Event()
        self._polling: asyncio.Task[None] | None = None

    def add(
        self, job_id: int, timeout: float, seen: waiting.Seen | None, at_once: bool
    ) -> Future[bytes]:
        """Gives the reply of `get_job`, once the job has ended or the time is up. With `seen` it
        gives News instead, and also as soon as there is any.
        """
        now = monotonic()
        waiter = _Waiter(job_id, now, now + timeout, new_future(), seen)
        look_at = 0 if at_once else waiter.next_look(now)
        if not self._database.reactor.soon(self._admit, waiter, look_at):
            waiter.reply.set_exception(closed())
        return waiter.reply

    def _admit(self, waiter: _Waiter, look_at: float) -> None:
        self._by_time.setdefault(look_at, []).append(waiter)
        self._arrived.set()
        if self._polling is None or self._polling.done():
            self._polling = self._database.reactor.spawn(self._poll())
            # Not in _poll, which a closing reactor may cancel before it has begun.
            self._polling.add_done_callback(self._abandon)

    async def _poll(self) -> None:
        while self._by_time:
            self._arrived.clear()
            now = monotonic()
            due = sorted(at for at in self._by_time if at <= now)
            if not due:
                await wait_for(self._arrived, min(self._by_time) - now)
                continue
            waiters = [waiter for at in due for waiter in self._by_time.pop(at)]
            try:
                while waiters:
                    del waiters[: await self._look(waiters[:_LARGEST_POLL])]
            except Exception as error:
                # Those that came during the call would otherwise wait for a second deadline.
                _fail(waiters + self._by_time.pop(0, []), error)
            except asyncio.CancelledError:
                _fail(waiters, closed())
                raise

    async def _look(self, waiters: list[_Waiter]) -> int:
        """Returns how many of them were looked at."""
        now = monotonic()
        ids = [waiter.job_id for waiter in waiters]
        overdue = [waiter.until <= now for waiter in waiters]
        seen = [waiter.seen for waiter in waiters]
        found = await self._database.execute(waiting.ended_among(ids, overdue, seen))
        now = monotonic()
        for place, waiter in enumerate(waiters[: found.looked_at], 1):
            if place in found.jobs:
                if waiter.reply.set_running_or_notify_cancel():
                    waiter.reply.set_result(bytes(found.jobs[place]))
            elif not waiter.reply.cancelled():
                self._by_time.setdefault(waiter.next_look(now), []).append(waiter)
        return found.looked_at

    def _abandon(self, polling: asyncio.Task[None]) -> None:
        while polling.cancelled() and self._by_time:
            _fail(self._by_time.popitem()[1], closed())


def _fail(waiters: list[_Waiter], error: Exception) -> None:
    for waiter in waiters:
        if waiter.reply.set_running_or_notify_cancel():
            waiter.reply.set_exception(copy.copy(error))  # each gets a traceback of its own
