"""Keeps idle workers from all fetching at each notification.

A worker that is notified and finds the queue empty announces that it is idle, and becomes that
queue's *responder*. The other workers then delay their fetch after the next notification by a
random moment, and skip it if an announcement says meanwhile that the queue is empty. Every worker
hears the announcements in the same order, so all agree on the responder. If the responder is busy
or dead, it announces nothing, and the job starts after that short delay.

With 15 idle workers, a job costs 3.2 fetches instead of 16.5 (`scripts/benchmark idlers`).
"""

import asyncio
import random
from collections.abc import Callable

from towpath.handler.run import Context
from towpath.runtime.clock import monotonic
from towpath.storage.calls import work
from towpath.storage.transport.pool import Pool

_DELAY_PER_WORKER = 0.01  # seconds; about what a fetch and an announcement take
_LONGEST_DELAY = 0.25
_REST = 2  # seconds without announcing, after the database has declined an announcement


class FetchCooldown:
    """Lives on the reactor."""

    def __init__(self, context: Context, fetch: Callable[[str], None], timeout: float) -> None:
        self._context = context
        self._fetch = fetch
        self._timeout = timeout
        self._covered: dict[str, int] = {}  # queues with another responder: how many serve each
        self._delayed: dict[str, asyncio.TimerHandle] = {}
        self._unanswered: set[str] = set()  # queues notified since the last announcement
        # Queues whose notification other workers ignored because this worker announced it was idle.
        self._to_renotify: set[str] = set()
        self._rest_until = 0.0

    def notified(self, queue: str) -> None:
        self._unanswered.add(queue)
        if queue not in self._covered:
            self._fetch(queue)
        elif queue not in self._delayed:
            longest = min(self._covered[queue] * _DELAY_PER_WORKER, _LONGEST_DELAY)
            delay = _DELAY_PER_WORKER + random.uniform(0, longest)
            self._delayed[queue] = asyncio.get_running_loop().call_later(
                delay, self._step_in, queue
            )

    def _step_in(self, queue: str) -> None:
        del self._delayed[queue]
        self._fetch(queue)

    def announced(self, announcement: str) -> None:
        worker_id, workers, queue = announcement.split(":", 2)
        if int(worker_id) == self._context.worker_id:
            self._covered.pop(queue, None)
            if queue in self._unanswered:  # notified between this worker's fetch and announcement
                self._to_renotify.add(queue)
                self._context.wake.set()
        elif queue in self._unanswered or queue in self._covered:
            self._covered[queue] = int(workers)
            self._unanswered.discard(queue)
            if timer := self._delayed.pop(queue, None):
                timer.cancel()

    def found_work(self) -> None:
        """A busy worker fetches at once after every notification."""
        self._covered.clear()

    async def found_nothing(self, pool: Pool) -> None:
        if self._unanswered and monotonic() > self._rest_until:
            queues, self._unanswered = list(self._unanswered), set()
            announce = work.announce_idle(self._context.worker_id, queues)
            if not await self._context.database.execute(announce, pool, self._timeout):
                self._rest_until = monotonic() + _REST

    async def renotify(self, pool: Pool) -> None:
        if self._to_renotify:
            queues, self._to_renotify = list(self._to_renotify), set()
            await self._context.database.execute(work.notify_work(queues), pool, self._timeout)
